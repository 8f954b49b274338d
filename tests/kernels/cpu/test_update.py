"""The update's C kernels, against formulas in float64 and against transformers."""

import math
import os
import random
import sys
from dataclasses import replace
from unittest.mock import patch

import pytest
import torch

from rlvr.config.training import RolloutConfig
from rlvr.engine.backend import Backend
from rlvr.engine.parity import relative_error, update_differences
from rlvr.kernels.cpu.compiler import build
from rlvr.kernels.cpu.update import UpdateLibrary, update_kernels
from rlvr.kernels.reference.layer import REFERENCE_LAYER
from rlvr.models.weights import unfused
from tests import tiny
from tests.kernels.attention import assert_follows_the_formula, random_lengths
from tests.shapes import SHAPES

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the C kernels are for Linux")
DIM = 24


@pytest.fixture(
    scope="module", params=["", pytest.param("-DLANES=16", marks=pytest.mark.slow)], ids=["native", "16 lanes"]
)
def library(request):
    """The compiler can make the vectors of AVX-512 from narrower ones."""
    with patch.dict(os.environ, CC=f"{os.environ.get('CC') or 'cc'} {request.param}"):
        return UpdateLibrary((build.__wrapped__ if request.param else build)(("update.c",), DIM))


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def with_threads(count):
    return patch.object(torch, "get_num_threads", lambda: count)


@pytest.mark.parametrize("seed", range(40))
def test_a_product_of_any_shape_and_layout_is_right_and_the_same_on_any_number_of_threads(library, seed):
    rng = random.Random(seed)
    sizes = [rng.choice([0, 1, 2, 5, 6, 8, 13, 16, 31, 33, 97, 100]) for _ in range(3)]
    sizes[seed % 3] += rng.choice([0, 641, 1300])  # more than a block
    rows, columns, depth = sizes
    left, right = (
        rng.choice([torch.randn(shape), torch.randn(shape[::-1]).T, torch.randn(*shape, 2)[..., 0]])
        for shape in ((rows, depth), (depth, columns))
    )
    start, add, found = torch.randn(rows + 1, columns), seed % 2 == 0, []
    for threads in (1, rng.choice([2, 3, 4, 6])):
        found.append(start.clone())
        with with_threads(threads):
            library.multiply(left, right, found[-1][:rows] if add else found[-1][:rows].fill_(math.nan), add)
    expected = left.double() @ right.double() + add * start[:rows]
    torch.testing.assert_close(found[0][:rows].double(), expected, atol=2e-5 * depth**0.5, rtol=0)
    assert torch.equal(*found)
    assert torch.equal(found[0][rows], start[rows])


@pytest.mark.parametrize(("seed", "heads"), [(0, (2, 1)), (1, (9, 3)), (2, (2, 2)), (3, (4, 2)), (4, (1, 1))])
def test_attention_sees_its_groups_prompt_and_its_own_past(library, seed, heads):
    groups = [*random_lengths(seed), [1], [700 if seed == 4 else 73, 1, 0, 2]]
    assert_follows_the_formula(library.attention, groups, (*heads, DIM), "cpu", torch.float32)


@pytest.mark.parametrize("qk_norm", [False, True])
def test_every_operation_and_gradient_agrees_with_its_reference(qk_norm):
    spec = replace(SHAPES["odd"], qk_norm=qk_norm)
    differences = update_differences(*update_kernels(DIM), spec, tiny.CPU, torch.float32)
    assert [difference for difference in differences if not difference.size < 5e-6] == []


def test_swiglu_is_right_where_the_gate_is_far_from_zero():
    gate_up = torch.tensor([[-200.0, -30.0, 0.0, 30.0, 200.0, *[2.0] * 5]], requires_grad=True)
    ours, theirs = (kernels.swiglu(gate_up) for kernels in (update_kernels(DIM)[0], REFERENCE_LAYER))
    torch.testing.assert_close(*((y, torch.autograd.grad(y.sum(), gate_up)) for y in (ours, theirs)))


