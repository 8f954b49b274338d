# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators
"""A softmax over the vocabulary, kept as four sums for each tile of ids. Sampler and update share it.

Tiles let a few rows occupy the whole GPU, and no float32 copy of the logits is ever stored. A score is
logit / temperature + mask.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

TILE = tl.constexpr(4096)
# A tile's summary. With d = score - the tile's PEAK, the others are the sums of e^d, d e^d and e^(sharpness d).
PEAK, MASS, MOMENT, WEIGHT, FIELDS = (tl.constexpr(index) for index in range(5))


def summarise(logits: Tensor, mask: Tensor, temperature: float, sharpness: float = 1.0) -> Tensor:
    """Summaries [rows, FIELDS, tiles] of logits [rows, vocab]."""
    rows, vocab = logits.shape
    tiles = triton.cdiv(vocab, TILE.value)
    summaries = logits.new_empty(rows, FIELDS.value, tiles, dtype=torch.float32)
    _summarise[rows, tiles](logits, mask, summaries, 1 / temperature, sharpness, vocab)
    return summaries


@triton.jit
def _summarise(logits, mask, summaries, scale, sharpness, VOCAB: tl.constexpr):
    row, tile, tiles = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.num_programs(1)
    scores = load_scores(logits, mask, row, tile * TILE + tl.arange(0, TILE), scale, VOCAB)
    peak = tl.max(scores)
    masses = tl.exp(scores - peak)
    mass = tl.sum(masses)
    weight = mass
    if sharpness != 1:
        weight = tl.sum(tl.exp((scores - peak) * sharpness))
    summary = summaries + row * FIELDS * tiles + tile
    tl.store(summary + PEAK * tiles, peak)
    tl.store(summary + MASS * tiles, mass)
    tl.store(summary + MOMENT * tiles, tl.sum(masses * (scores - peak)))
    tl.store(summary + WEIGHT * tiles, weight)


@triton.jit
def load_scores(logits, mask, row, ids, scale, VOCAB: tl.constexpr):
    """Ids past the vocabulary score like masked ones."""
    logit = tl.load(logits + row * VOCAB + ids, ids < VOCAB, 0.0).to(tl.float32)
    # Explicitly fused: top-p compares scores from different kernels, which must therefore round alike.
    return tl.fma(logit, scale, tl.load(mask + ids, ids < VOCAB, -1e30))


@triton.jit
def load_field(summaries, row, FIELD: tl.constexpr, VOCAB: tl.constexpr):
    """One field of all the row's tiles, padded with tiles that weigh nothing."""
    tile = tl.arange(0, triton.next_power_of_2(triton.cdiv(VOCAB, TILE)))
    at = (row * FIELDS + FIELD) * triton.cdiv(VOCAB, TILE) + tile
    return tl.load(summaries + at, tile < triton.cdiv(VOCAB, TILE), -1e30 if FIELD == PEAK else 0.0)


@triton.jit
def normaliser(summaries, row, VOCAB: tl.constexpr):
    """The row's highest score and the sum of e^(score - highest). Their sum in logs would lose digits."""
    peaks = load_field(summaries, row, PEAK, VOCAB)
    peak = tl.max(peaks)
    return peak, tl.sum(load_field(summaries, row, MASS, VOCAB) * tl.exp(peaks - peak))
