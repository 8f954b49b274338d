"""A linear layer's matmul, in the operand order that suits its shape."""

import torch.nn.functional as F
from torch import Tensor

_FEW_ROWS = 128


def project(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear` of x [rows, inputs]."""
    if x.is_cpu and len(x) <= _FEW_ROWS:
        # With few rows, the CPU's BLAS is up to twice as fast with the weight on the left.
        product = (weight @ x.T).T.contiguous()
        return product if bias is None else product + bias
    return F.linear(x, weight, bias)
