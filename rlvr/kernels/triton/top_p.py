# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators
"""Exact top-p sampling by rejection. From the same random numbers it draws the same tokens as its reference."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from rlvr.kernels.reference.draw import rounds_for
from rlvr.kernels.triton.softmax import PEAK, TILE, WEIGHT, load_field, load_scores


def draw_top_p(
    logits: Tensor,
    mask: Tensor,
    summaries: Tensor,
    temperature: float,
    sharpness: float,
    top_p: float,
    keys: Tensor,
    counters: Tensor,
) -> tuple[Tensor, Tensor]:
    """Tokens [rows] from softmax(sharpness * scores), and which rows are still rejected after the last round."""
    (rows, vocab), tiles, rounds = logits.shape, summaries.shape[2], rounds_for(top_p)
    scores = logits, mask, summaries, 1 / temperature, sharpness
    likelier = summaries.new_empty(rows, tiles)
    tokens = rejected = None
    # Each pass judges the last token and replaces it if it is rejected. The final one only judges.
    for done in range(rounds + (top_p < 1)):
        if done:
            _weigh_likelier[rows, tiles](*scores, tokens, rejected, likelier, vocab)
        before = tokens, rejected
        tokens, rejected = (logits.new_empty(rows, dtype=torch.int32) for _ in range(2))
        _draw[(rows,)](
            *(*scores, likelier, *before, tokens, rejected),
            *(keys, counters, done, rounds, top_p, vocab, math.gcd(vocab, 256)),
            # A product fused into a sum rounds differently in each thread, and all must take the same branch.
            enable_fp_fusion=False,
        )
    assert tokens is not None and rejected is not None
    return tokens, rejected


@triton.jit
def _weigh_likelier(logits, mask, summaries, scale, sharpness, tokens, in_doubt, likelier, VOCAB: tl.constexpr):
    """Each tile's WEIGHT, counting only the ids that are likelier than the row's token."""
    row, tile, tiles = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.num_programs(1)
    if tl.load(in_doubt + row) != 0:
        floor = load_scores(logits, mask, row, tl.load(tokens + row), scale, VOCAB)
        scores = load_scores(logits, mask, row, tile * TILE + tl.arange(0, TILE), scale, VOCAB)
        tl.store(likelier + row * tiles + tile, tl.sum(_weights(scores, floor, sharpness)))


# fmt: off
@triton.jit(do_not_specialize=["done", "rounds"])
def _draw(
    logits, mask, summaries, scale, sharpness, likelier, last_tokens, last_in_doubt, tokens, in_doubt,
    keys, draws, done, rounds, top_p, VOCAB: tl.constexpr, WIDTH: tl.constexpr,
):
    # fmt: on
    row = tl.program_id(0).to(tl.int64)
    peaks = load_field(summaries, row, PEAK, VOCAB)
    factors = tl.exp((peaks - tl.max(peaks)) * sharpness)
    weights = load_field(summaries, row, WEIGHT, VOCAB) * factors
    token, floor, needed = 0, -float("inf"), True
    if last_tokens is not None:
        token, total, tile = tl.load(last_tokens + row), tl.sum(weights), tl.arange(0, weights.shape[0])
        floor = load_scores(logits, mask, row, token, scale, VOCAB)
        judged = (tl.load(last_in_doubt + row) != 0) & (tile < triton.cdiv(VOCAB, TILE))
        weights = tl.load(likelier + row * triton.cdiv(VOCAB, TILE) + tile, judged, 0.0) * factors
        mass = tl.sum(weights) / total
        needed = (mass >= top_p) & (mass > 0)  # NaN is accepted and reported, not redrawn for ever

    if needed & (done < rounds):
        key, counter = tl.load(keys + row), (tl.load(draws + row) * rounds + done) * 2
        # The reference picks a block of WIDTH ids with one number, and an id in it with the next.
        chosen_tile, leftover = _inverse_cdf(weights, _uniform(key, counter))
        block, lane = tl.arange(0, TILE // WIDTH)[:, None], tl.arange(0, WIDTH)[None, :]
        scores = load_scores(logits, mask, row, chosen_tile * TILE + block * WIDTH + lane, scale, VOCAB)
        inside = _weights(scores, floor, sharpness)
        chosen_block, _ = _inverse_cdf(tl.sum(inside, axis=1), leftover)
        in_block = tl.sum(tl.where(block == chosen_block, inside, 0.0), axis=0)
        chosen_lane, _ = _inverse_cdf(in_block, _uniform(key, counter + 1))
        token = tl.minimum(chosen_tile * TILE + chosen_block * WIDTH + chosen_lane, VOCAB - 1)
    tl.store(tokens + row, token)
    tl.store(in_doubt + row, needed & (top_p < 1))


@triton.jit
def _weights(scores, floor, sharpness):
    return tl.where(scores > floor, tl.exp((scores - tl.max(scores)) * sharpness), 0.0)


@triton.jit
def _inverse_cdf(weights, uniform):
    """The index that `uniform` falls on, and how far into it. However the sums round, its weight is not 0."""
    index, wide = tl.arange(0, weights.shape[0]), weights.to(tl.float64)
    past = uniform * tl.sum(wide) - (tl.cumsum(wide, 0) - wide)
    first = tl.min(tl.where(weights > 0, index, weights.shape[0] - 1))
    chosen = tl.max(tl.where((weights > 0) & (past >= 0), index, first))
    return chosen, tl.sum(tl.where(index == chosen, past, 0.0)) / tl.sum(tl.where(index == chosen, wide, 0.0))


@triton.jit
def _uniform(key, counter):
    """SplitMix64, as in `rlvr.kernels.random`."""
    bits = key.to(tl.uint64, bitcast=True) + (counter + 1).to(tl.uint64, bitcast=True) * 0x9E3779B97F4A7C15
    bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9
    bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EB
    return ((bits ^ (bits >> 31)) >> 11).to(tl.float64) * 2.0**-53


def likeliest(logits: Tensor, mask: Tensor, summaries: Tensor, temperature: float) -> Tensor:
    """Greedy tokens [rows]; of equals, the first."""
    rows, vocab = logits.shape
    tokens = logits.new_empty(rows, dtype=torch.int32)
    _likeliest[(rows,)](logits, mask, summaries, 1 / temperature, tokens, vocab)
    return tokens


@triton.jit
def _likeliest(logits, mask, summaries, scale, tokens, VOCAB: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    first = tl.argmax(load_field(summaries, row, PEAK, VOCAB), 0) * TILE
    token = first + tl.argmax(load_scores(logits, mask, row, first + tl.arange(0, TILE), scale, VOCAB), 0)
    tl.store(tokens + row, tl.minimum(token, VOCAB - 1))  # NaN logits must not lead outside the embedding
