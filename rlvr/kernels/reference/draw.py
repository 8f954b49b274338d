"""From logits to tokens. Top-p is exact, and works by rejection, without sorting the vocabulary.

A token is in the nucleus if the strictly likelier tokens hold less than `top_p` together. Draw a token;
if it is outside, so is every token no likelier, and the next draw is among the likelier ones. Each round's
candidates contain the whole nucleus, so an accepted token has exactly the renormalised distribution.
"""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from rlvr.kernels.random import uniform

MAX_ROUNDS = 16
ROWS_AT_ONCE = 16  # drawing makes a dozen passes over float32 copies of the logits, and holds this many rows of each


@dataclass(frozen=True)
class Rule:
    temperature: float  # 0 is greedy
    top_p: float
    logprob_temperature: float  # of the full softmax that log-probabilities and entropies are taken from
    top_k: int | None = field(default=None, kw_only=True)


class Drawn(NamedTuple):
    """One of each for a row of logits."""

    tokens: Tensor
    accepted: Tensor  # if not, top-p has rejected every round, and the row must draw again with its next counter
    logprobs: Tensor
    entropies: Tensor


def candidates(logits: Tensor, mask: Tensor, rule: Rule) -> Tensor:
    """The logits that are drawn from: under top-k, all are ruled out but the k largest and their equals."""
    if not rule.top_k or rule.top_k >= logits.shape[1] or not rule.temperature:
        return logits
    scores = logits + mask
    return scores.masked_fill_(scores < scores.topk(rule.top_k, dim=1).values[:, -1:], -1e30)


def draw(logits: Tensor, mask: Tensor, rule: Rule, keys: Tensor, counters: Tensor) -> Drawn:
    """From logits [rows, vocab], with draw number `counters` of each row's stream. Nothing is read on the host."""
    parts = zip(*(whole.split(ROWS_AT_ONCE) for whole in (logits, keys, counters)), strict=True)
    return Drawn(*map(torch.cat, zip(*(_draw_rows(mask, rule, *part) for part in parts), strict=True)))


def _draw_rows(mask: Tensor, rule: Rule, logits: Tensor, keys: Tensor, counters: Tensor) -> Drawn:
    def softmax(logits: Tensor, temperature: float) -> tuple[Tensor, Tensor, Tensor]:
        """By hand: on the CPU, torch's adds a large vocabulary up in one long sum, which loses the fifth digit."""
        scores = torch.add(mask, logits, alpha=1 / temperature)
        scores -= scores.amax(dim=1, keepdim=True)
        probs = scores.exp()
        mass = probs.sum(dim=1, keepdim=True)
        return scores, probs.div_(mass), mass[:, 0].log()

    scores, probs, log_mass = softmax(logits, rule.logprob_temperature)
    entropies = log_mass - (probs * scores).sum(dim=1)
    if rule.temperature == 0:
        tokens, accepted = scores.argmax(dim=1), torch.ones_like(keys, dtype=torch.bool)
    else:
        if (allowed := candidates(logits, mask, rule)) is not logits or rule.temperature != rule.logprob_temperature:
            probs = softmax(allowed, rule.temperature)[1]
        lanes = torch.arange(2 * rounds_for(rule.top_p), device=logits.device)
        uniforms = uniform(keys[:, None], counters[:, None] * len(lanes) + lanes)
        tokens, accepted = draw_top_p(probs, uniforms.unflatten(1, (-1, 2)), rule.top_p)
    return Drawn(tokens, accepted, scores.gather(1, tokens[:, None])[:, 0] - log_mass, entropies)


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
    tokens = _pick(probs, uniforms[:, 0])
    accepted = torch.ones_like(tokens, dtype=torch.bool)
    if top_p < 1:
        rounds, likelier = uniforms.shape[1], torch.empty_like(probs)
        for done in range(1, rounds + 1):
            torch.gt(probs, probs.gather(1, tokens[:, None]), out=likelier).mul_(probs)
            mass = likelier.sum(dim=1)
            # Written so that NaN is accepted and reported, not redrawn for ever.
            accepted = ~((mass >= top_p) & (mass > 0))
            if done < rounds:
                tokens = tokens.where(accepted, _pick(likelier, uniforms[:, done]))
    return tokens, accepted


def _pick(weights: Tensor, uniforms: Tensor) -> Tensor:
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
