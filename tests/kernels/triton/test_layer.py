"""The kernels of a decoder layer, one at a time, against plain formulas in float64."""

import pytest
import torch
import torch.nn.functional as F

from rlvr.engine.parity import relative_error
from rlvr.kernels.triton import attention
from rlvr.kernels.triton.pointwise import swiglu
from tests.kernels.attention import assert_paged
from tests.kernels.triton.interpreter import DEVICE, HALF

pytestmark = pytest.mark.parametrize("dtype", [torch.float32, HALF], ids=["float32", "half"])
HEADS = pytest.mark.parametrize(("heads", "kv_heads", "dim"), [(4, 2, 128), (9, 3, 24), (2, 2, 8), (18, 1, 64)])


def normal(generator, dtype, *shape):
    return torch.randn(shape, generator=generator, device=DEVICE).to(dtype)


def assert_rounded(result, expected):
    assert relative_error(result, expected) < max(1e-5, torch.finfo(result.dtype).eps)


@pytest.mark.parametrize("mlp", [48, 1536, 3072])
def test_swiglu_gates_the_second_half_by_the_first(generator, dtype, mlp):
    gate_up = normal(generator, dtype, 3, 2 * mlp)
    gate_up[0, :2] = torch.tensor([-200.0, 20.0])
    gate, up = gate_up.double().chunk(2, dim=1)
    assert_rounded(swiglu(gate_up), F.silu(gate) * up)


@HEADS
@pytest.mark.parametrize(("width", "normed"), [(1, True), (3, False)])
def test_paged_attention_follows_its_formula(dtype, heads, kv_heads, dim, width, normed):
    assert_paged(attention.attend, (heads, kv_heads, dim), 3, width, normed, DEVICE, dtype)


def test_paged_attention_takes_a_tile_that_needs_several_programs(dtype):
    assert_paged(attention.attend, (5, 1, 24), 2, 14, True, DEVICE, dtype)


@pytest.mark.parametrize("programs", [1, 18])
def test_paged_attention_is_right_however_it_is_split(dtype, monkeypatch, programs):
    monkeypatch.setattr(attention, "PROGRAMS", programs)
    assert_paged(attention.attend, (2, 1, 128), 6, 2, False, DEVICE, dtype)
