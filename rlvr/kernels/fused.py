"""Joins a kernel and the kernel of its gradient into an operation that autograd can follow."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from rlvr.kernels.reference.layer import Heads, NormWeights, SplitHeads

# (qkv if there are norms, the heads' gradients, cos, sin, norm weights, eps) -> qkv's gradient, and the norms' [2, dim]
JoinHeads = Callable[[Tensor | None, Heads, Tensor, Tensor, NormWeights, float], tuple[Tensor, Tensor | None]]


def fused(kernel: Callable[..., Tensor], gradient: Callable[..., Any]) -> Callable[..., Tensor]:
    """`gradient` takes the kernel's arguments and then the upstream gradient, and gives one for each tensor.

    The tensors come first, and both get them contiguous. Nothing else is kept for backward.
    """
    return lambda *arguments: _Fused.apply(kernel, gradient, *arguments)


class _Fused(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, kernel: Callable[..., Tensor], gradient: Callable[..., Any], *arguments: Any) -> Tensor:
        tensors = [argument.contiguous() for argument in arguments if isinstance(argument, Tensor)]
        ctx.save_for_backward(*tensors)
        ctx.gradient, ctx.others = gradient, arguments[len(tensors) :]
        return kernel(*tensors, *ctx.others)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        found = ctx.gradient(*ctx.saved_tensors, *ctx.others, upstream.contiguous())
        return None, None, *([found] if isinstance(found, Tensor) else found), *(None for _ in ctx.others)


def fused_heads(split: SplitHeads, join: JoinHeads) -> SplitHeads:
    return lambda qkv, kv_heads, cos, sin, norm_weights, eps: _SplitHeads.apply(
        split, join, qkv, kv_heads, cos, sin, eps, *(norm_weights or ())
    )


class _SplitHeads(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, split: SplitHeads, join: JoinHeads, *arguments: Any) -> Heads:
        qkv, kv_heads, cos, sin, eps, *norms = arguments
        ctx.save_for_backward(qkv if norms else None, cos, sin)  # RoPE's own gradient needs only the angles
        ctx.join, ctx.norm_weights, ctx.eps = join, tuple(norms) or None, eps
        return split(qkv, kv_heads, cos, sin, ctx.norm_weights, eps)

    @staticmethod
    def backward(ctx: Any, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor | None, ...]:
        (qkv, cos, sin), upstream = ctx.saved_tensors, (query.contiguous(), key.contiguous(), value.contiguous())
        gradient, norms = ctx.join(qkv, upstream, cos, sin, ctx.norm_weights, ctx.eps)
        return None, None, gradient, None, None, None, None, *(() if norms is None else norms)
