"""What the update needs of one chunk of logits [tokens, vocab], as the head's matmul left them."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor


def chosen_logprobs(logits: Tensor, mask: Tensor, targets: Tensor, temperature: float) -> Tensor:
    """Float32 log-probabilities [tokens] of the targets, under softmax(logits / temperature + mask)."""
    return torch.add(mask, logits, alpha=1 / temperature).log_softmax(dim=1).gather(1, targets[:, None])[:, 0]


def logit_gradient(logits: Tensor, mask: Tensor, targets: Tensor, temperature: float, upstream: Tensor) -> Tensor:
    """The gradient of sum(upstream * chosen_logprobs), shaped and typed like `logits`, which it may overwrite."""
    scale = upstream[:, None] / temperature
    # d log p(target) / d logits = one_hot(target) - softmax(logits)
    gradient = torch.add(mask, logits, alpha=1 / temperature).softmax(dim=1).mul_(-scale)
    return gradient.scatter_add_(1, targets[:, None], scale).to(logits.dtype)


@dataclass(frozen=True)
class LogprobKernels:
    forward: Callable[[Tensor, Tensor, Tensor, float], Tensor] = chosen_logprobs
    backward: Callable[[Tensor, Tensor, Tensor, float, Tensor], Tensor] = logit_gradient
