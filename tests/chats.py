"""Tiny models with byte-level tokenizers and the real chat templates that TRL ships."""

from importlib.util import find_spec
from pathlib import Path

import pytest
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from tests import tiny

CHATML = {"special": ["<|endoftext|>", "<|im_start|>", "<|im_end|>", "<answer>"], "added": ["<think>", "</think>"]}
_DEEPSEEK = [f"<\uff5c{name}\uff5c>" for name in ("end▁of▁sentence", "begin▁of▁sentence", "User", "Assistant")]
FAMILIES = {
    "qwen3": {**CHATML, "eos": "<|im_end|>"},
    "qwen3_thinking_2507": {**CHATML, "eos": "<|im_end|>"},
    "qwen2_5": {**CHATML, "eos": "<|im_end|>"},
    "smollm2": {**CHATML, "eos": "<|im_end|>", "bos": "<|im_start|>"},
    "llama3": {
        "special": ["<|end_of_text|>", "<|begin_of_text|>", "<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"],
        "eos": "<|eot_id|>",
        "bos": "<|begin_of_text|>",
    },
    "deepseek_r1_distill": {
        "special": _DEEPSEEK[:2],
        "added": [*_DEEPSEEK[2:], "<think>", "</think>"],
        "eos": _DEEPSEEK[0],
        "bos": _DEEPSEEK[1],
    },
}
FAMILIES["deepseek_r1_distill_v2"] = FAMILIES["deepseek_r1_distill"]  # it leaves <think> to the model


def template(name):
    if not (trl := find_spec("trl")):
        pytest.skip("needs trl, for its chat templates")
    return (Path(trl.origin).parent / "chat_templates" / f"{name}.jinja").read_text(encoding="utf-8")


def write_chat_model(folder, name="qwen3", eos=None, **changes):
    """config.json's end token is the first special one, which for most families is not the end of a turn."""
    family = FAMILIES[name]
    words = [*family["special"], *family.get("added", ()), *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tiny.write_model(folder, words=words, **{"num_hidden_layers": 1, "max_position_embeddings": 1024, **changes})
    backend = Tokenizer(models.BPE({word: index for index, word in enumerate(words)}, []))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    backend.add_special_tokens(family["special"])
    backend.add_tokens([AddedToken(word, special=False) for word in family.get("added", ())])
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=backend,
        eos_token=eos or family["eos"],
        bos_token=family.get("bos"),
        chat_template=template(name),
    )
    tokenizer.save_pretrained(folder)
    return Path(folder)
