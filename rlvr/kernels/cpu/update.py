"""The update's float32 operations in C. The references are in `rlvr.kernels.reference`."""

from dataclasses import replace
from functools import cache, partial

import torch
from torch import Tensor

from rlvr.kernels.cpu.compiler import Library, build
from rlvr.kernels.fused import fused, fused_heads
from rlvr.kernels.reference.layer import Attention, Heads, LayerKernels, NormWeights
from rlvr.kernels.reference.linear import project
from rlvr.kernels.reference.logprobs import LogprobKernels
from rlvr.kernels.reference.ragged import Lengths, sequences

_TILE_QUERIES = 72  # more would waste work above the causal diagonal, and fewer on copying keys
_NORM_PARTS = 32  # in which a norm weight's gradient is summed, however many threads there are


@cache
def update_kernels(head_dim: int) -> tuple[LayerKernels, LogprobKernels]:
    library = build(("update.c",), head_dim)
    own = UpdateLibrary(library)
    layer = LayerKernels(
        split_heads=fused_heads(own.split_heads, own.join_heads),
        attention=own.attention,
        swiglu=fused(own.swiglu, own.swiglu_gradient),
        rms_norm=fused(own.rms_norm, own.rms_norm_gradient),
    )
    logprobs = LogprobKernels(own.chosen_logprobs, own.logit_gradient)
    if not library.constant("beats_blas"):
        return layer, logprobs
    return (
        replace(layer, project=partial(project, add=own.add_product, multiply=own.multiply)),
        replace(logprobs, add_product=own.add_product, multiply=own.multiply),
    )


class UpdateLibrary:
    def __init__(self, library: Library) -> None:
        self._library = library

    def multiply(self, left: Tensor, right: Tensor, out: Tensor | None = None, add: bool = False) -> Tensor:
        (rows, depth), columns = left.shape, right.shape[1]
        out = left.new_empty(rows, columns) if out is None else out
        assert len(right) == depth and out.shape == (rows, columns)
        if not (out.numel() and depth):
            return out if add else out.zero_()
        self._call("multiply", out, *_strided(left), *_strided(right), rows, columns, depth, add)
        return out

    def add_product(self, total: Tensor, left: Tensor, right: Tensor) -> None:
        self.multiply(left, right, total, add=True)

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        normed = torch.empty_like(x)
        self._call("rms_norm", x, weight, normed, *x.shape, float(eps))
        return normed

    def rms_norm_gradient(self, x: Tensor, weight: Tensor, eps: float, upstream: Tensor) -> tuple[Tensor, Tensor]:
        gradient, sums = torch.empty_like(x), x.new_zeros(_NORM_PARTS, len(weight))
        self._call("rms_norm_gradient", x, weight, upstream, gradient, sums, _NORM_PARTS, *x.shape, float(eps))
        return gradient, sums.sum(dim=0)

    def swiglu(self, gate_up: Tensor) -> Tensor:
        gated = gate_up.new_empty(len(gate_up), gate_up.shape[1] // 2)
        self._call("swiglu", gate_up, gated, *gated.shape)
        return gated

    def swiglu_gradient(self, gate_up: Tensor, upstream: Tensor) -> Tensor:
        gradient = torch.empty_like(gate_up)
        self._call("swiglu_gradient", gate_up, upstream, gradient, *upstream.shape)
        return gradient

    def split_heads(
        self, qkv: Tensor, kv_heads: int, cos: Tensor, sin: Tensor, norm_weights: NormWeights, eps: float
    ) -> Heads:
        (tokens, width, dim), norms = qkv.shape, norm_weights or (None, None)
        heads = width - 2 * kv_heads
        query, key, value = (qkv.new_empty(tokens, count, dim) for count in (heads, kv_heads, kv_heads))
        self._call("split_heads", qkv, query, key, value, cos, sin, *norms, tokens, heads, kv_heads, float(eps))
        return query, key, value

    def join_heads(
        self, qkv: Tensor | None, upstream: Heads, cos: Tensor, sin: Tensor, norm_weights: NormWeights, eps: float
    ) -> tuple[Tensor, Tensor | None]:
        (tokens, heads, dim), kv_heads, norms = upstream[0].shape, upstream[1].shape[1], norm_weights or (None, None)
        gradient = cos.new_empty(tokens, heads + 2 * kv_heads, dim)
        sums = cos.new_zeros(tokens, 2, dim) if norm_weights else None
        self._call("join_heads", qkv, *upstream, cos, sin, *norms, gradient, sums, tokens, heads, kv_heads, float(eps))
        return gradient, None if sums is None else sums.sum(dim=0)

    def attention(self, groups: Lengths, device: torch.device) -> Attention:
        """Like `RaggedAttention`."""
        tiles = []
        for own, prompt in sequences(groups):
            for first in own[::_TILE_QUERIES]:
                end = min(first + _TILE_QUERIES, own.stop)
                tiles.append((first, end - first, prompt.start, len(prompt), own.start, end - own.start))
        table, room = torch.tensor(tiles), max(queries * (shared + keys) for _, queries, _, shared, _, keys in tiles)

        def call(name: str, query: Tensor, key: Tensor, *others: Tensor) -> None:
            scratch, heads = query.new_empty(torch.get_num_threads(), 2, room), (query.shape[1], key.shape[1])
            self._call(name, query, key, *others, table, scratch, room, len(tiles), *heads)

        def attend(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
            call("attend", query, key, value, mixed := torch.empty_like(query))
            return mixed

        def gradient(query: Tensor, key: Tensor, value: Tensor, upstream: Tensor) -> tuple[Tensor, ...]:
            query_gradient, sums = torch.empty_like(query), query.new_zeros(2, *query.shape)
            call("attention_gradient", query, key, value, upstream, query_gradient, *sums)
            return query_gradient, *sums.unflatten(2, (key.shape[1], -1)).sum(dim=3)

        return fused(attend, gradient)

    def chosen_logprobs(self, logits: Tensor, mask: Tensor, targets: Tensor, temperature: float) -> Tensor:
        assert 0 <= targets.min() <= targets.max() < len(mask)
        logprobs, scratch = logits.new_empty(len(logits)), logits.new_empty(torch.get_num_threads(), len(mask))
        self._call("chosen_logprobs", logits, mask, targets, logprobs, scratch, *logits.shape, 1 / temperature)
        return logprobs

    def logit_gradient(
        self, logits: Tensor, mask: Tensor, targets: Tensor, temperature: float, upstream: Tensor
    ) -> Tensor:
        """Overwrites the logits."""
        self._call("logit_gradient", logits, mask, targets, upstream.contiguous(), *logits.shape, 1 / temperature)
        return logits

    def _call(self, name: str, *arguments: Tensor | float | None) -> None:
        self._library.call(name, *arguments, torch.get_num_threads())


def _strided(matrix: Tensor) -> tuple[Tensor, int, int]:
    """Its numbers, and the steps down and across it. A transposed one is not copied."""
    rows, columns = matrix.shape
    return (matrix.T, 1, rows) if matrix.T.is_contiguous() and rows > 1 else (matrix.contiguous(), columns, 1)
