"""Drawing from given logits: the fused step against its reference, token for token."""

import pytest
import torch
import triton
import triton.language as tl

from rlvr.kernels.random import uniform
from rlvr.kernels.triton.decoding import draw
from rlvr.kernels.triton.top_p import _inverse_cdf, _uniform
from tests.kernels.drawing import *  # noqa: F403
from tests.kernels.triton.interpreter import DEVICE


@pytest.fixture
def kernel():
    return draw, DEVICE


@triton.jit
def _uniforms(keys, counters, results):
    at = tl.arange(0, 64)
    tl.store(results + at, _uniform(tl.load(keys + at), tl.load(counters + at)))


def test_the_random_stream_is_the_references_to_the_bit(generator):
    keys, counters = torch.randint(-(2**63), 2**63 - 1, (2, 64), generator=generator, device=DEVICE)
    results = keys.double()
    _uniforms[(1,)](keys, counters, results)
    assert torch.equal(results, uniform(keys, counters))


@triton.jit
def _pick(weights, uniforms, picked):
    index, _ = _inverse_cdf(tl.load(weights + tl.arange(0, 8)), tl.load(uniforms + tl.program_id(0)))
    tl.store(picked + tl.program_id(0), index)


def test_a_number_at_or_rounded_past_an_edge_never_picks_a_weightless_entry():
    weights = torch.tensor([0, 0.25, 0, 0, 0.5, 0.25, 0, 0], device=DEVICE)
    uniforms = torch.tensor([-1e-9, 0, 0.2499, 0.25, 0.75, 1 - 2**-53, 1.0001], dtype=torch.float64, device=DEVICE)
    picked = torch.zeros(7, dtype=torch.int32, device=DEVICE)
    _pick[(7,)](weights, uniforms, picked)
    assert picked.tolist() == [1, 1, 1, 4, 5, 5, 5]
