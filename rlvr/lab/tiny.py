"""A tiny Qwen3 that knows nothing yet, with a tokenizer made for its task."""

import re
import string
from collections.abc import Iterable
from pathlib import Path

import tokenizers
import torch
from transformers import AutoConfig, PreTrainedTokenizerFast

from rlvr.config.lab import HEAD_DIM, TinyConfig
from rlvr.models.decoder import Decoder
from rlvr.models.folder import ModelFolder, open_model
from rlvr.models.spec import DecoderSpec

_END, _UNKNOWN = "<end>", "<unknown>"
# A word or a run of punctuation, with the space before it; else one character, so digits go one by one.
_PIECE = r" ?[A-Za-z_]+| ?[^\sA-Za-z_0-9]+|[\s\S]"


def tiny_folder(config: TinyConfig, texts: Iterable[str], path: Path) -> ModelFolder:
    """Writes all of the model at `path` but its weights."""
    backend = _tokenizer(texts)
    shape = AutoConfig.for_model(
        "qwen3",
        architectures=["Qwen3ForCausalLM"],
        vocab_size=len(backend),
        hidden_size=config.hidden,
        intermediate_size=2 * config.hidden,
        num_hidden_layers=config.layers,
        num_attention_heads=config.hidden // HEAD_DIM,
        num_key_value_heads=config.hidden // HEAD_DIM,
        head_dim=HEAD_DIM,
        max_position_embeddings=4096,
        tie_word_embeddings=config.tied,
        eos_token_id=backend.eos_token_id,
    )
    shape.save_pretrained(path)
    backend.save_pretrained(path)
    return open_model(str(path))


@torch.no_grad()
def random_decoder(spec: DecoderSpec, seed: int) -> Decoder:
    model, generator = Decoder(spec, torch.device("cpu"), torch.float32), torch.Generator().manual_seed(seed)
    for parameter in model.parameters():
        if parameter.ndim == 1:  # a norm's gain
            parameter.fill_(1.0)
        else:
            parameter.normal_(0.0, 0.4 * spec.hidden**-0.5, generator=generator)
    return model


def _tokenizer(texts: Iterable[str]) -> PreTrainedTokenizerFast:
    """Each piece of `texts` is a token. Any other ASCII text is spelt with the longest tokens that fit."""
    pieces = {piece for text in texts for piece in re.findall(_PIECE, text)} | set(string.printable)
    vocabulary = {piece: index for index, piece in enumerate([_END, _UNKNOWN, *sorted(pieces - {_END, _UNKNOWN})])}
    backend = tokenizers.Tokenizer(
        tokenizers.models.WordPiece(vocabulary, unk_token=_UNKNOWN, continuing_subword_prefix="")
    )
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Split(tokenizers.Regex(_PIECE), "isolated")
    backend.decoder = tokenizers.decoders.Fuse()
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=_END, pad_token=_END)
