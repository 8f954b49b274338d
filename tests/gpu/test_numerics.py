"""Kernels, graphs, the gradient and the memory estimate, each against its reference."""

import math
from dataclasses import replace
from itertools import chain
from unittest.mock import patch

import pytest
import torch

from rlvr.config.training import RolloutConfig
from rlvr.engine.backend import Backend
from rlvr.engine.cache import CacheShape, Capacity, token_bytes
from rlvr.engine.footprint import NativeFootprint
from rlvr.engine.graphs import CudaCapture
from rlvr.engine.parity import random_decoder, triton_differences
from rlvr.engine.sampling import Sampling
from rlvr.kernels.reference.decoding import REFERENCE_DECODING
from rlvr.models.folder import open_model
from rlvr.models.policies import NativePolicy
from rlvr.models.weights import unfused
from tests import tiny
from tests.engine.recording import TritonRecording
from tests.engine.test_paging import play
from tests.gpu.form import FULL, backend_on, engine_on, learner_on
from tests.kernels.triton.interpreter import HALF
from tests.shapes import QWEN3, SHAPES

PROMPTS = [[5, 6, 7], [8], list(range(3, 30))]
gpu_only = pytest.mark.parametrize("form", [pytest.param(FULL, marks=pytest.mark.gpu, id="gpu")], indirect=True)


@pytest.fixture
def graphed(form, model, monkeypatch):
    """Makes engines of the tiny model that decode in graphs. On the CPU a recording stands in for a graph."""
    from rlvr.kernels.triton.decoding import TRITON_DECODING

    def make(kernels, **options):
        capture = CudaCapture(torch.cuda.Stream()) if form.on_gpu else TritonRecording
        own = TRITON_DECODING if kernels == "Triton" else REFERENCE_DECODING
        return tiny.make_engine(model, kernels=own, capture=capture, **options)

    if not form.on_gpu:  # spares the interpreter the idle passes
        monkeypatch.setattr("rlvr.engine.graphs.PASSES_PER_SYNC", 2)
    model.to(form.device)
    return make


def gaps_between(completions, expected):
    """Of the log-probabilities. The tokens must be the same."""
    gaps = []
    for ours, theirs in zip(completions, expected, strict=True):
        assert ours.ids == theirs.ids
        gaps += [abs(own - other) for own, other in zip(ours.logprobs, theirs.logprobs, strict=True)]
    return gaps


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
@pytest.mark.parametrize(
    ("kernels", "temperature", "speculate"),
    [("torch", 0.8, 3), ("Triton", 0.8, 0), ("Triton", 0.8, 3), ("Triton", 0.0, "auto")],
)
def test_a_graph_draws_what_eager_decoding_does_before_and_after_an_update(
    form, figure, graphed, model, kernels, temperature, speculate
):
    """In float32, where the same random numbers give the same tokens. Rows retire and refill."""
    options = {"temperature": temperature, "stop_ids": (0, 3), "rows": 3, "new": 100 if form.on_gpu else 4}
    engines = graphed(kernels, speculate=speculate, **options), tiny.make_engine(model, **options)
    learner, gaps = tiny.make_learner(model), []
    for step in range(2):
        gaps += gaps_between(*(chain(*tiny.sample(engine, PROMPTS, (step,), 2)) for engine in engines))
        tiny.learn(learner, [tiny.make_group(PROMPTS[0], [[5, 6], [7, 8]], [1, 0])], [[(1.0,), (-1.0,)]], rate=0.02)
    name = f"Graph of {kernels}'s kernels against eager, temperature {temperature}, rollout.speculate={speculate}"
    figure(name, f"same tokens, log-probabilities within {max(gaps):.1e}", "1.0e-04")
    assert max(gaps) < 1e-4


@pytest.mark.part(name="graphs")
def test_right_drafts_save_passes_in_a_graph(form, figure, graphed, model):
    """A greedy model with random weights soon repeats itself."""
    options = {"temperature": 0.0, "stop_ids": (), "rows": 2, "new": 100 if form.on_gpu else 12}
    engines = graphed("Triton", speculate=3, **options), tiny.make_engine(model, **options)
    gaps = gaps_between(*(chain(*tiny.sample(engine, PROMPTS[:1], (0,), 2)) for engine in engines))
    drafted, plain = (engine.work["decode_passes"] for engine in engines)
    figure("Graph with 3 drafts on a text that repeats", f"same tokens in {drafted} passes", f"under {plain}")
    assert drafted < plain
    assert max(gaps) < 1e-4


