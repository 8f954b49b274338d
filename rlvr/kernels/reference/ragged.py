"""Causal attention over sequences of different lengths that lie end to end, with no padding.

torch's attention takes one run of keys, and so would need a copy of the prompt's for each completion.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

Lengths = Sequence[Sequence[int]]  # of each group: its prompt's, and then its completions'
TILE_SCORES = 2**18  # the most that a head holds at once, unless one query alone has more


class Tile(NamedTuple):
    """Neighbouring queries of one sequence, and the keys that the last of them sees."""

    queries: slice
    spans: tuple[slice, ...]  # a completion's prompt, and then the sequence's own


def sequences(groups: Lengths) -> Iterator[tuple[range, range]]:
    """Where each sequence lies, and where the prompt that it follows does. A prompt follows an empty one."""
    end = 0
    for prompt_length, *lengths in groups:
        prompt, end = range(end, end + prompt_length), end + prompt_length
        yield prompt, range(0)
        for length in lengths:
            end += length
            yield range(end - length, end), prompt


class RaggedAttention:
    """A token sees its group's prompt, and its own sequence up to itself. Every key is read where it lies."""

    def __init__(self, groups: Lengths, device: torch.device) -> None:
        self._tiles = []
        for own, prompt in sequences(groups):
            shared = (slice(prompt.start, prompt.stop),) if prompt else ()
            size = max(1, TILE_SCORES // (len(prompt) + len(own)))
            for first in own[::size]:
                end = min(first + size, own.stop)
                self._tiles.append(Tile(slice(first, end), (*shared, slice(own.start, end))))

    def __call__(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """Query [tokens, heads, dim], key and value [tokens, kv_heads, dim] -> [tokens, heads, dim]."""
        return _Attention.apply(query, key, value, self._tiles)


class _Attention(torch.autograd.Function):
    """Backward finds each tile's weights again, so that memory grows with the tokens and not with their square."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, tiles: list[Tile]) -> Tensor:
        ctx.save_for_backward(query, key, value)
        ctx.tiles = tiles
        queries, keys, values = (_by_key_head(tensor, key.shape[1]) for tensor in (query, key, value))
        mixed = torch.empty_like(queries)
        for tile in tiles:
            _of(mixed, tile.queries).copy_(_mix(_weights(queries, keys, tile), values, tile))
        return _by_token(mixed, query.dtype)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value = ctx.saved_tensors
        queries, keys, values, upstreams = (
            _by_key_head(tensor, key.shape[1]) for tensor in (query, key, value, upstream)
        )
        query_grad, key_grad, value_grad = map(torch.zeros_like, (queries, keys, values))
        for tile in ctx.tiles:
            weights = _weights(queries, keys, tile)
            score_grad = _dots(upstreams, values, tile).mul_(weights)
            score_grad.addcmul_(weights, score_grad.sum(dim=2, keepdim=True), value=-1).div_(math.sqrt(key.shape[2]))
            _of(query_grad, tile.queries).copy_(_mix(score_grad, keys, tile))
            for total, left, right in ((key_grad, score_grad, queries), (value_grad, weights, upstreams)):
                for span, part in _by_span(left, tile):
                    _of(total, span).add_(part.mT @ _of(right, tile.queries))
        return *(_by_token(gradient, query.dtype) for gradient in (query_grad, key_grad, value_grad)), None


def _weights(queries: Tensor, keys: Tensor, tile: Tile) -> Tensor:
    """[kv_heads, queries * fold, keys]"""
    scores, count = _dots(queries, keys, tile).div_(math.sqrt(keys.shape[3])), tile.queries.stop - tile.queries.start
    future = scores.new_full((count, count), -math.inf).triu_(1)
    scores.unflatten(1, (count, -1))[..., -count:] += future[:, None]
    return scores.softmax(dim=2)


def _dots(queries: Tensor, keys: Tensor, tile: Tile) -> Tensor:
    return torch.cat([_of(queries, tile.queries) @ _of(keys, span).mT for span in tile.spans], dim=2)


def _mix(weights: Tensor, values: Tensor, tile: Tile) -> Tensor:
    first, *others = (part @ _of(values, span) for span, part in _by_span(weights, tile))
    return sum(others, first)


def _by_span(scores: Tensor, tile: Tile) -> Iterator[tuple[slice, Tensor]]:
    return zip(tile.spans, scores.split([span.stop - span.start for span in tile.spans], dim=2), strict=True)


def _by_key_head(x: Tensor, kv_heads: int) -> Tensor:
    """[kv_heads, tokens, fold, dim] in at least float32. The `fold` query heads of a key head share its matmuls."""
    wide = torch.promote_types(x.dtype, torch.float32)
    return x.unflatten(1, (kv_heads, -1)).transpose(0, 1).contiguous().to(wide)


def _by_token(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x.to(dtype).transpose(0, 1).flatten(1, 2)


def _of(x: Tensor, tokens: slice) -> Tensor:
    return x[:, tokens].flatten(1, 2)
