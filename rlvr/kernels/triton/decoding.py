# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators
"""Sampling's operations on CUDA. Their references are named in `rlvr.kernels.reference.decoding`.

Matmuls are cuBLAS's, and RMSNorm is torch's fused kernel.
"""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from rlvr.kernels.reference.decoding import DecodeKernels
from rlvr.kernels.reference.draw import Drawn, Rule, candidates
from rlvr.kernels.reference.layer import LayerKernels
from rlvr.kernels.reference.linear import Prepare
from rlvr.kernels.triton.attention import attend
from rlvr.kernels.triton.pointwise import swiglu
from rlvr.kernels.triton.softmax import MASS, MOMENT, PEAK, load_field, load_scores, normaliser, summarise
from rlvr.kernels.triton.top_p import draw_top_p, likeliest


def project(x: Tensor, weight: Tensor, bias: Tensor | None, prepare: Prepare, residual: Tensor | None) -> Tensor:
    if residual is None:
        return F.linear(prepare(x), weight, bias)
    residual.addmm_(prepare(x), weight.T)
    return residual if bias is None else residual.add_(bias)


def draw(logits: Tensor, mask: Tensor, rule: Rule, keys: Tensor, counters: Tensor) -> Drawn:
    (rows, vocab), temperature = logits.shape, rule.logprob_temperature
    sharpness = temperature / rule.temperature if rule.temperature else 1.0
    summaries, rejected = summarise(logits, mask, temperature, sharpness), None
    if rule.temperature:
        allowed = candidates(logits, mask, rule)
        own = summaries if allowed is logits else summarise(allowed, mask, temperature, sharpness)
        tokens, rejected = draw_top_p(allowed, mask, own, temperature, sharpness, rule.top_p, keys, counters)
    else:
        tokens = likeliest(logits, mask, summaries, temperature)
    floats = (logits.new_empty(rows, dtype=torch.float32) for _ in range(2))
    drawn = Drawn(keys.new_empty(rows), keys.new_empty(rows, dtype=torch.bool), *floats)
    _score[(rows,)](logits, mask, summaries, 1 / temperature, tokens, rejected, *drawn, vocab, num_warps=1)
    return drawn


@triton.jit
def _score(
    logits, mask, summaries, scale, chosen, rejected, tokens, accepted, logprobs, entropies, VOCAB: tl.constexpr
):
    row = tl.program_id(0).to(tl.int64)
    token = tl.load(chosen + row)
    peak, mass = normaliser(summaries, row, VOCAB)
    below = load_field(summaries, row, PEAK, VOCAB) - peak
    moments = load_field(summaries, row, MOMENT, VOCAB) + below * load_field(summaries, row, MASS, VOCAB)
    tl.store(tokens + row, token)
    tl.store(logprobs + row, load_scores(logits, mask, row, token, scale, VOCAB) - peak - tl.log(mass))
    tl.store(entropies + row, tl.log(mass) - tl.sum(tl.exp(below) * moments) / mass)
    if rejected is None:
        tl.store(accepted + row, row >= 0)
    else:
        tl.store(accepted + row, tl.load(rejected + row) == 0)


TRITON_DECODING = DecodeKernels(LayerKernels(swiglu=swiglu, project=project), attend, draw)
