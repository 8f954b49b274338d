"""Exact top-p sampling by rejection, without sorting the vocabulary.

A token is in the nucleus if the strictly likelier tokens hold less than `top_p` together. Draw a token;
if it is outside, so is every token no likelier, and the next draw is among the likelier ones. Each round's
candidates contain the whole nucleus, so an accepted token has exactly the renormalised distribution.
"""

import math

import torch
from torch import Tensor

MAX_ROUNDS = 16


def rounds_for(top_p: float) -> int:
    """How many rounds accept 99% of rows, at worst. Rejections are at most Poisson(-ln top_p)."""
    rate, covered = -math.log(top_p), 0.0
    for rejections in range(MAX_ROUNDS):
        covered += top_p * rate**rejections / math.factorial(rejections)
        if covered >= 0.99:
            return rejections + 1
    return MAX_ROUNDS


def draw_top_p(probs: Tensor, uniforms: Tensor, top_p: float) -> tuple[Tensor, Tensor]:
    """Tokens [rows] from probs [rows, vocab] and uniforms [rows, rounds, 2], and which of them are accepted.

    The number of rounds is fixed so that a CUDA graph can hold them. A row that is still rejected after
    the last one must be drawn afresh with new uniforms, which leaves the distribution exact.
    """
    tokens = _draw(probs, uniforms[:, 0])
    accepted = torch.ones_like(tokens, dtype=torch.bool)
    if top_p < 1:
        rounds, likelier = uniforms.shape[1], torch.empty_like(probs)
        for done in range(1, rounds + 1):
            torch.gt(probs, probs.gather(1, tokens[:, None]), out=likelier).mul_(probs)
            mass = likelier.sum(dim=1)
            # Written so that NaN is accepted and reported, not redrawn for ever.
            accepted = ~((mass >= top_p) & (mass > 0))
            if done < rounds:
                tokens = tokens.where(accepted, _draw(likelier, uniforms[:, done]))
    return tokens, accepted


def _draw(weights: Tensor, uniforms: Tensor) -> Tensor:
    """Pick a block of the vocabulary, then a token in it: two short float64 scans instead of a long one."""
    rows, vocab = weights.shape
    width = math.gcd(vocab, 256)
    blocks = weights.view(rows, -1, width)
    block = _inverse_cdf(blocks.sum(dim=2), uniforms[:, 0])
    inside = blocks.gather(1, block[:, None, None].expand(-1, 1, width))[:, 0]
    return block * width + _inverse_cdf(inside, uniforms[:, 1])


def _inverse_cdf(weights: Tensor, uniforms: Tensor) -> Tensor:
    cdf = weights.cumsum(dim=1, dtype=torch.float64)
    passed = cdf[:, :-1] <= uniforms[:, None] * cdf[:, -1:]
    return passed.sum(dim=1)
