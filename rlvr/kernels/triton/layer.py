"""A decoder layer's operations on whole sequences. The references are in `rlvr.kernels.reference.layer`."""

from functools import partial

import torch
from torch import Tensor

from rlvr.kernels.fused import fused, fused_heads
from rlvr.kernels.reference import linear
from rlvr.kernels.reference.layer import LayerKernels
from rlvr.kernels.triton import pointwise, rope
from rlvr.kernels.triton.ragged import FlashAttention


def add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    """cuBLAS adds a 16-bit product straight to float32, with no rounding and no temporary."""
    if total.is_cpu or total.dtype == left.dtype:
        linear.add_product(total, left, right)
    else:
        torch.addmm(total, left, right, out_dtype=total.dtype, out=total)


TRITON_LAYER = LayerKernels(
    split_heads=fused_heads(rope.split_heads, rope.join_heads),
    attention=FlashAttention,
    swiglu=fused(pointwise.swiglu, pointwise.swiglu_gradient),
    project=partial(linear.project, add=add_product),
)
