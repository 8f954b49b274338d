"""Sampling's attention, against its plain formula in float64."""

import pytest
import torch

from rlvr.kernels.triton import attention
from tests.kernels.attention import assert_paged
from tests.kernels.triton.interpreter import DEVICE, HALF

pytestmark = pytest.mark.parametrize("dtype", [torch.float32, HALF], ids=["float32", "half"])


@pytest.mark.parametrize(("heads", "kv_heads", "dim"), [(4, 2, 128), (9, 3, 24), (2, 2, 8), (18, 1, 64)])
@pytest.mark.parametrize(("width", "normed"), [(1, True), (3, False)])
def test_paged_attention_follows_its_formula(dtype, heads, kv_heads, dim, width, normed):
    assert_paged(attention.attend, (heads, kv_heads, dim), 3, width, normed, DEVICE, dtype)


def test_paged_attention_takes_a_tile_that_needs_several_programs(dtype):
    assert_paged(attention.attend, (5, 1, 24), 2, 14, True, DEVICE, dtype)


@pytest.mark.parametrize("programs", [1, 18])
def test_paged_attention_is_right_however_it_is_split(dtype, monkeypatch, programs):
    monkeypatch.setattr(attention, "PROGRAMS", programs)
    assert_paged(attention.attend, (2, 1, 128), 6, 2, False, DEVICE, dtype)
