"""The whole sampler on Triton's kernels: on the GPU if there is one, else in the interpreter."""

import pytest
import torch

pytest.importorskip("triton")

from rlvr.engine.cache import CacheShape, DecodeState
from rlvr.engine.parity import random_decoder, random_state, triton_differences
from rlvr.engine.runner import ModelRunner
from rlvr.engine.sampling import Sampling
from rlvr.engine.scheduler import Engine
from rlvr.engine.triton_runner import TritonRunner
from rlvr.kernels.triton import attention
from rlvr.models.decoder import Decoder
from tests import tiny
from tests.engine.recording import TritonRecording, assert_same
from tests.kernels.triton.fixtures import generator, kernels_run  # noqa: F401
from tests.kernels.triton.interpreter import DEVICE, HALF
from tests.shapes import SHAPES

PROMPTS = [[5, 6, 7], [8], list(range(3, 30))]


@pytest.mark.parametrize(("shape", "dtype"), [("small", HALF), ("odd", torch.float32)])
def test_every_kernel_agrees_with_its_reference(monkeypatch, shape, dtype):
    monkeypatch.setattr(attention, "PROGRAMS", 18)  # fewer rows then reach the unsplit kernel
    assert [each for each in triton_differences(SHAPES[shape], DEVICE, dtype) if not each.acceptable] == []


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("qwen3", {}),
        ("qwen2", {"rope_parameters": {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0}}),
        ("llama", {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": False}),
    ],
)
def test_log_probabilities_equal_those_of_transformers(tmp_path, family, changes):
    folder = tiny.write_model(tmp_path, family, **changes)
    sampling, reference = Sampling(0.8, 0.9, 0.8, ()), tiny.load_reference(folder)
    engine = Engine(tiny.load(folder).to(DEVICE), sampling, 2, CacheShape(2, 1, 3, 5), runner=TritonRunner)
    for each in tiny.sample(engine, PROMPTS[:1], (0,))[0]:
        expected = tiny.reference_logprobs(reference, PROMPTS[0], each.ids, 0.8)
        assert each.logprobs == pytest.approx(expected.tolist(), abs=2e-5)


def compare_across_an_update(model, capture, prompts, sampling, group_size, capacity):
    model = model.to(DEVICE)
    graphed = Engine(model, sampling, group_size, capacity, capture, TritonRunner)
    reference, learner = (
        Engine(model, sampling, group_size, capacity, runner=ModelRunner),
        tiny.make_learner(model),
    )
    for step, batch in enumerate([prompts, prompts[:1]]):
        groups = tiny.sample(reference, batch, (step,))
        assert_same(tiny.sample(graphed, batch, (step,)), groups)
        advantages, rewards = [(1.0,)] + [(-0.5,)] * (group_size - 1), [1] + [0] * (group_size - 1)
        assert (
            tiny.learn(learner, [tiny.make_group(batch[0], groups[0], rewards)], [advantages], 0.02).gradient_norm > 0
        )


@pytest.mark.parametrize(("temperature", "prompts"), [(0.8, PROMPTS), (0.0, PROMPTS[:1])])
def test_a_recorded_step_equals_the_reference_across_retirement_refill_and_updates(
    model, monkeypatch, temperature, prompts
):
    """Six rollouts share three rows, which retire, idle, move and refill."""
    monkeypatch.setattr("rlvr.engine.graphs.STEPS_PER_SYNC", 2)
    sampling = Sampling(temperature, 0.9, 1.0, (0, 3, 4, 5, 6, 7))
    compare_across_an_update(model, TritonRecording, prompts, sampling, 2, CacheShape(3, 2, 27, 6))


def test_the_recording_exposes_a_tensor_that_only_a_triton_kernel_reads(model, monkeypatch):
    monkeypatch.setattr("rlvr.engine.graphs.STEPS_PER_SYNC", 1)
    settings = model.to(DEVICE), Sampling(0.8, 1.0, 0.8, ()), 1, CacheShape(1, 1, 3, 2)
    graphed = Engine(*settings, TritonRecording, TritonRunner)
    model.norm.weight.data = model.norm.weight.data * 2
    with pytest.raises(AssertionError):
        assert_same(tiny.sample(graphed, PROMPTS[:1], (0,)), tiny.sample(Engine(*settings), PROMPTS[:1], (0,)))


@pytest.mark.parametrize(
    ("sampling", "rows", "launches"),
    [(Sampling(0.8, 0.9, 0.8, (0,)), 8, 28 * 6 + 8), (Sampling(0, 1, 1, ()), 256, 28 * 5 + 4)],
)
@torch.no_grad()
def test_the_step_never_reads_a_value_on_the_host(sampling, rows, launches):
    meta, shape = torch.device("meta"), CacheShape(rows, rows // 8, 128, 512)
    state = DecodeState(SHAPES["qwen3"], shape, 8, meta, torch.bfloat16)
    runner = TritonRunner(Decoder(SHAPES["qwen3"], meta, torch.bfloat16), state, sampling)
    recording = TritonRecording(lambda: runner.decode(shape))
    assert recording.devices == {meta}
    assert len(recording.kernels) == launches


@torch.no_grad()
def test_idle_rows_write_nothing_whatever_they_last_held(generator):  # noqa: F811
    model, shape = random_decoder(SHAPES["small"], torch.float32, generator), CacheShape(3, 1, 3, 4)
    state = random_state(model, shape, 4, generator)
    state.active.fill_(False)
    state.length.copy_(torch.tensor([0, 2, 4]))  # never used, stopped, and full
    before = {name: each.clone() for name, each in vars(state).items() if isinstance(each, torch.Tensor)}
    TritonRunner(model, state, Sampling(0.8, 0.9, 0.8, ())).decode(shape)
    torch.testing.assert_close({name: getattr(state, name) for name in before}, before, atol=0, rtol=0, equal_nan=True)
