"""A decoder layer's operations on whole sequences. The references are in `rlvr.kernels.reference.layer`."""

from typing import Any

import torch
from torch import Tensor

from rlvr.kernels.reference import linear
from rlvr.kernels.reference.layer import Heads, LayerKernels, NormWeights
from rlvr.kernels.triton import pointwise, rope
from rlvr.kernels.triton.ragged import FlashAttention


def add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    """cuBLAS adds a 16-bit product straight to float32, with no rounding and no temporary."""
    if total.is_cpu or total.dtype == left.dtype:
        linear.add_product(total, left, right)
    else:
        torch.addmm(total, left, right, out_dtype=total.dtype, out=total)


def split_heads(qkv: Tensor, kv_heads: int, cos: Tensor, sin: Tensor, norm_weights: NormWeights, eps: float) -> Heads:
    return _SplitHeads.apply(qkv, kv_heads, cos, sin, eps, *(norm_weights or ()))


class _SplitHeads(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, qkv: Tensor, kv_heads: int, cos: Tensor, sin: Tensor, eps: float, *norms: Tensor) -> Heads:
        ctx.save_for_backward(qkv, cos, sin)
        ctx.norm_weights, ctx.eps = norms or None, eps
        return rope.split_heads(qkv, kv_heads, cos, sin, ctx.norm_weights, eps)

    @staticmethod
    def backward(ctx: Any, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor | None, ...]:
        (qkv, cos, sin), upstream = ctx.saved_tensors, (query.contiguous(), key.contiguous(), value.contiguous())
        gradient, norms = rope.join_heads(qkv, upstream, cos, sin, ctx.norm_weights, ctx.eps)
        return gradient, None, None, None, None, *(() if norms is None else norms)


class _SwiGLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate_up: Tensor) -> Tensor:
        ctx.save_for_backward(gate_up)
        return pointwise.swiglu(gate_up)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> Tensor:
        return pointwise.swiglu_gradient(ctx.saved_tensors[0], upstream.contiguous())


TRITON_LAYER = LayerKernels(split_heads, FlashAttention, _SwiGLU.apply, add_product)
