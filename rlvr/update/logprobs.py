"""Log-probabilities of chosen tokens, without ever holding all the logits."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from rlvr.kernels.linear import add_weight_gradient
from rlvr.kernels.logprobs import LogprobKernels
from rlvr.model.decoder import Decoder

CHUNK_TOKENS = 256  # 148 MiB of float32 logits at Qwen3's vocabulary
# Each chunk reads and writes the head's whole gradient. At this size, an H100 hides that behind the matmul.
CHUNK_TOKENS_CUDA = 2048


def token_logprobs(
    model: Decoder, hidden: Tensor, targets: Tensor, temperature: float, kernels: LogprobKernels | None = None
) -> Tensor:
    """Log-probabilities [tokens] of targets [tokens] after hidden [tokens, hidden]."""
    return _ChunkedLogprobs.apply(
        hidden, model.head, model.logit_mask, targets, temperature, kernels or LogprobKernels()
    )


class _ChunkedLogprobs(torch.autograd.Function):
    """Backward computes each chunk's logits again; keeping them would outweigh all other activations."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        head: Tensor,
        mask: Tensor,
        targets: Tensor,
        temperature: float,
        kernels: LogprobKernels,
    ) -> Tensor:
        ctx.save_for_backward(hidden, mask, targets)
        ctx.head, ctx.temperature, ctx.kernels = head, temperature, kernels
        chunks = _logits(hidden, head)
        return torch.cat([kernels.forward(logits, mask, targets[chunk], temperature) for chunk, logits in chunks])

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        hidden, mask, targets = ctx.saved_tensors
        hidden_grad = torch.empty_like(hidden)
        for chunk, logits in _logits(hidden, ctx.head):
            logit_grad = ctx.kernels.backward(logits, mask, targets[chunk], ctx.temperature, upstream[chunk])
            hidden_grad[chunk] = logit_grad @ ctx.head
            add_weight_gradient(ctx.head, logit_grad, hidden[chunk])
        return hidden_grad, None, None, None, None, None


def chunk_tokens(device: torch.device) -> int:
    return CHUNK_TOKENS if device.type == "cpu" else CHUNK_TOKENS_CUDA


def _logits(hidden: Tensor, head: Tensor) -> Iterator[tuple[slice, Tensor]]:
    """Each chunk's logits, in one buffer."""
    size = min(chunk_tokens(hidden.device), len(hidden))
    buffer = hidden.new_empty(size, len(head))
    for start in range(0, len(hidden), size):
        chunk = slice(start, start + size)
        yield chunk, torch.mm(hidden[chunk], head.T, out=buffer[: len(hidden) - start])
