"""Models of a given size that need no download: the shapes of Qwen3, and folders with random weights."""

from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast, Qwen3Config, Qwen3ForCausalLM

from rlvr.models.spec import DecoderSpec, TransformersSpec

QWEN3 = {  # hidden width, MLP width, layers, heads
    "0.6B": (1024, 3072, 28, 16),
    "1.7B": (2048, 6144, 28, 16),
    "4B": (2560, 9728, 36, 32),
    "8B": (4096, 12288, 36, 32),
    "14B": (5120, 17408, 40, 40),
}


def qwen3(size: str) -> Any:
    hidden, mlp, layers, heads = QWEN3[size]
    return _config(151_936, hidden, mlp, layers, heads, 8, 128, tied=hidden < 4096)


def sized_like(spec: DecoderSpec | TransformersSpec) -> Any:
    """The config of a Qwen3 with this model's sizes."""
    tied = spec.tied if isinstance(spec, DecoderSpec) else True
    return _config(spec.vocab, spec.hidden, spec.mlp, spec.layers, spec.heads, spec.kv_heads, spec.head_dim, tied)


def write_without_weights(folder: Path, config: Any, words: int) -> None:
    """Its words are the numbers below `words`. It has no stop token, so every rollout runs to its cap."""
    backend = Tokenizer(models.WordLevel({str(index): index for index in range(words)}, unk_token="0"))
    backend.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=backend).save_pretrained(folder)
    config.save_pretrained(folder)


def write_random(folder: Path, config: Any, device: torch.device, words: int | None = None) -> None:
    write_without_weights(folder, config, words or config.vocab_size)
    torch.manual_seed(0)
    with device:
        Qwen3ForCausalLM(config).bfloat16().save_pretrained(folder)


def _config(
    vocab: int, hidden: int, mlp: int, layers: int, heads: int, kv_heads: int, head_dim: int, tied: bool
) -> Any:
    return Qwen3Config(
        vocab_size=vocab,
        hidden_size=hidden,
        intermediate_size=mlp,
        num_hidden_layers=layers,
        num_attention_heads=heads,
        num_key_value_heads=kv_heads,
        head_dim=head_dim,
        rope_parameters={"rope_type": "default", "rope_theta": 1e6},
        tie_word_embeddings=tied,
    )
