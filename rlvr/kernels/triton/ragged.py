# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators
"""Flash attention over packed groups, in which completions read their prompt's keys and values where they lie.

torch's kernel needs a copy of them for each completion, and adds its gradients in an order that varies. Here the
queries' gradient and the keys' have a kernel each, so that every sum belongs to one program.
"""

import math
from functools import cached_property
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from rlvr.kernels.reference.ragged import Lengths, RaggedAttention
from rlvr.kernels.triton import attention

_TILE = 64  # tokens that are a program's own
# How many of the other tokens it takes at a time, and its stages of prefetching.
_BY_QUERIES, _BY_KEYS = (64, 2), (32, 3)
_WIDEST_HEAD = 128  # whose tiles fit a program's registers
_LOG2_E = tl.constexpr(math.log2(math.e))


class FlashAttention:
    """Like `RaggedAttention`, to which it leaves the work that has no tensor cores: its tiles would spill."""

    def __init__(self, groups: Lengths, device: torch.device) -> None:
        self._groups, self._device, self._tiles = groups, device, _tiles(groups).to(device)

    def __call__(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        if not attention.has_tensor_cores(query) or query.shape[2] > _WIDEST_HEAD:
            return self._reference(query, key, value)
        return _Attention.apply(query.contiguous(), key.contiguous(), value.contiguous(), self._tiles)

    @cached_property
    def _reference(self) -> RaggedAttention:
        return RaggedAttention(self._groups, self._device)


def _tiles(groups: Lengths) -> Tensor:
    """Each sequence cut into tiles, with a row for each that `_tile` reads."""
    tiles, end = [], 0
    for prompt_length, *lengths in groups:
        prompt_start, end = end, end + prompt_length
        reach = end + sum(lengths)
        tiles += [(first, prompt_start, end, 0, 0, reach) for first in range(prompt_start, end, _TILE)]
        for length in lengths:
            start, end = end, end + length
            tiles += [(first, start, end, prompt_start, prompt_length, end) for first in range(start, end, _TILE)]
    # A prompt's keys have the most readers, so their programs must not be the last to start.
    return torch.tensor(sorted(tiles, key=lambda tile: tile[4] > 0), dtype=torch.int32)


@triton.jit
def _tile(tiles, HEADS: tl.constexpr):
    """The program's head and first token; its sequence's bounds; the prompt that it reads; the end of its readers."""
    at = tiles + tl.program_id(0) // HEADS * 6
    bounds = tl.load(at), tl.load(at + 1), tl.load(at + 2), tl.load(at + 3), tl.load(at + 4), tl.load(at + 5)
    return tl.program_id(0) % HEADS, bounds


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, tiles: Tensor) -> Tensor:
        mixed, log_totals = torch.empty_like(query), query.new_empty(query.shape[:2], dtype=torch.float32)
        _launch(_mix, _BY_QUERIES, tiles, query.shape[1], query, key, value, mixed, log_totals)
        ctx.save_for_backward(query, key, value, mixed, log_totals)
        ctx.tiles = tiles
        return mixed

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, mixed, log_totals = ctx.saved_tensors
        query_grad, key_grad, value_grad, means = map(torch.empty_like, (query, key, value, log_totals))
        shared = query, key, value, upstream.contiguous(), log_totals, means
        _launch(_query_gradient, _BY_QUERIES, ctx.tiles, query.shape[1], *shared, mixed, query_grad)
        _launch(_key_gradient, _BY_KEYS, ctx.tiles, key.shape[1], *shared, key_grad, value_grad)
        return query_grad, key_grad, value_grad, None


def _launch(kernel: Any, sizes: tuple[int, int], tiles: Tensor, programs: int, *tensors: Tensor) -> None:
    """`programs` for each tile. The first two tensors are the queries and the keys."""
    (block, stages), (_, heads, dim) = sizes, tensors[0].shape
    shape = heads, tensors[1].shape[1], dim, max(16, triton.next_power_of_2(dim)), _TILE, block
    kernel[(len(tiles) * programs,)](*tensors, tiles, dim**-0.5, *shape, num_warps=4, num_stages=stages)


