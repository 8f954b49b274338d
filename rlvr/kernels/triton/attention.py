# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators
"""Split-KV attention of one new token a row, over its group's prompt and then its own suffix.

A program takes one row, one key head with its query heads, and a share of that row's live blocks. Siblings
are neighbours in the grid, so they find their prompt's one copy in the L2 cache.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from rlvr.kernels.triton.state import State

PROGRAMS = 256  # rows are split until there are this many: two for each multiprocessor of an H100
_MAX_SPLITS = 16
_BLOCK_BYTES = 16_384  # two blocks of keys and two of values in flight fit the 99 KiB that sm_86 gives a program


def attend(query: Tensor, state: State, layer: int) -> Tensor:
    """Attend from query [rows, heads, dim]. Unused cache is never read, and an idle row gives zeros."""
    rows, heads, dim = query.shape
    prompt, suffix = state.prompt_cache[layer], state.suffix_cache[layer]
    kv_heads, prompt_span, suffix_span = prompt.shape[2], prompt.shape[3], suffix.shape[3]
    fold, dim_block = heads // kv_heads, max(16, triton.next_power_of_2(dim))
    # Tensor cores take 16 rows at a time. Float32 does not use them, since they would round it to TF32.
    fold_block = max(1 if query.dtype == torch.float32 else 16, triton.next_power_of_2(fold))
    block = min(64, max(16, _BLOCK_BYTES // (dim_block * query.element_size())))
    blocks = triton.cdiv(prompt_span, block) + triton.cdiv(suffix_span, block)
    splits = max(1, min(PROGRAMS // (rows * kv_heads), blocks, _MAX_SPLITS))

    mixed = torch.empty_like(query)
    parts = mixed if splits == 1 else query.new_empty(rows, heads, splits, dim, dtype=torch.float32)
    log_weights = query.new_empty(rows, heads, splits, dtype=torch.float32)
    _attend[rows, kv_heads, splits](
        *(query, prompt[0], prompt[1], suffix[0], suffix[1], parts, log_weights),
        *(state.active, state.slot_of_row, state.prompt_length, state.length),
        *(state.group_size, prompt_span, suffix_span, dim**-0.5),
        *(fold, dim, fold_block, dim_block, block),
        num_warps=4,
        num_stages=3,
    )
    if splits > 1:
        _merge[(rows * heads,)](parts, log_weights, mixed, splits, dim, _MAX_SPLITS, dim_block, num_warps=1)
    return mixed


# fmt: off
@triton.jit(do_not_specialize=["group_size", "prompt_span", "suffix_span"])
def _attend(
    query, prompt_keys, prompt_values, suffix_keys, suffix_values, parts, log_weights,
    active, slot_of_row, prompt_length, length,
    group_size, prompt_span, suffix_span, scale,
    FOLD: tl.constexpr, DIM: tl.constexpr, FOLD_BLOCK: tl.constexpr, DIM_BLOCK: tl.constexpr, BLOCK: tl.constexpr,
):
    # fmt: on
    row, head, split = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.program_id(2)
    kv_heads, splits = tl.num_programs(1), tl.num_programs(2)
    live = tl.load(active + row)
    in_prompt = tl.where(live, tl.load(prompt_length + row), 0).to(tl.int32)
    in_suffix = tl.where(live, tl.load(length + row), 0).to(tl.int32)
    prompt_slot = tl.load(slot_of_row + row).to(tl.int32) // group_size
    prompt_start = (prompt_slot.to(tl.int64) * kv_heads + head) * prompt_span * DIM
    suffix_start = (row * kv_heads + head) * suffix_span * DIM
    prompt_blocks = (in_prompt + BLOCK - 1) // BLOCK
    blocks = prompt_blocks + (in_suffix + BLOCK - 1) // BLOCK

    member, column, offset = tl.arange(0, FOLD_BLOCK), tl.arange(0, DIM_BLOCK)[None, :], tl.arange(0, BLOCK)
    query_head = (row * kv_heads + head) * FOLD + member
    real = (member < FOLD)[:, None] & (column < DIM)
    queries = tl.load(query + query_head[:, None] * DIM + column, real & live, 0.0)

    peak = tl.full([FOLD_BLOCK], -1e30, tl.float32)
    total = tl.full([FOLD_BLOCK], 0.0, tl.float32)
    mixed = tl.full([FOLD_BLOCK, DIM_BLOCK], 0.0, tl.float32)
    # One loop over both caches, so that the compiler's prefetching runs across the seam.
    for block in range(blocks * split // splits, blocks * (split + 1) // splits):
        shared = block < prompt_blocks
        first = tl.where(shared, block, block - prompt_blocks) * BLOCK
        seen = offset < tl.where(shared, in_prompt, in_suffix) - first
        start = tl.where(shared, prompt_start, suffix_start) + first.to(tl.int64) * DIM
        at, wanted = offset[:, None] * DIM + column, seen[:, None] & (column < DIM)
        keys = tl.load(tl.where(shared, prompt_keys, suffix_keys) + start + at, wanted, 0.0)
        values = tl.load(tl.where(shared, prompt_values, suffix_values) + start + at, wanted, 0.0)

        scores = tl.dot(queries, tl.trans(keys), input_precision="ieee") * scale
        scores = tl.where(seen[None, :], scores, -float("inf"))
        new_peak = tl.maximum(peak, tl.max(scores, axis=1))
        weights, decay = tl.exp(scores - new_peak[:, None]), tl.exp(peak - new_peak)
        total = total * decay + tl.sum(weights, axis=1)
        mixed = tl.dot(weights.to(values.dtype), values, mixed * decay[:, None], input_precision="ieee")
        peak = new_peak

    total = tl.maximum(total, 1.0)  # the peak alone weighs 1, so this changes only a share with no blocks
    part = query_head * splits + split
    tl.store(parts + part[:, None] * DIM + column, mixed / total[:, None], real)
    tl.store(log_weights + part, peak + tl.log(total), member < FOLD)


@triton.jit(do_not_specialize=["splits"])
def _merge(parts, log_weights, mixed, splits, DIM: tl.constexpr, SPLIT_BLOCK: tl.constexpr, DIM_BLOCK: tl.constexpr):
    query_head, split, column = tl.program_id(0).to(tl.int64), tl.arange(0, SPLIT_BLOCK), tl.arange(0, DIM_BLOCK)
    part = query_head * splits + split
    logs = tl.load(log_weights + part, split < splits, -float("inf"))
    values = tl.load(parts + part[:, None] * DIM + column, (split < splits)[:, None] & (column < DIM), 0.0)
    weights = tl.exp(logs - tl.max(logs))
    merged = tl.sum(values * weights[:, None], axis=0) / tl.sum(weights)
    tl.store(mixed + query_head * DIM + column, merged, column < DIM)
