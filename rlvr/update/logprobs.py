"""Log-probabilities of chosen tokens, without ever holding all the logits."""

from typing import Any

import torch
from torch import Tensor

from rlvr.kernels.linear import project
from rlvr.kernels.logprobs import LogprobKernels
from rlvr.model.decoder import Decoder

CHUNK_TOKENS = 256  # 148 MiB of float32 logits at Qwen3's vocabulary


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
        ctx.save_for_backward(hidden, head, mask, targets)
        ctx.temperature, ctx.kernels = temperature, kernels
        chunks = [
            kernels.forward(project(states, head), mask, chosen, temperature)
            for states, chosen in zip(hidden.split(CHUNK_TOKENS), targets.split(CHUNK_TOKENS), strict=True)
        ]
        return torch.cat(chunks)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        hidden, head, mask, targets = ctx.saved_tensors
        hidden_grad, head_grad = torch.empty_like(hidden), torch.zeros_like(head, dtype=torch.float32)
        for start in range(0, len(hidden), CHUNK_TOKENS):
            chunk = slice(start, start + CHUNK_TOKENS)
            logits = project(hidden[chunk], head)
            logit_grad = ctx.kernels.backward(logits, mask, targets[chunk], ctx.temperature, upstream[chunk])
            hidden_grad[chunk] = logit_grad @ head
            if head.dtype == torch.float32:
                head_grad.addmm_(logit_grad.T, hidden[chunk])
            else:
                head_grad += logit_grad.T @ hidden[chunk]
        return hidden_grad, head_grad, None, None, None, None