# fmt: off
@triton.jit
def _mix(
    query, key, value, mixed, log_totals, tiles, scale,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr, DIM_BLOCK: tl.constexpr,
    TILE: tl.constexpr, BLOCK: tl.constexpr,
):
    # fmt: on
    head, bounds = _tile(tiles, HEADS)
    first, end = bounds[0], bounds[2]
    token, kv_head = first + tl.arange(0, TILE), head // (HEADS // KV_HEADS)
    at, real = _place(first, end, head, HEADS, DIM, DIM_BLOCK, TILE)
    queries = tl.load(query + at, real, 0.0)

    peak, total = tl.full([TILE], -1e30, tl.float32), tl.full([TILE], 0.0, tl.float32)
    sums = tl.full([TILE, DIM_BLOCK], 0.0, tl.float32)
    for block in range(_key_blocks(bounds, TILE, BLOCK)):
        keys, values, position = _key_block(key, value, bounds, block, kv_head, KV_HEADS, DIM, DIM_BLOCK, BLOCK)
        scores = tl.where(position[None, :] <= token[:, None], tl.dot(queries, tl.trans(keys)), -float("inf"))
        new_peak = tl.maximum(peak, tl.max(scores, axis=1) * (scale * _LOG2_E))
        weights, decay = tl.exp2(scores * (scale * _LOG2_E) - new_peak[:, None]), tl.exp2(peak - new_peak)
        total = total * decay + tl.sum(weights, axis=1)
        sums = tl.dot(weights.to(values.dtype), values, sums * decay[:, None])
        peak = new_peak
    tl.store(mixed + at, sums / total[:, None], real)
    tl.store(log_totals + token.to(tl.int64) * HEADS + head, peak + tl.log2(total), token < end)


# fmt: off
@triton.jit
def _query_gradient(
    query, key, value, upstream, log_totals, means, mixed, query_grad, tiles, scale,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr, DIM_BLOCK: tl.constexpr,
    TILE: tl.constexpr, BLOCK: tl.constexpr,
):
    # fmt: on
    """Also stores `means`: for each query, the mean of its weights' gradients under those weights."""
    head, bounds = _tile(tiles, HEADS)
    first, end = bounds[0], bounds[2]
    token, kv_head = first + tl.arange(0, TILE), head // (HEADS // KV_HEADS)
    at, real = _place(first, end, head, HEADS, DIM, DIM_BLOCK, TILE)
    queries, upstreams = tl.load(query + at, real, 0.0), tl.load(upstream + at, real, 0.0)
    log_total = tl.load(log_totals + token.to(tl.int64) * HEADS + head, token < end, 0.0)
    mean = tl.sum(tl.load(mixed + at, real, 0.0).to(tl.float32) * upstreams.to(tl.float32), axis=1)
    tl.store(means + token.to(tl.int64) * HEADS + head, mean, token < end)

    sums = tl.full([TILE, DIM_BLOCK], 0.0, tl.float32)
    for block in range(_key_blocks(bounds, TILE, BLOCK)):
        keys, values, position = _key_block(key, value, bounds, block, kv_head, KV_HEADS, DIM, DIM_BLOCK, BLOCK)
        weights = tl.exp2(tl.dot(queries, tl.trans(keys)) * (scale * _LOG2_E) - log_total[:, None])
        weights = tl.where(position[None, :] <= token[:, None], weights, 0.0)
        score_grads = weights * (tl.dot(upstreams, tl.trans(values)) - mean[:, None])
        sums = tl.dot(score_grads.to(keys.dtype), keys, sums)
    tl.store(query_grad + at, sums * scale, real)


