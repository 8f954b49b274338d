# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators
"""QK-norm, RoPE and the cache write for each row's newest token."""

import triton
import triton.language as tl
from torch import Tensor

from rlvr.kernels.triton.state import State


def rotate_and_cache(
    qkv: Tensor, state: State, layer: int, rotation: Tensor, norm_weights: tuple[Tensor, Tensor] | None, eps: float
) -> Tensor:
    """Cache the keys and values of qkv [rows, (heads + 2 * kv_heads) * dim]; return queries [rows, heads, dim].

    `rotation` [positions, dim] holds each position's cosines and then its sines, and `norm_weights` are those of the
    query norm and the key norm. An idle row writes nothing, not even its query.
    """
    keys, values = state.suffix_cache[layer]
    _, kv_heads, span, dim = keys.shape
    rows, heads = len(qkv), qkv.shape[1] // dim - 2 * kv_heads
    query, fold = qkv.new_empty(rows, heads, dim), heads // kv_heads
    _rotate_and_cache[rows, kv_heads](
        *(qkv, query, keys, values, rotation, *(norm_weights or (None, None))),
        *(state.active, state.prompt_length, state.length, span, eps),
        *(kv_heads, fold, dim, triton.next_power_of_2(fold), triton.next_power_of_2(dim)),
        num_warps=1,
    )
    return query


# fmt: off
@triton.jit(do_not_specialize=["span"])
def _rotate_and_cache(
    qkv, query, keys, values, rotation, query_norm, key_norm,
    active, prompt_length, length, span, eps,
    KV_HEADS: tl.constexpr, FOLD: tl.constexpr, DIM: tl.constexpr, FOLD_BLOCK: tl.constexpr, DIM_BLOCK: tl.constexpr,
):
    # fmt: on
    """One program for a key head, its value head and the FOLD query heads that read them."""
    row, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    live, newest = tl.load(active + row), tl.load(length + row) - 1
    turn = rotation + (tl.load(prompt_length + row) + newest) * DIM
    source = qkv + row * (FOLD + 2) * KV_HEADS * DIM
    owner = row * KV_HEADS + head
    cached = (owner * span + newest) * DIM

    # Every load comes before the first store, so that the GPU waits for memory once.
    member, column = tl.arange(0, FOLD_BLOCK)[:, None], tl.arange(0, DIM_BLOCK)[None, :]
    real = live & (column < DIM)
    folded = real & (member < FOLD)
    rotated_query = _rotated(source + (head * FOLD + member) * DIM, column, folded, query_norm, turn, live, eps, DIM)
    rotated_key = _rotated(source + (FOLD * KV_HEADS + head) * DIM, column, real, key_norm, turn, live, eps, DIM)
    value = tl.load(source + ((FOLD + 1) * KV_HEADS + head) * DIM + column, real)
    tl.store(query + (owner * FOLD + member) * DIM + column, rotated_query, folded)
    tl.store(keys + cached + column, rotated_key, real)
    tl.store(values + cached + column, value, real)


@triton.jit
def _rotated(heads, column, real, weight, turn, live, eps, DIM: tl.constexpr):
    """Hugging Face's layout: component i pairs with component i + DIM / 2."""
    pair, partner = column % (DIM // 2), (column + DIM // 2) % DIM
    own, other = tl.load(heads + column, real, 0.0).to(tl.float32), tl.load(heads + partner, real, 0.0).to(tl.float32)
    if weight is not None:
        scale = tl.rsqrt(tl.sum(own * own, axis=1)[:, None] / DIM + eps)
        # The trainer rotates the rounded norm.
        own = (own * scale * tl.load(weight + column % DIM).to(tl.float32)).to(weight.dtype.element_ty).to(tl.float32)
        other = (other * scale * tl.load(weight + partner).to(tl.float32)).to(weight.dtype.element_ty).to(tl.float32)
    cos, sin = tl.load(turn + pair, live, 0.0).to(tl.float32), tl.load(turn + DIM // 2 + pair, live, 0.0).to(tl.float32)
    return own * cos + other * tl.where(column < DIM // 2, -sin, sin)
