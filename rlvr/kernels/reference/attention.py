"""Attention of several new tokens a row over a paged cache. It serves prompts, observations, decoding and drafts."""

from dataclasses import dataclass
from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from rlvr.kernels.reference.layer import NormWeights, split_heads

TILES_AT_ONCE = 16  # whose keys and values are gathered together, which bounds the copy
# All but cuDNN, which plans anew for every length.
_KERNELS = SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH


@dataclass(frozen=True)
class Tiles:
    """The tokens of a pass, as tiles of `width`. A tile holds consecutive tokens of one row, and then padding.

    Position p of a row is cached in entry `table[slot, p // block_size] * block_size + p % block_size`. No row has
    block 0, so padding may write there.
    """

    table: Tensor  # [slots, blocks]
    block_size: int
    slots: Tensor  # [tiles]
    starts: Tensor  # [tiles], the position of each one's first token
    counts: Tensor  # [tiles], of tokens that are not padding
    width: int
    span: int  # no position is as large

    @cached_property
    def positions(self) -> Tensor:
        """[tiles, width]. Padding repeats the last real one."""
        return self.starts[:, None] + self._offsets.minimum((self.counts[:, None] - 1).clamp(min=0))

    @cached_property
    def written(self) -> Tensor:
        """Each token's entry."""
        return (self._entries(self.positions) * (self._offsets < self.counts[:, None])).flatten()

    @cached_property
    def read(self) -> Tensor:
        """Each tile's entries [tiles, span]. Past its end they repeat, so that no unwritten entry is touched."""
        positions = torch.arange(self.span, device=self.slots.device).minimum(self.positions[:, -1:])
        return self._entries(positions) * (self.counts[:, None] > 0)

    @cached_property
    def _offsets(self) -> Tensor:
        return torch.arange(self.width, device=self.slots.device)

    def _entries(self, positions: Tensor) -> Tensor:
        blocks = self.table[self.slots].gather(1, positions // self.block_size)
        return blocks * self.block_size + positions % self.block_size


def attend(qkv: Tensor, cache: Tensor, tiles: Tiles, rotation: Tensor, norm_weights: NormWeights, eps: float) -> Tensor:
    """QK-norm, RoPE, the cache write and attention: from qkv [tokens, all heads * dim] to [tokens, heads * dim].

    `cache` [2, entries, kv_heads, dim] is one layer's keys and values. `rotation` [positions, dim] holds each
    position's cosines and then its sines. The result for padding is finite, and means nothing.
    """
    _, _, kv_heads, dim = cache.shape
    cos, sin = rotation[tiles.positions.flatten(), None].chunk(2, dim=2)
    angles = torch.cat([cos, cos], dim=2), torch.cat([-sin, sin], dim=2)
    query, key, value = split_heads(qkv.unflatten(1, (-1, dim)), kv_heads, *angles, norm_weights, eps)
    cache.index_copy_(1, tiles.written, torch.stack([key, value]))

    # The query heads that share a key head become more rows of a tile, so no key is repeated for them.
    fold, mixed = query.shape[1] // kv_heads, []
    folded = query.reshape(-1, tiles.width, kv_heads, fold, dim).transpose(1, 2).flatten(2, 3)
    every = torch.arange(tiles.span, device=qkv.device)
    parts = (whole.split(TILES_AT_ONCE) for whole in (folded, tiles.read, tiles.positions))
    for queries, entries, positions in zip(*parts, strict=True):
        keys, values = (half.index_select(0, entries.flatten()).unflatten(0, entries.shape) for half in cache)
        visible = every <= positions[:, None, :, None, None].expand(-1, -1, -1, fold, -1).flatten(2, 3)
        with sdpa_kernel(list(_KERNELS)):
            mixed.append(F.scaled_dot_product_attention(queries, keys.transpose(1, 2), values.transpose(1, 2), visible))
        del keys, values  # before the next are gathered
    return torch.cat(mixed).unflatten(2, (tiles.width, fold)).transpose(1, 2).reshape(len(qkv), -1)
