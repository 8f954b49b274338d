"""The kernels of the update's layers, with their gradients, against plain formulas in float64."""

from dataclasses import replace
from unittest.mock import patch

import pytest
import torch
import torch.nn.functional as F

from rlvr.engine.parity import relative_error
from rlvr.kernels.triton.layer import TRITON_LAYER
from rlvr.kernels.triton.logprobs import TRITON_LOGPROBS
from rlvr.models.weights import unfused
from tests import tiny
from tests.kernels.attention import assert_follows_the_formula, random_lengths
from tests.kernels.triton.interpreter import DEVICE, HALF

DTYPES = pytest.mark.parametrize("dtype", [torch.float32, HALF], ids=["float32", "half"])


def assert_same_with_gradients(generator, ours, formula, inputs):
    results, expected = ours(*inputs), formula(*(x.double() for x in inputs))
    upstream = [torch.empty_like(result).normal_(generator=generator) for result in results]
    gradients = torch.autograd.grad(results, inputs, upstream)
    exact = torch.autograd.grad(expected, inputs, [part.double() for part in upstream])
    for result, wanted in zip((*results, *gradients), (*expected, *exact), strict=True):
        assert relative_error(result, wanted) < max(1e-5, torch.finfo(result.dtype).eps)


def normal(generator, dtype, *shape):
    return torch.randn(shape, generator=generator, device=DEVICE).to(dtype).requires_grad_()


@pytest.mark.parametrize(("seed", "heads"), [(0, (2, 1, 128)), (1, (3, 1, 24)), (2, (2, 2, 8)), (3, (4, 2, 64))])
def test_attention_sees_its_groups_prompt_and_its_own_past(seed, heads):
    assert_follows_the_formula(TRITON_LAYER.attention, random_lengths(seed), heads, DEVICE, HALF)


@pytest.mark.parametrize(("dtype", "dim"), [(torch.float32, 16), (HALF, 256)])
def test_attention_is_as_exact_in_float32_and_with_wide_heads(dtype, dim):
    assert_follows_the_formula(TRITON_LAYER.attention, [[9, 4, 0, 70], [3]], (2, 1, dim), DEVICE, dtype)


@DTYPES
@pytest.mark.parametrize(("heads", "kv_heads", "dim", "norms"), [(4, 2, 128, 2), (9, 3, 24, 2), (14, 2, 64, 0)])
def test_heads_are_split_normalised_and_rotated(generator, dtype, heads, kv_heads, dim, norms):
    cos, sin = normal(generator, dtype, 2, 5, 1, dim // 2).detach()
    angles = torch.cat([cos, cos], dim=2), torch.cat([-sin, sin], dim=2)

    def rotated(x, weight):
        x = x if weight is None else F.rms_norm(x, (dim,), weight, 0.1)
        turned = torch.complex(*x.chunk(2, dim=2)) * torch.complex(cos.double(), sin.double())
        return torch.cat([turned.real, turned.imag], dim=2)

    def formula(qkv, query_norm=None, key_norm=None):
        query, key, value = qkv.split([heads, kv_heads, kv_heads], dim=1)
        return rotated(query, query_norm), rotated(key, key_norm), value

    def ours(qkv, *weights):
        return TRITON_LAYER.split_heads(qkv, kv_heads, *angles, weights or None, 0.1)

    weights = [normal(generator, dtype, dim) for _ in range(norms)]
    assert_same_with_gradients(
        generator, ours, formula, [normal(generator, dtype, 5, heads + 2 * kv_heads, dim), *weights]
    )


@DTYPES
@pytest.mark.parametrize("mlp", [48, 1100])
def test_swiglu_has_its_gradient_even_where_the_gate_is_far_from_zero(generator, dtype, mlp):
    gate_up = normal(generator, dtype, 3, 2 * mlp)
    gate_up.data[0, :2] = torch.tensor([-200.0, 20.0])
    assert_same_with_gradients(
        generator, lambda x: [TRITON_LAYER.swiglu(x)], lambda x: [F.silu(x[:, :mlp]) * x[:, mlp:]], [gate_up]
    )


@pytest.mark.parametrize(("family", "dtype", "recompute"), [("qwen3", HALF, True), ("qwen2", torch.float32, False)])
def test_a_step_on_these_kernels_has_the_gradient_of_transformers(tmp_path, family, dtype, recompute):
    folder, prompts, completions = tiny.write_model(tmp_path, family), [[5, 6, 7], [8]], [[9], [4, 3, 11, 12]]
    reference, model = tiny.load_reference(folder), tiny.load(folder, dtype).to(DEVICE)
    for prompt in prompts:
        for completion, advantage in zip(completions, (1, -2), strict=True):
            (-advantage * tiny.reference_logprobs(reference, prompt, completion, 0.8).sum() / 4).backward()

    learner = tiny.make_learner(model, recompute=recompute, kernels=TRITON_LOGPROBS)
    learner = replace(learner, policy=replace(learner.policy, layer_kernels=TRITON_LAYER))
    groups = [tiny.make_group(prompt, completions, [1, 0]) for prompt in prompts]
    with patch.object(learner.optimizer, "step", return_value=0.0):  # which would clear the gradient
        tiny.learn(learner, groups, [[(1.0,), (-2.0,)]] * 2)
    ours = unfused(
        model.spec,
        {name: weight.grad.cpu() / learner.optimizer.loss_scale for name, weight in model.named_parameters()},
    )
    for name, weight in reference.named_parameters():
        assert relative_error(ours[name], weight.grad) < max(1e-4, 20 * torch.finfo(dtype).eps), name
