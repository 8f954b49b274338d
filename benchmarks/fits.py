"""Prints the manual's table of what fits a card, from the memory plan. It needs no GPU and no model."""

import sys
from dataclasses import replace
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import torch
from transformers import Qwen3Config

from rlvr.config.inputs import LoraConfig
from rlvr.config.training import OptimConfig
from rlvr.engine.cache import CacheShape
from rlvr.engine.footprint import Footprint, NativeFootprint, TransformersFootprint
from rlvr.engine.memory import GIB, Sizes, training_needs
from rlvr.models.lora import new_lora
from rlvr.models.spec import decoder_spec, transformers_spec

QWEN3 = {  # hidden width, MLP width, layers, heads
    "0.6B": (1024, 3072, 28, 16),
    "1.7B": (2048, 6144, 28, 16),
    "4B": (2560, 9728, 36, 32),
    "8B": (4096, 12288, 36, 32),
    "14B": (5120, 17408, 40, 40),
}
STEP = CacheShape(rows=8, prompts=1, prompt_span=256, suffix_span=512)
FRUGAL = Sizes(cache_gib=2, micro_batch_tokens=1024, recompute=True)  # the cache holds the whole group
CARDS_GB, CONTEXT_GB = (8, 16, 24, 80), 1


def footprints(size: str) -> dict[str, Footprint]:
    hidden, mlp, layers, heads = QWEN3[size]
    config = Qwen3Config(
        hidden_size=hidden,
        intermediate_size=mlp,
        num_hidden_layers=layers,
        num_attention_heads=heads,
        num_key_value_heads=8,
        tie_word_embeddings=hidden < 4096,
    )
    general, device = transformers_spec(config, False, "nf4"), torch.device("cuda")
    full = NativeFootprint(decoder_spec(config), device, torch.bfloat16)
    adapter = new_lora(LoraConfig(rank=16), general.skeleton, seed=0).size
    return {
        "All weights": full,
        "`optim.state=8bit`": replace(full, optim=OptimConfig(state="8bit")),
        "`lora.rank=16`": replace(full, adapter=adapter),
        "and `model.quantize=nf4`": TransformersFootprint(general, device, torch.bfloat16, adapter=adapter),
    }


def planned_gb(footprint: Footprint) -> float:
    return sum(training_needs(footprint, STEP, None, FRUGAL).values()) / 1e9


def table() -> str:
    """A card sold as 16 GB has about 16 GiB, less what the driver takes."""
    plans = {size: {name: planned_gb(each) for name, each in footprints(size).items()} for size in QWEN3}
    lines = ["| Planned | " + " | ".join(f"{card} GB" for card in CARDS_GB) + " |", "|---" * (1 + len(CARDS_GB)) + "|"]
    for name in plans["0.6B"]:
        cells = []
        for card in CARDS_GB:
            fitting = [size for size in QWEN3 if plans[size][name] <= card * GIB / 1e9 - CONTEXT_GB]
            cells.append(f"{fitting[-1]} ({plans[fitting[-1]][name]:.1f} GB)" if fitting else "None")
        lines.append(f"| {name} | {' | '.join(cells)} |")
    return "\n".join(lines)


if __name__ == "__main__":
    print(table())
