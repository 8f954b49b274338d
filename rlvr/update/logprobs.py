"""Log-probabilities of chosen tokens, without ever holding all the logits."""

from typing import Any

import torch
from torch import Tensor

from rlvr.model.decoder import Decoder, policy_logits

CHUNK_TOKENS = 256  # 148 MiB of float32 logits at Qwen3's vocabulary


def token_logprobs(model: Decoder, hidden: Tensor, targets: Tensor, temperature: float) -> Tensor:
    """Log-probabilities [tokens] of targets [tokens] after hidden [tokens, hidden]."""
    return _ChunkedLogprobs.apply(hidden, model.head, model.logit_mask, targets, temperature)


class _ChunkedLogprobs(torch.autograd.Function):
    """Backward computes each chunk's logits again; keeping them would outweigh all other activations."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, head: Tensor, mask: Tensor, targets: Tensor, temperature: float) -> Tensor:
        ctx.save_for_backward(hidden, head, mask, targets)
        ctx.temperature = temperature
        chunks = [
            policy_logits(states, head, mask, temperature).log_softmax(dim=1).gather(1, chosen[:, None])[:, 0]
            for states, chosen in zip(hidden.split(CHUNK_TOKENS), targets.split(CHUNK_TOKENS), strict=True)
        ]
        return torch.cat(chunks)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        hidden, head, mask, targets = ctx.saved_tensors
        hidden_grad, head_grad = torch.empty_like(hidden), torch.zeros_like(head, dtype=torch.float32)
        for start in range(0, len(hidden), CHUNK_TOKENS):
            chunk = slice(start, start + CHUNK_TOKENS)
            scale = upstream[chunk, None] / ctx.temperature
            # d log p(target) / d logits = one_hot(target) - softmax(logits)
            logit_grad = policy_logits(hidden[chunk], head, mask, ctx.temperature).softmax(dim=1).mul_(-scale)
            logit_grad = logit_grad.scatter_add_(1, targets[chunk, None], scale).to(head.dtype)
            hidden_grad[chunk] = logit_grad @ head
            if head.dtype == torch.float32:
                head_grad.addmm_(logit_grad.T, hidden[chunk])
            else:
                head_grad += logit_grad.T @ hidden[chunk]
        return hidden_grad, head_grad, None, None, None
