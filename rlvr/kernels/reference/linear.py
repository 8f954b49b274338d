"""Linear layers and the embedding, whose gradients are added in place."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

_FEW_ROWS = 64  # up to here, BLAS on a CPU is up to twice as fast with the weight as its left operand

Prepare = Callable[[Tensor], Tensor]
Multiply = Callable[..., Tensor]  # like `torch.mm`, with its `out`
AddProduct = Callable[[Tensor, Tensor, Tensor], None]
Project = Callable[[Tensor, Tensor, Tensor | None, Prepare, Tensor | None], Tensor]


def unchanged(x: Tensor) -> Tensor:
    return x


def add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    """total += left @ right, where `total` may have more digits than the others."""
    if total.dtype == left.dtype:
        total.addmm_(left, right)
    else:
        total += left @ right


def project(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    prepare: Prepare = unchanged,
    residual: Tensor | None = None,
    add: AddProduct = add_product,
    multiply: Multiply = torch.mm,
) -> Tensor:
    """`residual` plus `F.linear` of prepare(x) [rows, inputs]. The weight's gradient goes straight to its `grad`.

    Backward runs `prepare` again instead of keeping its results. For norms and SwiGLU, that saves a third of
    a layer's activations and repeats no matmul.
    """
    if (weight.requires_grad or x.requires_grad) and torch.is_grad_enabled():
        y = _Projection.apply(x, weight, bias, prepare, add, multiply)
    elif x.is_cpu and len(x) <= _FEW_ROWS and bias is None:
        y = (weight @ prepare(x).T).T.contiguous()
    else:
        y = _linear(prepare(x), weight, bias, multiply)
    return y if residual is None else residual + y


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None, multiply: Multiply) -> Tensor:
    return multiply(x, weight.T) if bias is None else F.linear(x, weight, bias)


def embed(tokens: Tensor, weight: Tensor) -> Tensor:
    """`F.embedding`, whose backward would build a gradient of the whole table for the sake of a few rows."""
    if weight.requires_grad and weight.grad_dtype == torch.float32:  # in bfloat16, a frequent token's sum would stall
        return _Embedding.apply(tokens, weight)
    return F.embedding(tokens, weight)


def gradient_of(weight: Tensor) -> Tensor:
    if weight.grad is None:
        weight.grad = torch.zeros_like(weight, dtype=weight.grad_dtype)
    return weight.grad


class _Embedding(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tokens: Tensor, weight: Tensor) -> Tensor:
        ctx.tokens, ctx.weight = tokens, weight
        return F.embedding(tokens, weight)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[None, None]:
        gradient_of(ctx.weight).index_add_(0, ctx.tokens, upstream.float())
        return None, None


class _Projection(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, prepare: Prepare, add: AddProduct, multiply: Multiply
    ) -> Tensor:
        ctx.save_for_backward(x)
        # The parameter itself: under recomputation, a saved tensor comes back as an alias.
        ctx.weight, ctx.prepare, ctx.add, ctx.multiply = weight, prepare, add, multiply
        return _linear(prepare(x), weight, bias, multiply)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        x = ctx.saved_tensors[0].detach().requires_grad_()
        with torch.enable_grad():
            prepared = ctx.prepare(x)
        if ctx.weight.requires_grad:
            ctx.add(gradient_of(ctx.weight), upstream.T, prepared)
        gradient = ctx.multiply(upstream, ctx.weight)
        if prepared is not x:
            prepared.backward(gradient)
            gradient = x.grad
        return gradient, None, upstream.sum(dim=0) if ctx.needs_input_grad[2] else None, None, None, None
