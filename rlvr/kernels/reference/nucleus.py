"""Log-probabilities renormalised over the top-p set, which is the distribution that rollouts are drawn from."""

from dataclasses import replace

import torch
from torch import Tensor

from rlvr.kernels.reference.logprobs import LogprobKernels

_ROWS = 64  # held in float32 at once


def over_nucleus(kernels: LogprobKernels, top_p: float) -> LogprobKernels:
    def forward(logits: Tensor, mask: Tensor, targets: Tensor, temperature: float) -> Tensor:
        picked = []
        for rows, chosen in zip(logits.split(_ROWS), targets.split(_ROWS), strict=True):
            restricted = _restrict(rows.clone(), mask, chosen, temperature, top_p)  # backward may use these again
            picked.append(kernels.forward(restricted, mask, chosen, temperature))
        return torch.cat(picked)

    def backward(logits: Tensor, mask: Tensor, targets: Tensor, temperature: float, upstream: Tensor) -> Tensor:
        for rows, chosen in zip(logits.split(_ROWS), targets.split(_ROWS), strict=True):
            _restrict(rows, mask, chosen, temperature, top_p)
        return kernels.backward(logits, mask, targets, temperature, upstream)

    return replace(kernels, forward=forward, backward=backward)


def _restrict(logits: Tensor, mask: Tensor, targets: Tensor, temperature: float, top_p: float) -> Tensor:
    """Rules out, in place, the tokens outside each row's set. The target stays: an update may have pushed it out."""
    probs = mask.add(logits, alpha=1 / temperature).softmax(dim=1)
    outside = (probs < _least_in_nucleus(probs, top_p)).scatter_(1, targets[:, None], False)
    return logits.masked_fill_(outside, max(-1e30, torch.finfo(logits.dtype).min))  # float16 ends at -65,504


def _least_in_nucleus(probs: Tensor, top_p: float) -> Tensor:
    """Most sets are a handful of tokens, so only as many are sorted as prove necessary."""
    vocab, count = probs.shape[1], 64
    while True:
        top = probs.topk(min(count, vocab), dim=1).values
        reached = top.cumsum(dim=1) >= top_p
        if count >= vocab or reached[:, -1].all():
            return top.gather(1, (~reached[:, :-1]).sum(dim=1, keepdim=True))
        count *= 16
