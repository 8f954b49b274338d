# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators
"""Split-KV attention of several new tokens a row, over a paged cache.

A program takes one key head, some of a tile's queries for it, and a share of the positions that they see. Siblings
are neighbours in the grid, so they find their prompt's one copy in the L2 cache.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from rlvr.kernels.reference.attention import Tiles
from rlvr.kernels.reference.layer import NormWeights
from rlvr.kernels.triton.rope import rotate_and_cache

PROGRAMS = 256  # rows are split until there are this many: two for each multiprocessor of an H100
_MAX_SPLITS = 16
_BLOCK_BYTES = 16_384  # two blocks of keys and two of values in flight fit the 99 KiB that sm_86 gives a program


def attend(qkv: Tensor, cache: Tensor, tiles: Tiles, rotation: Tensor, norm_weights: NormWeights, eps: float) -> Tensor:
    """Like its reference. Padding gives zeros."""
    query = rotate_and_cache(qkv, cache, tiles, rotation, norm_weights, eps)
    (tokens, heads, dim), kv_heads = query.shape, cache.shape[2]
    fold, dim_block = heads // kv_heads, max(16, triton.next_power_of_2(dim))
    if has_tensor_cores(query):  # which take 16 queries at a time
        queries = 64 if tiles.width * fold > 32 and dim_block <= 128 else 16
        most = 32 if queries == 64 else 64  # more scores than that would spill
        block = min(most, max(16, _BLOCK_BYTES // (dim_block * query.element_size())))
    else:
        queries, block = 4, 32 if dim_block <= 128 else 16
    parts_of_tile = triton.cdiv(tiles.width * fold, queries)
    programs = len(tiles.slots) * parts_of_tile
    splits = max(1, min(PROGRAMS // (programs * kv_heads), triton.cdiv(tiles.span, block), _MAX_SPLITS))

    mixed = torch.empty_like(query)
    parts = mixed if splits == 1 else query.new_empty(tokens, heads, splits, dim, dtype=torch.float32)
    log_weights = query.new_empty(tokens, heads, splits, dtype=torch.float32)
    _attend[programs, kv_heads, splits](
        *(query, cache[0], cache[1], parts, log_weights, tiles.table, tiles.slots, tiles.starts, tiles.counts),
        *(tiles.width, parts_of_tile, tiles.table.shape[1], dim**-0.5),
        *(tiles.block_size, kv_heads, fold, dim, queries, dim_block, block),
        num_warps=4,
        num_stages=3,
    )
    if splits > 1:
        _merge[(tokens * heads,)](parts, log_weights, mixed, splits, dim, _MAX_SPLITS, dim_block, num_warps=1)
    return mixed.flatten(1)


def has_tensor_cores(x: Tensor) -> bool:
    """Triton uses them from Ampere on. Float32 does without, since they would round it to TF32."""
    return x.dtype != torch.float32 and not (x.is_cuda and torch.cuda.get_device_capability(x.device) < (8, 0))


# fmt: off
@triton.jit(do_not_specialize=["width", "parts_of_tile", "table_width"])
def _attend(
    query, all_keys, all_values, parts, log_weights, table, slots, starts, counts,
    width, parts_of_tile, table_width, scale,
    PAGE: tl.constexpr, KV_HEADS: tl.constexpr, FOLD: tl.constexpr, DIM: tl.constexpr,
    QUERIES: tl.constexpr, DIM_BLOCK: tl.constexpr, BLOCK: tl.constexpr,
):
    # fmt: on
    tile, first_query = tl.program_id(0) // parts_of_tile, tl.program_id(0) % parts_of_tile * QUERIES
    head, split, splits = tl.program_id(1), tl.program_id(2), tl.num_programs(2)
    start, count = tl.load(starts + tile).to(tl.int32), tl.load(counts + tile).to(tl.int32)
    pages = table + tl.load(slots + tile) * table_width
    end = tl.where(first_query // FOLD < count, start + tl.minimum(count, (first_query + QUERIES - 1) // FOLD + 1), 0)
    blocks = (end + BLOCK - 1) // BLOCK

    lane, column = first_query + tl.arange(0, QUERIES), tl.arange(0, DIM_BLOCK)[None, :]
    token = lane // FOLD
    query_head = ((tile.to(tl.int64) * width + token) * KV_HEADS + head) * FOLD + lane % FOLD
    queries = tl.load(query + query_head[:, None] * DIM + column, (token < count)[:, None] & (column < DIM), 0.0)
    last_seen = tl.where(token < count, start + token, -1)

    peak = tl.full([QUERIES], -1e30, tl.float32)
    total = tl.full([QUERIES], 0.0, tl.float32)
    mixed = tl.full([QUERIES, DIM_BLOCK], 0.0, tl.float32)
    for block in range(blocks * split // splits, blocks * (split + 1) // splits):
        position = block * BLOCK + tl.arange(0, BLOCK)
        entry = tl.load(pages + position // PAGE, position < end, 0) * PAGE + position % PAGE
        at, wanted = (entry[:, None] * KV_HEADS + head) * DIM + column, (position < end)[:, None] & (column < DIM)
        keys, values = tl.load(all_keys + at, wanted, 0.0), tl.load(all_values + at, wanted, 0.0)

        scores = tl.dot(queries, tl.trans(keys), input_precision="ieee") * scale
        scores = tl.where(position[None, :] <= last_seen[:, None], scores, -float("inf"))
        new_peak = tl.maximum(peak, tl.max(scores, axis=1))
        weights, decay = tl.exp(scores - new_peak[:, None]), tl.exp(peak - new_peak)
        total = total * decay + tl.sum(weights, axis=1)
        mixed = tl.dot(weights.to(values.dtype), values, mixed * decay[:, None], input_precision="ieee")
        peak = new_peak

    total = tl.maximum(total, 1.0)  # the peak alone weighs 1, so this changes only a query that has seen nothing
    part = query_head * splits + split
    tl.store(parts + part[:, None] * DIM + column, mixed / total[:, None], (token < width)[:, None] & (column < DIM))
    tl.store(log_weights + part, peak + tl.log(total), token < width)


@triton.jit(do_not_specialize=["splits"])
def _merge(parts, log_weights, mixed, splits, DIM: tl.constexpr, SPLIT_BLOCK: tl.constexpr, DIM_BLOCK: tl.constexpr):
    query_head, split, column = tl.program_id(0).to(tl.int64), tl.arange(0, SPLIT_BLOCK), tl.arange(0, DIM_BLOCK)
    part = query_head * splits + split
    logs = tl.load(log_weights + part, split < splits, -float("inf"))
    values = tl.load(parts + part[:, None] * DIM + column, (split < splits)[:, None] & (column < DIM), 0.0)
    weights = tl.exp(logs - tl.max(logs))
    merged = tl.sum(values * weights[:, None], axis=0) / tl.sum(weights)
    tl.store(mixed + query_head * DIM + column, merged, column < DIM)
