# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators
"""The update's log-probabilities and their gradient. The references are in `rlvr.kernels.reference.logprobs`."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from rlvr.kernels.reference.logprobs import LogprobKernels
from rlvr.kernels.triton.layer import add_product
from rlvr.kernels.triton.softmax import TILE, load_scores, normaliser, summarise


def chosen_logprobs(logits: Tensor, mask: Tensor, targets: Tensor, temperature: float) -> Tensor:
    logits = logits.contiguous()
    rows, vocab = logits.shape
    summaries, logprobs = summarise(logits, mask, temperature), logits.new_empty(rows, dtype=torch.float32)
    _chosen[(rows,)](logits, mask, summaries, targets.contiguous(), logprobs, 1 / temperature, vocab, num_warps=1)
    return logprobs


@triton.jit(do_not_specialize_on_alignment=["targets"])
def _chosen(logits, mask, summaries, targets, logprobs, scale, VOCAB: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    peak, mass = normaliser(summaries, row, VOCAB)
    score = load_scores(logits, mask, row, tl.load(targets + row), scale, VOCAB)
    tl.store(logprobs + row, score - peak - tl.log(mass))


def logit_gradient(logits: Tensor, mask: Tensor, targets: Tensor, temperature: float, upstream: Tensor) -> Tensor:
    """Overwrites the logits."""
    logits = logits.contiguous()
    rows, vocab = logits.shape
    summaries = summarise(logits, mask, temperature)
    grid = rows, summaries.shape[2]
    _gradient[grid](logits, mask, summaries, targets.contiguous(), upstream.contiguous(), 1 / temperature, vocab)
    return logits


@triton.jit(do_not_specialize_on_alignment=["targets", "upstream"])
def _gradient(logits, mask, summaries, targets, upstream, scale, VOCAB: tl.constexpr):
    row, ids = tl.program_id(0).to(tl.int64), tl.program_id(1) * TILE + tl.arange(0, TILE)
    scores = load_scores(logits, mask, row, ids, scale, VOCAB)
    chosen, factor = ids == tl.load(targets + row).to(tl.int32), tl.load(upstream + row) * scale
    peak, mass = normaliser(summaries, row, VOCAB)
    gradient = tl.where(chosen, factor, 0.0) - tl.exp(scores - peak) * (factor / mass)
    tl.store(logits + row * VOCAB + ids, gradient, ids < VOCAB)


TRITON_LOGPROBS = LogprobKernels(chosen_logprobs, logit_gradient, add_product)
