"""The operations that a decoder layer is written over, in sampling and in the update."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from rlvr.kernels.reference.linear import Prepare, Project, project
from rlvr.kernels.reference.ragged import Lengths, RaggedAttention

Heads = tuple[Tensor, Tensor, Tensor]  # query [tokens, heads, dim], key and value [tokens, kv_heads, dim]
NormWeights = tuple[Tensor, Tensor] | None  # of the query norm and the key norm
SplitHeads = Callable[[Tensor, int, Tensor, Tensor, NormWeights, float], Heads]
Attention = Callable[[Tensor, Tensor, Tensor], Tensor]


def split_heads(qkv: Tensor, kv_heads: int, cos: Tensor, sin: Tensor, norm_weights: NormWeights, eps: float) -> Heads:
    """QK-norm and RoPE of qkv [tokens, heads + 2 * kv_heads, dim]. `sin` [tokens, 1, dim] starts negated."""
    query, key, value = qkv.split([qkv.shape[1] - 2 * kv_heads, kv_heads, kv_heads], dim=1)

    def rotated(x: Tensor, weight: Tensor | None) -> Tensor:
        """Hugging Face's layout: component i pairs with component i + dim / 2."""
        x = x if weight is None else F.rms_norm(x, weight.shape, weight, eps)
        return torch.addcmul(x * cos, x.roll(x.shape[-1] // 2, dims=-1), sin)

    query_norm, key_norm = norm_weights or (None, None)
    return rotated(query, query_norm), rotated(key, key_norm), value.contiguous()  # a view would keep all of qkv


def swiglu(gate_up: Tensor) -> Tensor:
    gate, up = gate_up.chunk(2, dim=1)
    return F.silu(gate) * up


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return F.rms_norm(x, weight.shape, weight, eps)


@dataclass(slots=True)
class Norm:
    """RMSNorm as what prepares a matmul's input, in a form that a kernel can fuse with the matmul."""

    kernel: Callable[[Tensor, Tensor, float], Tensor]
    weight: Tensor
    eps: float

    def __call__(self, x: Tensor) -> Tensor:
        return self.kernel(x, self.weight, self.eps)


@dataclass(frozen=True)
class LayerKernels:
    split_heads: SplitHeads = split_heads
    attention: Callable[[Lengths, torch.device], Attention] = RaggedAttention
    swiglu: Prepare = swiglu
    rms_norm: Callable[[Tensor, Tensor, float], Tensor] = rms_norm
    project: Project = project


REFERENCE_LAYER = LayerKernels()
