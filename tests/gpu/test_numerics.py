"""Kernels, graphs, the gradient and the memory estimate, each against its reference."""

from dataclasses import replace
from unittest.mock import patch

import pytest
import torch

from rlvr.config.training import RolloutConfig
from rlvr.engine.backend import Backend
from rlvr.engine.cache import CacheShape
from rlvr.engine.footprint import NativeFootprint
from rlvr.engine.graphs import CudaCapture
from rlvr.engine.parity import random_decoder, triton_differences
from rlvr.engine.sampling import Sampling
from rlvr.engine.scheduler import Engine
from rlvr.models.folder import open_model
from rlvr.models.weights import unfused
from tests import tiny
from tests.engine.recording import TritonRecording
from tests.gpu.form import FULL, learner_on
from tests.kernels.triton.interpreter import HALF
from tests.shapes import QWEN3, SHAPES

PROMPTS = [[5, 6, 7], [8], list(range(3, 30))]
gpu_only = pytest.mark.parametrize("form", [pytest.param(FULL, marks=pytest.mark.gpu, id="gpu")], indirect=True)


def name_of(dtype):
    return str(dtype).removeprefix("torch.")


@pytest.mark.part(name="kernels")
@pytest.mark.parametrize(
    ("shape", "dtype"), [("qwen3", HALF), ("qwen3", torch.float32), ("smollm2", HALF), ("odd", HALF)], ids=str
)
def test_every_kernel_agrees_with_its_reference(form, figure, monkeypatch, shape, dtype):
    if not form.on_gpu:  # spares the interpreter most of the work
        monkeypatch.setattr("rlvr.kernels.triton.attention.PROGRAMS", 16)
        shape = "odd" if shape == "odd" else "small"
    found = triton_differences(SHAPES[shape], form.device, dtype)
    worst = max(found, key=lambda difference: (not difference.acceptable, difference.size / difference.limit))
    figure(f"Kernels, {shape} shape, {name_of(dtype)}", f"{worst.size:.1e} in {worst.name}", f"{worst.limit:.1e}")
    assert worst.acceptable


@pytest.mark.part(name="graphs")
@pytest.mark.parametrize(("kernels", "temperature"), [("torch", 0.8), ("Triton", 0.8), ("Triton", 0.0)])
def test_a_graph_draws_what_eager_decoding_does_before_and_after_an_update(
    form, figure, monkeypatch, model, kernels, temperature
):
    """In float32, where the same random numbers give the same tokens. Rows retire, move and refill."""
    from rlvr.engine.triton_runner import ModelRunner, TritonRunner

    if not form.on_gpu:  # spares the interpreter the idle steps
        monkeypatch.setattr("rlvr.engine.graphs.STEPS_PER_SYNC", 2)
    capacity = CacheShape(3, 2, 27, 100 if form.on_gpu else 4)
    settings = model.to(form.device), Sampling(temperature, 0.9, 0.8, (0, 3)), 2, capacity
    capture = CudaCapture(torch.cuda.Stream()) if form.on_gpu else TritonRecording
    engines = Engine(*settings, capture, TritonRunner if kernels == "Triton" else ModelRunner), Engine(*settings)
    learner, gaps = tiny.make_learner(model), []
    for step in range(2):
        graphed, eager = (sum(tiny.sample(engine, PROMPTS, (step,)), []) for engine in engines)  # noqa: RUF017
        for ours, theirs in zip(graphed, eager, strict=True):
            assert ours.ids == theirs.ids
            gaps += [abs(own - other) for own, other in zip(ours.logprobs, theirs.logprobs, strict=True)]
        tiny.learn(learner, [tiny.make_group(PROMPTS[0], [[5, 6], [7, 8]], [1, 0])], [[(1.0,), (-1.0,)]], rate=0.02)
    name = f"Graph of {kernels}'s kernels against eager, temperature {temperature}"
    figure(name, f"same tokens, log-probabilities within {max(gaps):.1e}", "1.0e-04")
    assert max(gaps) < 1e-4


