"""Prints the manual's table of what fits a card, from the memory plan. It needs no GPU and no model."""

import re
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import torch

from rlvr.doctor.fits import largest, qwen3_needs

CARDS_GB, DRIVER_BYTES = (8, 16, 24, 80), 1e9  # a card sold as 16 GB has about 16 GiB, less what the driver takes


def table() -> str:
    needs = qwen3_needs(torch.device("cuda"), torch.bfloat16)
    lines = ["| Planned | " + " | ".join(f"{card} GB" for card in CARDS_GB) + " |", "|---" * (1 + len(CARDS_GB)) + "|"]
    for way in needs["0.6B"]:
        sizes = [largest(needs, way, card * 2**30 - DRIVER_BYTES) for card in CARDS_GB]
        cells = [f"{size} ({needs[size][way] / 1e9:.1f} GB)" if size else "None" for size in sizes]
        lines.append("| " + " | ".join([re.sub(r"\S+=\S+", r"`\g<0>`", way), *cells]) + " |")
    return "\n".join(lines)


if __name__ == "__main__":
    print(table())
