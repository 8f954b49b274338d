"""What the update needs of one chunk of logits [tokens, vocab], as the head's matmul left them."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from rlvr.kernels.reference.linear import AddProduct, Multiply, add_product


def chosen_logprobs(logits: Tensor, mask: Tensor, targets: Tensor, temperature: float) -> Tensor:
    """Float32 log-probabilities [tokens] of the targets, under softmax(logits / temperature + mask)."""
    picked = [
        torch.add(mask, logits[rows], alpha=1 / temperature).log_softmax(dim=1).gather(1, targets[rows, None])
        for rows in _blocks(logits)
    ]
    return torch.cat(picked)[:, 0]


def logit_gradient(logits: Tensor, mask: Tensor, targets: Tensor, temperature: float, upstream: Tensor) -> Tensor:
    """The gradient of sum(upstream * chosen_logprobs), shaped and typed like `logits`, which it may overwrite."""
    scale = upstream[:, None] / temperature
    for rows in _blocks(logits):
        # d log p(target) / d logits = one_hot(target) - softmax(logits)
        gradient = torch.add(mask, logits[rows], alpha=1 / temperature).softmax(dim=1).mul_(-scale[rows])
        logits[rows] = gradient.scatter_add_(1, targets[rows, None], scale[rows])
    return logits


def block_rows(device: torch.device) -> int:
    """How many rows are held in float32 at once. On the CPU, few enough to stay in its cache."""
    return 8 if device.type == "cpu" else 128


def _blocks(logits: Tensor) -> list[slice]:
    size = block_rows(logits.device)
    return [slice(start, start + size) for start in range(0, len(logits), size)]


@dataclass(frozen=True)
class LogprobKernels:
    forward: Callable[[Tensor, Tensor, Tensor, float], Tensor] = chosen_logprobs
    backward: Callable[[Tensor, Tensor, Tensor, float, Tensor], Tensor] = logit_gradient
    add_product: AddProduct = add_product  # to the head's gradient
    multiply: Multiply = torch.mm