# fmt: off
@triton.jit
def _key_gradient(
    query, key, value, upstream, log_totals, means, key_grad, value_grad, tiles, scale,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr, DIM_BLOCK: tl.constexpr,
    TILE: tl.constexpr, BLOCK: tl.constexpr,
):
    # fmt: on
    """A key's readers lie side by side: from itself to the end of its sequence or, for a prompt's, of its group."""
    kv_head, bounds = _tile(tiles, KV_HEADS)
    first, end, reach = bounds[0], bounds[2], bounds[5]
    position, fold = first + tl.arange(0, TILE), HEADS // KV_HEADS
    at, real = _place(first, end, kv_head, KV_HEADS, DIM, DIM_BLOCK, TILE)
    keys, values = tl.load(key + at, real, 0.0), tl.load(value + at, real, 0.0)

    key_sums, value_sums = tl.full([TILE, DIM_BLOCK], 0.0, tl.float32), tl.full([TILE, DIM_BLOCK], 0.0, tl.float32)
    for step in range((reach - first + BLOCK - 1) // BLOCK * fold):
        start, head = first + step // fold * BLOCK, kv_head * fold + step % fold
        token = start + tl.arange(0, BLOCK)
        query_at, reads = _place(start, reach, head, HEADS, DIM, DIM_BLOCK, BLOCK)
        queries, upstreams = tl.load(query + query_at, reads, 0.0), tl.load(upstream + query_at, reads, 0.0)
        log_total = tl.load(log_totals + token.to(tl.int64) * HEADS + head, token < reach, 0.0)
        mean = tl.load(means + token.to(tl.int64) * HEADS + head, token < reach, 0.0)
        weights = tl.exp2(tl.dot(keys, tl.trans(queries)) * (scale * _LOG2_E) - log_total[None, :])
        weights = tl.where(position[:, None] <= token[None, :], weights, 0.0)
        value_sums = tl.dot(weights.to(upstreams.dtype), upstreams, value_sums)
        score_grads = weights * (tl.dot(values, tl.trans(upstreams)) - mean[None, :])
        key_sums = tl.dot(score_grads.to(queries.dtype), queries, key_sums)
    tl.store(key_grad + at, key_sums * scale, real)
    tl.store(value_grad + at, value_sums, real)


@triton.jit
def _place(first, end, head, HEADS: tl.constexpr, DIM: tl.constexpr, DIM_BLOCK: tl.constexpr, TOKENS: tl.constexpr):
    """Where one head of TOKENS tokens lies, and which of them come before `end`."""
    offset, column = tl.arange(0, TOKENS)[:, None], tl.arange(0, DIM_BLOCK)[None, :]
    at = (first.to(tl.int64) * HEADS + head) * DIM + (offset * HEADS * DIM + column)
    return at, (offset < end - first) & (column < DIM)


@triton.jit
def _key_blocks(bounds, TILE: tl.constexpr, BLOCK: tl.constexpr):
    first, start, end, _, prompt_length, _ = bounds
    return (prompt_length + BLOCK - 1) // BLOCK + (tl.minimum(first + TILE, end) - start + BLOCK - 1) // BLOCK


# fmt: off
@triton.jit
def _key_block(
    key, value, bounds, block, head,
    HEADS: tl.constexpr, DIM: tl.constexpr, DIM_BLOCK: tl.constexpr, BLOCK: tl.constexpr,
):
    # fmt: on
    """The prompt's blocks come first, and then the sequence's own. Padding is placed after every query."""
    _, start, end, prompt_start, prompt_length, _ = bounds
    own = block - (prompt_length + BLOCK - 1) // BLOCK
    first = tl.where(own < 0, prompt_start + block * BLOCK, start + own * BLOCK)
    last = tl.where(own < 0, prompt_start + prompt_length, end)
    at, real = _place(first, last, head, HEADS, DIM, DIM_BLOCK, BLOCK)
    position = first + tl.arange(0, BLOCK)
    return tl.load(key + at, real, 0.0), tl.load(value + at, real, 0.0), tl.where(position < last, position, 2**31 - 1)