@gpu_only
@pytest.mark.part(name="graphs")
@pytest.mark.parametrize("rows", [8, 64])
def test_sampling_repeats_bit_for_bit(form, rows):
    from rlvr.engine.triton_runner import TritonRunner

    model = random_decoder(replace(QWEN3, layers=4), form.dtype, torch.Generator(form.device).manual_seed(0))
    settings = model, Sampling(0.8, 0.9, 0.8, ()), 8, CacheShape(rows, rows // 8, 27, 200)
    prompts, graphed = [PROMPTS[2]] * (rows // 8), Engine(*settings, CudaCapture(torch.cuda.Stream()), TritonRunner)
    first, second = (tiny.sample(graphed, prompts, (0,)) for _ in range(2))
    assert first == second


@gpu_only
@pytest.mark.part(name="graphs")
def test_trainings_graphs_outlive_more_evaluations_than_torch_has_streams(form, model):
    backend = Backend(model.spec, form.device, model.dtype, RolloutConfig())
    assert backend.record == {"kernels": "triton", "kernels_fallback": None, "cuda_graphs": True}
    settings = tiny.make_learner(model.to(form.device)).policy, Sampling(0.8, 0.9, 0.8, ()), 2, CacheShape(2, 1, 3, 4)
    training = backend.engine("train", *settings)
    expected = tiny.sample(training, PROMPTS[:1], (0,))
    for _ in range(40):
        assert tiny.sample(backend.engine("eval", *settings), PROMPTS[:1], (0,)) == expected
        torch.cuda.empty_cache()
        assert tiny.sample(training, PROMPTS[:1], (0,)) == expected


@pytest.mark.part(name="gradient")
@pytest.mark.parametrize("kernels", ["auto", "torch"])
@pytest.mark.parametrize("exact", [True, False], ids=["float32", "default"])
def test_the_gradient_is_that_of_transformers(form, figure, model_folder, kernels, exact):
    ids = torch.randint(len(tiny.WORDS), (4, 150), generator=torch.Generator().manual_seed(0)).tolist()
    completions, advantages = [row[:length] for row, length in zip(ids, (1, 2, 37, 150), strict=True)], [1, -1, 2, -1]
    reference = tiny.load_reference(model_folder)
    for prompt in PROMPTS:
        for completion, advantage in zip(completions, advantages, strict=True):
            logprobs = tiny.reference_logprobs(reference, prompt, completion, 0.8)
            (-advantage * logprobs.sum() / (len(PROMPTS) * len(completions))).backward()

    model = open_model(str(model_folder)).load(form.device, torch.float32 if exact else form.dtype)
    learner, groups = learner_on(model, kernels), [tiny.make_group(ids, completions, advantages) for ids in PROMPTS]
    with patch.object(learner.optimizer, "step", return_value=0.0):  # which would clear the gradient
        tiny.learn(learner, groups, [[(advantage,) for advantage in advantages]] * len(groups))
    ours = unfused(model.spec, {name: weight.grad.cpu() for name, weight in model.named_parameters()})
    errors = [(ours[name] - weight.grad).norm() / weight.grad.norm() for name, weight in reference.named_parameters()]
    worst, limit = torch.stack(errors).max().item(), 1e-3 if model.dtype == torch.float32 else 0.15
    name = f"Gradient against transformers, {name_of(model.dtype)}, rollout.kernels={kernels}"
    figure(name, f"{worst:.1e} at worst", f"{limit:.1e}")
    assert worst < limit


@gpu_only
@pytest.mark.part(name="memory")
@pytest.mark.parametrize("kernels", ["auto", "torch"])
@pytest.mark.parametrize("exact", [True, False], ids=["float32", "default"])
def test_the_update_repeats_bit_for_bit_within_its_memory_estimate(form, figure, kernels, exact):
    spec, dtype = replace(QWEN3, layers=4), torch.float32 if exact else form.dtype
    model, shares = random_decoder(spec, dtype, torch.Generator(form.device).manual_seed(0)), []
    learner = learner_on(model, kernels, micro_batch_tokens=4096)
    for prompt, length, rollouts, recompute in [(128, 480, 8, False), (128, 480, 8, True), (1500, 40, 8, False)]:
        learner = replace(learner, policy=replace(learner.policy, recompute=recompute))
        completions = torch.randint(50, (rollouts, length)).tolist()  # few ids, so that sums over them are long
        group = tiny.make_group([3] * prompt, completions, [1] * rollouts)
        checksums = []
        for _ in range(2):
            torch.cuda.reset_peak_memory_stats()
            before = torch.cuda.memory_allocated()
            with patch.object(learner.optimizer, "step", return_value=0.0):
                tiny.learn(learner, [group], [[(1.0,)] * rollouts])
            peak = torch.cuda.max_memory_allocated() - before
            checksums.append([int(gradient.view(torch.int32).sum()) for gradient in learner.optimizer.gradients])
            learner.optimizer.clear_gradients()
        assert checksums[0] == checksums[1]
        estimate = NativeFootprint(spec, form.device, dtype).update(
            CacheShape(rollouts, 1, prompt, length), 4096, recompute
        )
        shares.append(peak / estimate)
    name = f"The update's memory, {name_of(dtype)}, rollout.kernels={kernels}"
    figure(name, f"{min(shares):.2f} to {max(shares):.2f} of the estimate", "1.00")
    assert max(shares) <= 1, shares
