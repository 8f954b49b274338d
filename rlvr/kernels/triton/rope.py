# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators
"""QK-norm and RoPE: with the cache write in sampling, or with their gradient for whole sequences."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from rlvr.kernels.reference.attention import Tiles
from rlvr.kernels.reference.layer import Heads, NormWeights


def rotate_and_cache(
    qkv: Tensor, cache: Tensor, tiles: Tiles, rotation: Tensor, norm_weights: NormWeights, eps: float
) -> Tensor:
    """Cache the keys and values of qkv [tokens, (heads + 2 * kv_heads) * dim]; return queries [tokens, heads, dim].

    Padding writes nothing, not even its query.
    """
    _, _, kv_heads, dim = cache.shape
    tokens, heads = len(qkv), qkv.shape[1] // dim - 2 * kv_heads
    query, fold = qkv.new_empty(tokens, heads, dim), heads // kv_heads
    _rotate_and_cache[tokens, kv_heads](
        *(qkv, query, cache[0], cache[1], rotation, *(norm_weights or (None, None))),
        *(tiles.table, tiles.slots, tiles.starts, tiles.counts, tiles.width, tiles.table.shape[1], eps),
        *(tiles.block_size, kv_heads, fold, dim, triton.next_power_of_2(fold), triton.next_power_of_2(dim)),
        num_warps=1,
    )
    return query


# fmt: off
@triton.jit(do_not_specialize=["width", "table_width"])
def _rotate_and_cache(
    qkv, query, keys, values, rotation, query_norm, key_norm,
    table, slots, starts, counts, width, table_width, eps,
    PAGE: tl.constexpr, KV_HEADS: tl.constexpr, FOLD: tl.constexpr, DIM: tl.constexpr,
    FOLD_BLOCK: tl.constexpr, DIM_BLOCK: tl.constexpr,
):
    # fmt: on
    """One program for a token's key head, its value head and the FOLD query heads that read them."""
    token, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    tile, offset = tl.program_id(0) // width, tl.program_id(0) % width
    live, position = offset < tl.load(counts + tile), tl.load(starts + tile) + offset
    page = tl.load(table + tl.load(slots + tile) * table_width + position // PAGE, live, 0)
    turn, source = rotation + position * DIM, qkv + token * (FOLD + 2) * KV_HEADS * DIM
    owner, cached = token * KV_HEADS + head, ((page * PAGE + position % PAGE) * KV_HEADS + head) * DIM

    # Every load comes before the first store, so that the GPU waits for memory once.
    member, column = tl.arange(0, FOLD_BLOCK)[:, None], tl.arange(0, DIM_BLOCK)[None, :]
    real = live & (column < DIM)
    folded = real & (member < FOLD)
    cos, sin = _angles(turn, turn, column, live, DIM)
    rotated_query = _rotated(source + (head * FOLD + member) * DIM, column, folded, query_norm, cos, sin, eps, DIM)
    rotated_key = _rotated(source + (FOLD * KV_HEADS + head) * DIM, column, real, key_norm, cos, sin, eps, DIM)
    value = tl.load(source + ((FOLD + 1) * KV_HEADS + head) * DIM + column, real)
    tl.store(query + (owner * FOLD + member) * DIM + column, rotated_query, folded)
    tl.store(keys + cached + column, rotated_key, real)
    tl.store(values + cached + column, value, real)


def split_heads(qkv: Tensor, kv_heads: int, cos: Tensor, sin: Tensor, norm_weights: NormWeights, eps: float) -> Heads:
    """Like its reference in `rlvr.kernels.reference.layer`."""
    tokens, width, dim = qkv.shape
    heads = width - 2 * kv_heads
    query, key, value = (qkv.new_empty(tokens, count, dim) for count in (heads, kv_heads, kv_heads))
    norms = norm_weights or (None, None)
    _split_heads[(tokens,)](qkv, query, key, value, cos, sin, *norms, eps, heads, kv_heads, dim)
    return query, key, value


# fmt: off
@triton.jit
def _split_heads(
    qkv, query, key, value, cosines, sines, query_norm, key_norm, eps,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr,
):
    # fmt: on
    token, column = tl.program_id(0).to(tl.int64), tl.arange(0, triton.next_power_of_2(DIM))[None, :]
    source = qkv + token * (HEADS + 2 * KV_HEADS) * DIM
    cos, sin = _angles(cosines + token * DIM, sines + token * DIM, column, True, DIM)
    head, real = _tile(column, HEADS, DIM)
    rotated_query = _rotated(source + head, column, real, query_norm, cos, sin, eps, DIM)
    kv_head, kv_real = _tile(column, KV_HEADS, DIM)
    rotated_key = _rotated(source + HEADS * DIM + kv_head, column, kv_real, key_norm, cos, sin, eps, DIM)
    values = tl.load(source + (HEADS + KV_HEADS) * DIM + kv_head + column, kv_real)
    tl.store(query + token * HEADS * DIM + head + column, rotated_query, real)
    tl.store(key + token * KV_HEADS * DIM + kv_head + column, rotated_key, kv_real)
    tl.store(value + token * KV_HEADS * DIM + kv_head + column, values, kv_real)


def join_heads(
    qkv: Tensor | None, upstream: Heads, cos: Tensor, sin: Tensor, norm_weights: NormWeights, eps: float
) -> tuple[Tensor, Tensor | None]:
    """The gradients of `split_heads`: for qkv, and [2, dim] for the norms' weights. Only norms need `qkv`."""
    (tokens, heads, dim), kv_heads = upstream[0].shape, upstream[1].shape[1]
    gradient, norms = upstream[0].new_empty(tokens, heads + 2 * kv_heads, dim), norm_weights or (None, None)
    by_token = gradient.new_empty(tokens, 2, dim, dtype=torch.float32)
    _join_heads[(tokens,)](qkv, *upstream, gradient, by_token, cos, sin, *norms, eps, heads, kv_heads, dim)
    return gradient, by_token.sum(dim=0) if norm_weights else None


# fmt: off
@triton.jit
def _join_heads(
    qkv, query, key, value, gradient, norm_gradient, cosines, sines, query_norm, key_norm, eps,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr,
):
    # fmt: on
    token, column = tl.program_id(0).to(tl.int64), tl.arange(0, triton.next_power_of_2(DIM))[None, :]
    first, norms = token * (HEADS + 2 * KV_HEADS) * DIM, norm_gradient + token * 2 * DIM
    cos, sin = _angles(cosines + token * DIM, sines + token * DIM, column, True, DIM)
    head, real = _tile(column, HEADS, DIM)
    unrotated_query = _rotated(query + token * HEADS * DIM + head, column, real, None, cos, -sin, eps, DIM)
    kv_head, kv_real = _tile(column, KV_HEADS, DIM)
    unrotated_key = _rotated(key + token * KV_HEADS * DIM + kv_head, column, kv_real, None, cos, -sin, eps, DIM)
    values = tl.load(value + token * KV_HEADS * DIM + kv_head + column, kv_real)

    at, key_at = first + head + column, first + HEADS * DIM + kv_head + column
    if query_norm is not None:
        queries, keys = tl.load(qkv + at, real, 0.0), tl.load(qkv + key_at, kv_real, 0.0)
        unrotated_query = _through_norm(unrotated_query, queries, query_norm, norms, column, eps, DIM)
        unrotated_key = _through_norm(unrotated_key, keys, key_norm, norms + DIM, column, eps, DIM)
    tl.store(gradient + at, unrotated_query, real)
    tl.store(gradient + key_at, unrotated_key, kv_real)
    tl.store(gradient + key_at + KV_HEADS * DIM, values, kv_real)


@triton.jit
def _through_norm(upstream, x, weight, weight_gradient, column, eps, DIM: tl.constexpr):
    """RMSNorm's gradient for x [heads, dim]. It stores the weight's."""
    wide = x.to(tl.float32)
    scale = tl.rsqrt(tl.sum(wide * wide, axis=1)[:, None] / DIM + eps)
    unit, weighted = wide * scale, upstream * tl.load(weight + column % DIM).to(tl.float32)
    tl.store(weight_gradient + column, tl.sum(upstream * unit, axis=0)[None, :], column < DIM)
    return scale * (weighted - unit * tl.sum(weighted * unit, axis=1)[:, None] / DIM)


@triton.jit
def _tile(column, HEADS: tl.constexpr, DIM: tl.constexpr):
    """Where each of a token's heads starts, and which of the tile is not padding."""
    head = tl.arange(0, triton.next_power_of_2(HEADS))[:, None]
    return head * DIM, (head < HEADS) & (column < DIM)


@triton.jit
def _angles(cosines, sines, column, live, DIM: tl.constexpr):
    """Each column's cosine and signed sine, from the first half of `cosines` and the second half of `sines`."""
    pair = column % (DIM // 2)
    sin = tl.load(sines + DIM // 2 + pair, live, 0.0).to(tl.float32)
    return tl.load(cosines + pair, live, 0.0).to(tl.float32), tl.where(column < DIM // 2, -sin, sin)


@triton.jit
def _rotated(heads, column, real, weight, cos, sin, eps, DIM: tl.constexpr):
    """Hugging Face's layout: component i pairs with component i + DIM / 2."""
    partner = (column + DIM // 2) % DIM
    own, other = tl.load(heads + column, real, 0.0).to(tl.float32), tl.load(heads + partner, real, 0.0).to(tl.float32)
    if weight is not None:
        scale = tl.rsqrt(tl.sum(own * own, axis=1)[:, None] / DIM + eps)
        # The reference rotates the rounded norm.
        own = (own * scale * tl.load(weight + column % DIM).to(tl.float32)).to(weight.dtype.element_ty).to(tl.float32)
        other = (other * scale * tl.load(weight + partner).to(tl.float32)).to(weight.dtype.element_ty).to(tl.float32)
    return own * cos + other * sin
