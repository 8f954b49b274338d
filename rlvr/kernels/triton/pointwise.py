# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators
"""SwiGLU and its gradient."""

import torch
import triton
import triton.language as tl
from torch import Tensor

_SWIGLU_BLOCK = 1024


def swiglu(gate_up: Tensor) -> Tensor:
    """silu(gate) * up [rows, mlp], from gate and up side by side."""
    rows, mlp = len(gate_up), gate_up.shape[1] // 2
    product = gate_up.new_empty(rows, mlp)
    _swiglu[rows, triton.cdiv(mlp, _SWIGLU_BLOCK)](gate_up, product, mlp, _SWIGLU_BLOCK)
    return product


@triton.jit
def _swiglu(gate_up, product, MLP: tl.constexpr, BLOCK: tl.constexpr):
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    gate = tl.load(gate_up + 2 * row * MLP + column, column < MLP, 0.0).to(tl.float32)
    up = tl.load(gate_up + (2 * row + 1) * MLP + column, column < MLP, 0.0).to(tl.float32)
    tl.store(product + row * MLP + column, gate / (1 + tl.exp(-gate)) * up, column < MLP)


def swiglu_gradient(gate_up: Tensor, upstream: Tensor) -> Tensor:
    rows, mlp = upstream.shape
    gradient = torch.empty_like(gate_up)
    _swiglu_gradient[rows, triton.cdiv(mlp, _SWIGLU_BLOCK)](gate_up, upstream, gradient, mlp, _SWIGLU_BLOCK)
    return gradient


@triton.jit
def _swiglu_gradient(gate_up, upstream, gradient, MLP: tl.constexpr, BLOCK: tl.constexpr):
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    at, real = 2 * row * MLP + column, column < MLP
    gate, up = tl.load(gate_up + at, real, 0.0).to(tl.float32), tl.load(gate_up + MLP + at, real, 0.0).to(tl.float32)
    sigmoid = 1 / (1 + tl.exp(-gate))
    weighted = tl.load(upstream + row * MLP + column, real, 0.0).to(tl.float32) * sigmoid
    tl.store(gradient + at, weighted * up * (1 + gate * (1 - sigmoid)), real)
    tl.store(gradient + MLP + at, weighted * gate, real)