@pytest.mark.part(name="graphs")
def test_episodes_in_a_pool_that_fills_are_those_of_a_roomy_one(form, figure, graphed, model):
    """Siblings share blocks and copy them, paused episodes lose theirs, and what is lost is computed again."""
    new, turns, size = (24, 3, 4) if form.on_gpu else (3, 2, 2)
    span = 27 + turns * (new + 3)
    options = {"stop_ids": (0, 3), "rows": 4, "new": new, "span": span}
    engines = (
        graphed("Triton", speculate=3, blocks=span // 16 + 2, **options),
        tiny.make_engine(model, blocks=200, **options),
    )
    episodes = [play(engine, PROMPTS, size, turns) for engine in engines]
    gaps = gaps_between(*([action for episode in own for action in episode[1::2]] for own in episodes))
    cramped, roomy = (engine.work["prefill_tokens"] for engine in engines)
    result = f"same tokens, with {cramped - roomy} recomputed; log-probabilities within {max(gaps):.1e}"
    figure("Graph of episodes in a full pool", result, "1.0e-04")
    assert cramped > roomy
    assert max(gaps) < 1e-4


@gpu_only
@pytest.mark.part(name="graphs")
@pytest.mark.parametrize(("rows", "speculate"), [(8, 3), (8, "auto"), (64, 0)])
def test_sampling_repeats_bit_for_bit(form, rows, speculate):
    model = random_decoder(replace(QWEN3, layers=4), form.dtype, torch.Generator(form.device).manual_seed(0))
    sampling = Sampling(0.8, 0.9, 0.8, (), 200, speculate=speculate)
    engine = engine_on(model, "auto", sampling, CacheShape(rows, rows // 8, 27, 200))
    first, second = (tiny.sample(engine, [PROMPTS[2]] * (rows // 8), (0,), 8) for _ in range(2))
    assert first == second


@gpu_only
@pytest.mark.part(name="graphs")
def test_an_engine_that_is_dropped_gives_all_its_memory_back(form, model):
    """As after each evaluation, and at every step of a run that lends its pool. The collector is not waited for."""
    backend = Backend(model.spec, form.device, model.dtype, RolloutConfig())
    assert (backend.record["kernels"], backend.record["cuda_graphs"]) == ("triton", True)
    sampling, capacity = Sampling(0.8, 0.9, 0.8, (), 4, speculate=3), Capacity(4, 16, 2**16)
    policy, sampled, held = tiny.make_learner(model.to(form.device)).policy, [], []
    for _ in range(40):  # more than torch has streams
        sampled.append(tiny.sample(backend.engine(policy, sampling, capacity), PROMPTS[:1], (0,)))
        held.append(torch.cuda.memory_allocated())
    assert sampled == sampled[:1] * 40
    assert max(held) - min(held) < capacity.tokens * token_bytes(model.spec, model.dtype) / 2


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


@gpu_only
@pytest.mark.part(name="memory")
@pytest.mark.parametrize("kernels", ["auto", "torch"])
def test_sampling_stays_within_its_memory_estimate(form, figure, kernels):
    spec, shape = replace(QWEN3, layers=4), CacheShape(32, 4, 600, 64)
    model = random_decoder(spec, form.dtype, torch.Generator(form.device).manual_seed(0))
    backend, footprint = backend_on(model, kernels), NativeFootprint(spec, form.device, form.dtype)
    capacity, sampling = footprint.capacity(shape, math.inf), Sampling(0.8, 0.9, 0.8, (), 64, speculate="auto")
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    tiny.sample(backend.engine(NativePolicy(None, model), sampling, capacity), [[3] * 600] * 4, (0,), 8)
    workspace = 2**26  # cuBLAS's for the graphs' stream, which the plan counts among the libraries
    peak = torch.cuda.max_memory_allocated() - before - workspace
    share = peak / (footprint.engine(capacity) + footprint.sampling(shape, capacity))
    figure(f"Sampling's memory, rollout.kernels={kernels}", f"{share:.2f} of the estimate", "1.00")
    assert share <= 1
