"""The C kernels one by one, against float64."""

import sys

import pytest
import torch
import torch.nn.functional as F

from rlvr.kernels.cpu import compiler, decoding
from rlvr.kernels.reference.layer import Norm, rms_norm, swiglu
from rlvr.kernels.reference.linear import unchanged
from tests import tiny
from tests.kernels.attention import assert_paged
from tests.kernels.drawing import *  # noqa: F403

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the C kernels are for Linux")


@pytest.fixture
def kernel():
    return decoding.c_decoding(16).draw, tiny.CPU


@pytest.fixture(scope="module", params=[8, 16], ids="{} lanes".format)
def project(request):
    """The compiler makes either width of vector from whatever this CPU has."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(compiler, "_FLAGS", [*compiler._FLAGS, f"-DLANES={request.param}"])
        patch.setattr(decoding, "build", compiler.build.__wrapped__)
        own = decoding.c_decoding(16).layer.project
    torch.manual_seed(0)
    return lambda x, weight, bias=None, prepare=unchanged, residual=None: own(x, weight, bias, prepare, residual)


def test_a_product_is_right_for_sizes_on_both_sides_of_every_tile(project):
    for rows, inputs, outputs in [(1, 1, 1), (300, 577, 100), *torch.randint(1, 110, (200, 3)).tolist()]:
        x, weight, bias = torch.randn(rows, inputs), torch.randn(outputs, inputs) / inputs**0.5, torch.randn(outputs)
        expected = F.linear(x.double(), weight.double(), bias.double())
        torch.testing.assert_close(project(x, weight, bias).double(), expected, atol=1e-5, rtol=0)


def test_a_rows_product_depends_neither_on_other_rows_nor_on_the_threads(project, monkeypatch):
    x, weight = torch.randn(137, 300), torch.randn(301, 300)
    alone = torch.cat([project(row, weight) for row in x.split(1)])
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    assert torch.equal(project(x, weight), alone)


def test_swiglu_is_right_from_tiny_gates_to_huge_ones(project):
    gate = torch.cat([torch.linspace(-80, 80, 9_994), torch.tensor([0.0, 1e-20, -200, 200, -1e30, 1e30])]).view(25, -1)
    up = torch.randn_like(gate)
    found = project(torch.cat([gate, up], dim=1), torch.eye(400), prepare=swiglu)
    torch.testing.assert_close(found.double(), F.silu(gate.double()) * up, atol=1e-23, rtol=1e-6)


def test_the_input_is_normalised_and_the_residual_is_added_in_place(project):
    x, residual, weight, norm = torch.randn(3, 277), torch.randn(3, 9), torch.randn(9, 277) / 16, torch.randn(277)
    expected = residual + F.rms_norm(x, (277,), norm, 0.1) @ weight.T
    assert project(x, weight, None, Norm(rms_norm, norm, 0.1), residual) is residual
    torch.testing.assert_close(residual, expected)


@pytest.mark.parametrize(("rows", "width", "normed"), [(20, 1, True), (4, 5, False)])
def test_paged_attention_follows_its_formula(rows, width, normed):
    assert_paged(decoding.c_decoding(16).attend, (6, 2, 16), rows, width, normed, tiny.CPU, torch.float32)