def test_a_long_tail_of_unlikely_tokens_keeps_its_mass(library):
    logits, mask, targets = torch.full((1, 150_000), -17.0), torch.zeros(150_000), torch.tensor([0])
    logits[0, 0] = 0
    expected = -math.log1p(149_999 * math.exp(-17))
    assert library.chosen_logprobs(logits, mask, targets, 1.0).item() == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("poison", [math.nan, math.inf])
def test_a_logit_that_is_not_finite_spoils_its_row_and_no_other(library, poison):
    logits, given = torch.randn(2, 100), (torch.zeros(100), torch.tensor([3, 4]), 0.8)
    logits[1, 50] = poison
    assert library.chosen_logprobs(logits, *given).isfinite().tolist() == [True, False]
    assert library.logit_gradient(logits, *given, torch.ones(2)).isfinite().all(dim=1).tolist() == [True, False]


def gradient_on_c_kernels(folder, prompts, completions, recompute=False):
    model = tiny.load(folder)
    layer, logprobs = update_kernels(model.spec.head_dim)
    learner = tiny.make_learner(model, recompute=recompute, kernels=logprobs)
    learner = replace(learner, policy=replace(learner.policy, layer_kernels=layer))
    groups = [tiny.make_group(prompt, completions, [1, 0]) for prompt in prompts]
    with patch.object(learner.optimizer, "step", return_value=0.0):  # which would clear the gradient
        tiny.learn(learner, groups, [[(1.0,), (-2.0,)]] * len(groups))
    return unfused(model.spec, {name: weight.grad for name, weight in model.named_parameters()})


@pytest.mark.parametrize(("family", "recompute"), [("qwen3", True), ("qwen3", False), ("qwen2", False)])
def test_a_step_has_the_gradient_of_transformers_on_any_number_of_threads(tmp_path, monkeypatch, family, recompute):
    monkeypatch.setattr("rlvr.kernels.head.CHUNK_TOKENS", 7)
    folder = tiny.write_model(tmp_path, family, head_dim=DIM)
    prompts, completions, reference = [[5, 6, 7] * 25, [8]], [[9], [4, 3, 11, 12] * 3], tiny.load_reference(folder)
    for prompt in prompts:
        for completion, advantage in zip(completions, (1, -2), strict=True):
            (-advantage * tiny.reference_logprobs(reference, prompt, completion, 0.8).sum() / 4).backward()
    ours = gradient_on_c_kernels(folder, prompts, completions, recompute)
    for name, weight in reference.named_parameters():
        assert relative_error(ours[name], weight.grad) < 1e-4, name
    with with_threads(3):
        torch.testing.assert_close(gradient_on_c_kernels(folder, prompts, completions, recompute), ours, atol=0, rtol=0)


@pytest.mark.parametrize(
    ("kernel", "named"),
    [
        ("rms_norm_gradient", "RMSNorm"),
        ("swiglu_gradient", "SwiGLU"),
        ("join_heads", "RoPE"),
        ("attention_gradient", "attention"),
        ("logit_gradient", "gradients in the update"),
    ],
)
def test_a_kernel_that_goes_wrong_is_found_at_start_up(model, monkeypatch, capsys, kernel, named):
    config, sound = RolloutConfig(), UpdateLibrary._call
    assert Backend(model.spec, model.device, model.dtype, config).layer_kernels != REFERENCE_LAYER

    def misread(self, name, *arguments):
        for argument in arguments if name == kernel else ():
            if isinstance(argument, torch.Tensor) and argument.is_floating_point():
                argument.data.mul_(1.01)
        sound(self, name, *arguments)

    monkeypatch.setattr(UpdateLibrary, "_call", misread)
    assert Backend(model.spec, model.device, model.dtype, config).layer_kernels == REFERENCE_LAYER
    warning = capsys.readouterr().err
    assert "THE C KERNELS ARE NOT USED" in warning
    assert named in warning
