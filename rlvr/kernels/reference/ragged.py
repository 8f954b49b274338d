"""Causal attention over sequences of different lengths that lie end to end, with no padding."""

from collections.abc import Sequence
from functools import cached_property
from itertools import accumulate

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.backends.cuda import SDPAParams, can_use_flash_attention
from torch.nn.attention.bias import causal_lower_right


class RaggedAttention:
    """A sequence may have more keys than queries. Its last query sees them all: the mask is aligned lower right."""

    def __init__(self, queries: Sequence[int], keys: Sequence[int], device: torch.device) -> None:
        self._queries, self._keys, self._device = list(queries), list(keys), device

    def __call__(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """Query [queries, heads, dim], key and value [keys, kv_heads, dim] -> [queries, heads, dim]."""
        if _suits_flash(query, key, value):
            return self._flash(query, key, value)
        parts = zip(query.split(self._queries), key.split(self._keys), value.split(self._keys), strict=True)
        return torch.cat([self._one(*map(_as_batch, own)).squeeze(0).transpose(0, 1) for own in parts])

    def _flash(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """One launch. SDPA would take one a sequence, and may pick cuDNN, which plans anew for every shape."""
        # These are upper bounds. At 1, flash would switch to its layout for decoding.
        longest = max(2, *self._queries), max(2, *self._keys)
        return torch.ops.aten._flash_attention_forward(
            query, key, value, *self._offsets, *longest, dropout_p=0.0, is_causal=True, return_debug_mask=False
        )[0]

    def _one(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        queries, keys = query.shape[2], key.shape[2]
        if not query.is_cpu:
            # The memory-efficient kernel has no grouped heads, and the fallback would keep every score.
            key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], dim=1) for x in (key, value))
            return F.scaled_dot_product_attention(query, key, value, causal_lower_right(queries, keys))
        if queries == keys:
            return F.scaled_dot_product_attention(query, key, value, is_causal=True, enable_gqa=True)
        return F.scaled_dot_product_attention(query, key, value, self._mask[-queries:, -keys:], enable_gqa=True)

    @cached_property
    def _offsets(self) -> Tensor:
        offsets = [[0, *accumulate(lengths)] for lengths in (self._queries, self._keys)]
        return torch.tensor(offsets, dtype=torch.int32, device=self._device)

    @cached_property
    def _mask(self) -> Tensor:
        """Every sequence's mask is a corner of this one, so that backward keeps no copy for each layer."""
        queries = max(own for own, keys in zip(self._queries, self._keys, strict=True) if own < keys)
        keys = max(self._keys)
        return torch.full((queries, keys), -torch.inf, device=self._device).triu_(keys - queries + 1)


def _suits_flash(query: Tensor, key: Tensor, value: Tensor) -> bool:
    if not query.is_cuda or query.shape[2] % 8:
        return False
    query, key, value = map(_as_batch, (query, key, value))
    return can_use_flash_attention(SDPAParams(query, key, value, None, 0.0, False, True))


def _as_batch(x: Tensor) -> Tensor:
    return x.transpose(0, 1)[None]
