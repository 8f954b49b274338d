"""Sampling's operations on the C kernels. Their references are named in `rlvr.kernels.reference.decoding`."""

import math

import torch
from torch import Tensor

from rlvr.kernels.cpu.compiler import Library, build
from rlvr.kernels.reference.attention import Tiles
from rlvr.kernels.reference.decoding import DecodeKernels
from rlvr.kernels.reference.draw import Drawn, Rule, candidates, rounds_for
from rlvr.kernels.reference.layer import LayerKernels, Norm, NormWeights, swiglu
from rlvr.kernels.reference.linear import Prepare


def c_decoding(head_dim: int) -> DecodeKernels:
    own = _Operations(build(("linear.c", "attention.c", "draw.c"), head_dim))
    # Attention takes one token at a time, so a prompt needs no padding.
    return DecodeKernels(LayerKernels(project=own.project), own.attend, own.draw, prefill_width=1)


class _Operations:
    def __init__(self, library: Library) -> None:
        self._library, self._chunk_rows, self._scratch = library, library.constant("chunk_rows"), torch.empty(0)

    def project(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, prepare: Prepare, residual: Tensor | None
    ) -> Tensor:
        """A norm or SwiGLU is taken while x is rearranged for the product."""
        norm_weight, eps, gated = None, 0.0, prepare is swiglu
        if isinstance(prepare, Norm):
            norm_weight, eps = prepare.weight, prepare.eps
        elif not gated:
            x = prepare(x)
        rows, (outputs, inputs) = x.shape[0], weight.shape
        y = x.new_empty(rows, outputs) if residual is None else residual
        self._library.call(
            "linear",
            *(x, norm_weight, weight, bias, residual, y, self._floats(self._chunk_rows * (inputs + 1))),
            *(rows, inputs, outputs, gated, float(eps), torch.get_num_threads()),
        )
        return y

    def attend(
        self, qkv: Tensor, cache: Tensor, tiles: Tiles, rotation: Tensor, norm_weights: NormWeights, eps: float
    ) -> Tensor:
        (_, entries, kv_heads, dim), (tokens, width), threads = cache.shape, qkv.shape, torch.get_num_threads()
        heads = width // dim - 2 * kv_heads
        mixed = qkv.new_empty(tokens, heads * dim)
        self._library.call(
            "attend",
            *(qkv, *(norm_weights or (None, None)), rotation, cache, mixed, entries, heads, kv_heads, float(eps)),
            *(tiles.table, tiles.slots, tiles.starts, tiles.counts, self._floats(6 * threads * (tiles.span + 16))),
            *(tokens // tiles.width, tiles.width, tiles.table.shape[1], tiles.block_size, tiles.span, threads),
        )
        return mixed

    def draw(self, logits: Tensor, mask: Tensor, rule: Rule, keys: Tensor, counters: Tensor) -> Drawn:
        (rows, vocab), threads = logits.shape, torch.get_num_threads()
        drawn = Drawn(keys.new_empty(rows), keys.new_empty(rows, dtype=torch.bool), *logits.new_empty(2, rows))
        self._library.call(
            "draw",
            *(logits, candidates(logits, mask, rule), mask, keys, counters, *drawn, self._floats(2 * threads * vocab)),
            *(rows, vocab, math.gcd(vocab, 256), rounds_for(rule.top_p) if rule.temperature else 0),
            *(1 / rule.logprob_temperature, 1 / (rule.temperature or 1), float(rule.top_p), threads),
        )
        return drawn

    def _floats(self, count: int) -> Tensor:
        if self._scratch.shape[0] < count:
            self._scratch = torch.empty(count, dtype=torch.float32, device="cpu")
        return self._scratch
