"""Causal attention over sequences of different lengths that lie end to end, with no padding."""

from collections.abc import Sequence
from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right

Lengths = Sequence[Sequence[int]]  # of each group: its prompt's, and then its completions'
# All but cuDNN, which plans anew for every length.
_GPU_KERNELS = SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH


class RaggedAttention:
    """A token sees its group's prompt, and its own sequence up to itself. Each completion gets a copy of the prompt."""

    def __init__(self, groups: Lengths, device: torch.device) -> None:
        self._queries: list[int] = []  # how many each sequence has
        self._keys: list[int] = []
        visible, end = [], 0
        for prompt_length, *lengths in groups:
            prompt = torch.arange(end, end + prompt_length)
            for shared, length in [(0, prompt_length), *((prompt_length, length) for length in lengths if length)]:
                self._queries.append(length)
                self._keys.append(shared + length)
                visible += [prompt[:shared], torch.arange(end, end + length)]
                end += length
        self._device, self._visible = device, None if self._queries == self._keys else torch.cat(visible).to(device)

    def __call__(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """Query [tokens, heads, dim], key and value [tokens, kv_heads, dim] -> [tokens, heads, dim]."""
        if self._visible is not None:
            key, value = key.index_select(0, self._visible), value.index_select(0, self._visible)
        parts = zip(query.split(self._queries), key.split(self._keys), value.split(self._keys), strict=True)
        return torch.cat([self._one(*map(_as_batch, own)).squeeze(0).transpose(0, 1) for own in parts])

    def _one(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """The last query sees all the keys: the mask is aligned lower right."""
        queries, keys = query.shape[2], key.shape[2]
        if not query.is_cpu:
            # The memory-efficient kernel has no grouped heads, and the fallback would keep every score.
            key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], dim=1) for x in (key, value))
            with sdpa_kernel(list(_GPU_KERNELS)):
                return F.scaled_dot_product_attention(query, key, value, causal_lower_right(queries, keys))
        if queries == keys:
            return F.scaled_dot_product_attention(query, key, value, is_causal=True, enable_gqa=True)
        return F.scaled_dot_product_attention(query, key, value, self._mask[-queries:, -keys:], enable_gqa=True)

    @cached_property
    def _mask(self) -> Tensor:
        """Every sequence's mask is a corner of this one, so that backward keeps no copy for each layer."""
        queries = max(own for own, keys in zip(self._queries, self._keys, strict=True) if own < keys)
        keys = max(self._keys)
        return torch.full((queries, keys), -torch.inf, device=self._device).triu_(keys - queries + 1)


def _as_batch(x: Tensor) -> Tensor:
    return x.transpose(0, 1)[None]
