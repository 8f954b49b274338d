"""The C kernels one by one, against float64."""

import sys

import pytest
import torch
import torch.nn.functional as F

from rlvr.kernels.cpu.library import build

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the C kernels are for Linux")


@pytest.fixture
def kernels():
    torch.manual_seed(0)
    return build(16)


def test_linear_is_right_for_sizes_on_both_sides_of_every_tile(kernels):
    for rows, inputs, outputs in [(1, 1, 1), (64, 576, 960), *torch.randint(1, 110, (200, 3)).tolist()]:
        x, weight, bias = torch.randn(rows, inputs), torch.randn(outputs, inputs) / inputs**0.5, torch.randn(outputs)
        expected = F.linear(x.double(), weight.double(), bias.double())
        torch.testing.assert_close(kernels.linear(x, weight, bias).double(), expected, atol=1e-5, rtol=0)


def test_a_rows_product_depends_neither_on_other_rows_nor_on_the_threads(kernels, monkeypatch):
    x, weight = torch.randn(37, 200), torch.randn(301, 200)
    alone = torch.cat([kernels.linear(row, weight) for row in x.split(1)])
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    assert torch.equal(kernels.linear(x, weight), alone)


def test_swiglu_is_right_from_tiny_gates_to_huge_ones(kernels):
    gate = torch.cat([torch.linspace(-80, 80, 10_001), torch.tensor([0.0, 1e-20, -200, 200, -1e30, 1e30])])[None]
    up = torch.randn_like(gate)
    expected = F.silu(gate.double()) * up
    torch.testing.assert_close(kernels.swiglu(torch.cat([gate, up], dim=1)).double(), expected, atol=1e-36, rtol=1e-6)


def test_the_residual_is_added_in_place_and_normalised(kernels):
    x, update, norm_weight = torch.randn(3, 77), torch.randn(3, 77), torch.randn(77)
    total = x + update
    torch.testing.assert_close(
        kernels.add_norm(x, update, norm_weight, 0.1), F.rms_norm(total, (77,), norm_weight, 0.1)
    )
    assert torch.equal(x, total)
