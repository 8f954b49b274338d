"""Log-probabilities of chosen tokens, without ever holding all the logits."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from rlvr.kernels.reference.linear import gradient_of
from rlvr.kernels.reference.logprobs import LogprobKernels

CHUNK_TOKENS = 512  # 297 MiB of float32 logits at Qwen3's vocabulary
# Each chunk reads and writes the head's whole gradient, which a GPU hides only behind a long matmul.
CHUNK_TOKENS_CUDA = 1024, 4096


def token_logprobs(
    hidden: Tensor, head: Tensor, mask: Tensor, targets: Tensor, temperature: float, kernels: LogprobKernels
) -> Tensor:
    """Log-probabilities [tokens] of targets [tokens] after hidden [tokens, hidden]. `mask` is added to the scores."""
    return _ChunkedLogprobs.apply(hidden, head, mask, targets, temperature, kernels)


class _ChunkedLogprobs(torch.autograd.Function):
    """Backward computes each chunk's logits again; keeping them would outweigh all other activations.

    On the CPU, where time is scarcer than memory, it starts with the chunk that forward left in its buffer.
    """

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
        buffer, logprobs = _buffer(hidden, head), []
        for chunk in _chunks(hidden):
            logits = _logits(hidden[chunk], head, buffer, kernels)
            logprobs.append(kernels.forward(logits, mask, targets[chunk], temperature))
        ctx.last_logits = buffer if hidden.is_cpu else None
        return torch.cat(logprobs)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        hidden, mask, targets = ctx.saved_tensors
        hidden_grad, kept, ctx.last_logits = torch.empty_like(hidden), ctx.last_logits, None
        buffer = _buffer(hidden, ctx.head) if kept is None else kept
        for chunk in reversed(_chunks(hidden)):
            own = hidden[chunk]
            logits, kept = _logits(own, ctx.head, buffer, ctx.kernels) if kept is None else kept[: len(own)], None
            logit_grad = ctx.kernels.backward(logits, mask, targets[chunk], ctx.temperature, upstream[chunk])
            ctx.kernels.multiply(logit_grad, ctx.head, out=hidden_grad[chunk])
            if ctx.head.requires_grad:
                ctx.kernels.add_product(gradient_of(ctx.head), logit_grad.T, own)
        return hidden_grad, None, None, None, None, None


def head_logprobs(
    hidden: Tensor,
    head: Callable[[Tensor], Tensor],
    mask: Tensor,
    targets: Tensor,
    temperature: float,
    kernels: LogprobKernels,
) -> Tensor:
    """The same for a head that is any function from hidden states to logits, with parameters of its own."""
    return _AnyHeadLogprobs.apply(hidden, head, mask, targets, temperature, kernels)


class _AnyHeadLogprobs(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        head: Callable[[Tensor], Tensor],
        mask: Tensor,
        targets: Tensor,
        temperature: float,
        kernels: LogprobKernels,
    ) -> Tensor:
        ctx.save_for_backward(hidden, mask, targets)
        ctx.head, ctx.temperature, ctx.kernels = head, temperature, kernels
        return torch.cat([kernels.forward(head(hidden[at]), mask, targets[at], temperature) for at in _chunks(hidden)])

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        hidden, mask, targets = ctx.saved_tensors
        hidden_grad = torch.empty_like(hidden)
        for chunk in _chunks(hidden):
            own = hidden[chunk].detach().requires_grad_()
            with torch.enable_grad():
                logits = ctx.head(own)
            # A copy, since the kernel overwrites it and a soft cap's backward pass reads it.
            gradient = ctx.kernels.backward(
                logits.detach().clone(), mask, targets[chunk], ctx.temperature, upstream[chunk]
            )
            logits.backward(gradient)
            hidden_grad[chunk] = own.grad
        return hidden_grad, None, None, None, None, None


def chunk_tokens(device: torch.device, tokens: int) -> int:
    """On a GPU it grows with the micro-batch, so that a small one keeps a small peak of memory."""
    least, most = CHUNK_TOKENS_CUDA
    return min(tokens, CHUNK_TOKENS if device.type == "cpu" else min(most, max(least, tokens // 1024 * 256)))


def _chunks(hidden: Tensor) -> list[slice]:
    size = chunk_tokens(hidden.device, len(hidden))
    return [slice(start, start + size) for start in range(0, len(hidden), size)]


def _buffer(hidden: Tensor, head: Tensor) -> Tensor:
    return hidden.new_empty(chunk_tokens(hidden.device, len(hidden)), len(head))


def _logits(hidden: Tensor, head: Tensor, buffer: Tensor, kernels: LogprobKernels) -> Tensor:
    return kernels.multiply(hidden, head.T, out=buffer[: len(hidden)])
