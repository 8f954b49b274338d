"""Log-probabilities of chosen tokens, without ever holding all the logits."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from rlvr.kernels.reference.linear import gradient_of
from rlvr.kernels.reference.logprobs import LogprobKernels

CHUNK_TOKENS = 512  # 297 MiB of float32 logits at Qwen3's vocabulary
# Each chunk reads and writes the head's whole gradient, which a GPU hides only behind a long matmul.
CHUNK_TOKENS_CUDA = 1024, 4096


@dataclass(frozen=True)
class _Softmax:
    """All that lies between a chunk's logits and the log-probabilities of its targets."""

    mask: Tensor
    targets: Tensor
    temperature: float
    kernels: LogprobKernels

    def logprobs(self, logits: Tensor, chunk: slice) -> Tensor:
        return self.kernels.forward(logits, self.mask, self.targets[chunk], self.temperature)

    def gradient(self, logits: Tensor, chunk: slice, upstream: Tensor) -> Tensor:
        return self.kernels.backward(logits, self.mask, self.targets[chunk], self.temperature, upstream[chunk])


def token_logprobs(
    hidden: Tensor, head: Tensor, mask: Tensor, targets: Tensor, temperature: float, kernels: LogprobKernels
) -> Tensor:
    """Log-probabilities [tokens] of targets [tokens] after hidden [tokens, hidden]. `mask` is added to the scores."""
    return _ChunkedLogprobs.apply(hidden, head, _Softmax(mask, targets, temperature, kernels))


class _ChunkedLogprobs(torch.autograd.Function):
    """Backward computes each chunk's logits again; keeping them would outweigh all other activations.

    On the CPU, where time is scarcer than memory, it starts with the chunk that forward left in its buffer.
    """

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, head: Tensor, softmax: _Softmax) -> Tensor:
        ctx.save_for_backward(hidden)
        buffer, multiply, logprobs = _buffer(hidden, head), softmax.kernels.multiply, []
        for chunk in _chunks(hidden):
            own = hidden[chunk]
            logprobs.append(softmax.logprobs(multiply(own, head.T, out=buffer[: len(own)]), chunk))
        ctx.head, ctx.softmax, ctx.last_logits = head, softmax, buffer if hidden.is_cpu else None
        return torch.cat(logprobs)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None, None]:
        (hidden,), head, kernels = ctx.saved_tensors, ctx.head, ctx.softmax.kernels
        hidden_grad, kept, ctx.last_logits = torch.empty_like(hidden), ctx.last_logits, None
        buffer = _buffer(hidden, head) if kept is None else kept
        for chunk in reversed(_chunks(hidden)):
            own = hidden[chunk]
            if kept is None:
                kernels.multiply(own, head.T, out=buffer[: len(own)])
            logit_grad, kept = ctx.softmax.gradient(buffer[: len(own)], chunk, upstream), None
            kernels.multiply(logit_grad, head, out=hidden_grad[chunk])
            if head.requires_grad:
                kernels.add_product(gradient_of(head), logit_grad.T, own)
        return hidden_grad, None, None


def head_logprobs(
    hidden: Tensor,
    head: Callable[[Tensor], Tensor],
    mask: Tensor,
    targets: Tensor,
    temperature: float,
    kernels: LogprobKernels,
) -> Tensor:
    """The same for a head that is any function from hidden states to logits, with parameters of its own."""
    return _AnyHeadLogprobs.apply(hidden, head, _Softmax(mask, targets, temperature, kernels))


class _AnyHeadLogprobs(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, head: Callable[[Tensor], Tensor], softmax: _Softmax) -> Tensor:
        ctx.save_for_backward(hidden)
        ctx.head, ctx.softmax = head, softmax
        return torch.cat([softmax.logprobs(head(hidden[chunk]), chunk) for chunk in _chunks(hidden)])

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None, None]:
        (hidden,) = ctx.saved_tensors
        hidden_grad = torch.empty_like(hidden)
        for chunk in _chunks(hidden):
            own = hidden[chunk].detach().requires_grad_()
            with torch.enable_grad():
                logits = ctx.head(own)
            # A copy, since the kernel overwrites it and a soft cap's backward pass reads it.
            logits.backward(ctx.softmax.gradient(logits.detach().clone(), chunk, upstream))
            hidden_grad[chunk] = own.grad
        return hidden_grad, None, None


def chunk_tokens(device: torch.device, tokens: int) -> int:
    """On a GPU it grows with the micro-batch, so that a small one keeps a small peak of memory."""
    least, most = CHUNK_TOKENS_CUDA
    return min(tokens, CHUNK_TOKENS if device.type == "cpu" else min(most, max(least, tokens // 1024 * 256)))


def _chunks(hidden: Tensor) -> list[slice]:
    size = chunk_tokens(hidden.device, len(hidden))
    return [slice(start, start + size) for start in range(0, len(hidden), size)]


def _buffer(hidden: Tensor, head: Tensor) -> Tensor:
    return hidden.new_empty(chunk_tokens(hidden.device, len(hidden)), len(head))
