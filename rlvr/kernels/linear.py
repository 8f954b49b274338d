"""A linear layer's matmuls, forward and backward."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

_TYPICAL_ROWS = 32  # a hint; a packed weight takes any number

Prepare = Callable[[Tensor], Tensor]


def unchanged(x: Tensor) -> Tensor:
    return x


def project(x: Tensor, weight: Tensor, bias: Tensor | None = None, prepare: Prepare = unchanged) -> Tensor:
    """`F.linear` of prepare(x) [rows, inputs]. The weight may be packed; its gradient goes straight to `weight.grad`.

    Backward runs `prepare` again instead of keeping its results. For norms and SwiGLU, that saves a third of
    a layer's activations and repeats no matmul.
    """
    if weight.is_mkldnn:
        return torch.ops.mkldnn._linear_pointwise(prepare(x), weight, bias, "none", [], "")
    if weight.requires_grad and torch.is_grad_enabled():
        return _Projection.apply(x, weight, bias, prepare)
    return F.linear(prepare(x), weight, bias)


def can_pack(device: torch.device, dtype: torch.dtype) -> bool:
    x86 = torch.backends.cpu.get_cpu_capability().startswith("AVX")
    return device.type == "cpu" and dtype == torch.float32 and x86 and torch.backends.mkldnn.is_available()


def pack(weight: Tensor) -> Tensor:
    """A copy in oneDNN's blocked layout. With few rows, BLAS spends half its time making one in every call."""
    return torch.ops.mkldnn._reorder_linear_weight(weight.detach(), _TYPICAL_ROWS)


def add_weight_gradient(weight: Tensor, upstream: Tensor, x: Tensor) -> None:
    """weight.grad += upstream.T @ x, with no temporary of the weight's size, and on CUDA no rounding to bfloat16."""
    if weight.grad is None:
        weight.grad = torch.zeros_like(weight, dtype=weight.grad_dtype)
    if weight.grad.dtype == x.dtype:
        weight.grad.addmm_(upstream.T, x)
    elif x.is_cuda:
        torch.addmm(weight.grad, upstream.T, x, out_dtype=weight.grad.dtype, out=weight.grad)
    else:
        weight.grad += upstream.T @ x


class _Projection(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, prepare: Prepare) -> Tensor:
        ctx.save_for_backward(x)
        # The parameter itself: under recomputation, a saved tensor comes back as an alias.
        ctx.weight, ctx.prepare = weight, prepare
        return F.linear(prepare(x), weight, bias)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        x = ctx.saved_tensors[0].detach().requires_grad_()
        with torch.enable_grad():
            prepared = ctx.prepare(x)
        add_weight_gradient(ctx.weight, upstream, prepared)
        prepared.backward(upstream @ ctx.weight)
        return x.grad, None, upstream.sum(dim=0) if ctx.needs_input_grad[2] else None, None
