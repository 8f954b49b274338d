"""The operations that a decoder layer is written over, for whole sequences: in the update, and in a prefill."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from rlvr.kernels.reference.linear import AddProduct, Prepare, add_product
from rlvr.kernels.reference.ragged import Lengths, RaggedAttention

Heads = tuple[Tensor, Tensor, Tensor]  # query [tokens, heads, dim], key and value [tokens, kv_heads, dim]
NormWeights = tuple[Tensor, Tensor] | None  # of the query norm and the key norm
Attention = Callable[[Tensor, Tensor, Tensor], Tensor]


def split_heads(qkv: Tensor, kv_heads: int, cos: Tensor, sin: Tensor, norm_weights: NormWeights, eps: float) -> Heads:
    """QK-norm and RoPE of qkv [tokens, heads + 2 * kv_heads, dim]. `sin` [tokens, 1, dim] starts negated."""
    query, key, value = qkv.split([qkv.shape[1] - 2 * kv_heads, kv_heads, kv_heads], dim=1)

    def rotated(x: Tensor, weight: Tensor | None) -> Tensor:
        """Hugging Face's layout: component i pairs with component i + dim / 2."""
        x = x if weight is None else F.rms_norm(x, weight.shape, weight, eps)
        return torch.addcmul(x * cos, x.roll(x.shape[-1] // 2, dims=-1), sin)

    query_norm, key_norm = norm_weights or (None, None)
    return rotated(query, query_norm), rotated(key, key_norm), value


def swiglu(gate_up: Tensor) -> Tensor:
    gate, up = gate_up.chunk(2, dim=1)
    return F.silu(gate) * up


@dataclass(frozen=True)
class LayerKernels:
    split_heads: Callable[[Tensor, int, Tensor, Tensor, NormWeights, float], Heads] = split_heads
    attention: Callable[[Lengths, torch.device], Attention] = RaggedAttention
    swiglu: Prepare = swiglu
    add_product: AddProduct = add_product  # to a weight's gradient


REFERENCE_LAYER = LayerKernels()
