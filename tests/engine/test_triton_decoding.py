"""The whole sampler on Triton's kernels: on the GPU if there is one, else in the interpreter."""

from dataclasses import replace

import pytest
import torch

pytest.importorskip("triton")

from rlvr.engine.cache import Capacity
from rlvr.engine.parity import triton_differences
from rlvr.engine.runner import ModelRunner
from rlvr.engine.sampling import Sampling
from rlvr.engine.state import DecodeState
from rlvr.kernels.triton import attention
from rlvr.kernels.triton.decoding import TRITON_DECODING
from rlvr.models.decoder import Decoder
from tests import tiny
from tests.engine.recording import TritonRecording, assert_same
from tests.kernels.triton.fixtures import generator, kernels_run  # noqa: F401
from tests.kernels.triton.interpreter import DEVICE, HALF
from tests.shapes import SHAPES

PROMPTS = [[5, 6, 7], [8], list(range(3, 30))]


@pytest.mark.parametrize(
    ("shape", "dtype"), [("small", HALF), pytest.param("odd", torch.float32, marks=pytest.mark.slow)]
)
def test_every_kernel_agrees_with_its_reference(monkeypatch, shape, dtype):
    monkeypatch.setattr(attention, "PROGRAMS", 18)  # fewer rows then reach the unsplit kernel
    monkeypatch.setattr("rlvr.kernels.triton.decoding.TRITON_DECODING", replace(TRITON_DECODING, prefill_width=4))
    monkeypatch.setattr("rlvr.engine.parity._SPAN", 80)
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
    model, reference = tiny.load(folder).to(DEVICE), tiny.load_reference(folder)
    engine = tiny.make_engine(model, stop_ids=(), new=4, kernels=TRITON_DECODING, speculate=1)
    for each in tiny.sample(engine, PROMPTS[:1], (0,), 2)[0]:
        expected = tiny.reference_logprobs(reference, PROMPTS[0], each.ids, 0.8)
        assert each.logprobs == pytest.approx(expected.tolist(), abs=2e-5)


@pytest.mark.parametrize(
    ("temperature", "speculate", "prompts"),
    [(0.8, 1, PROMPTS[:2]), pytest.param(0.0, 0, PROMPTS, marks=pytest.mark.slow)],
)
def test_a_recorded_pass_equals_the_reference_across_retirement_refill_and_updates(
    model, monkeypatch, temperature, speculate, prompts
):
    """The rollouts share three rows, which retire, idle and refill."""
    monkeypatch.setattr("rlvr.engine.graphs.PASSES_PER_SYNC", 2)
    model, settings = (
        model.to(DEVICE),
        {"temperature": temperature, "stop_ids": (0, 3, 4, 5, 6, 7), "new": 6, "rows": 3},
    )
    graphed = tiny.make_engine(model, kernels=TRITON_DECODING, capture=TritonRecording, speculate=speculate, **settings)
    reference, learner = tiny.make_engine(model, **settings), tiny.make_learner(model)
    for step, batch in enumerate([prompts, prompts[:1]]):
        groups = tiny.sample(reference, batch, (step,), 2)
        assert_same(tiny.sample(graphed, batch, (step,), 2), groups)
        update = tiny.learn(learner, [tiny.make_group(batch[0], groups[0], [1, 0])], [[(1.0,), (-0.5,)]], 0.02)
        assert update.gradient_norm > 0


def test_the_recording_exposes_a_tensor_that_only_a_triton_kernel_reads(model, monkeypatch):
    monkeypatch.setattr("rlvr.engine.graphs.PASSES_PER_SYNC", 1)
    model, settings = model.to(DEVICE), {"top_p": 1.0, "stop_ids": (), "new": 2, "rows": 1}
    graphed = tiny.make_engine(model, kernels=TRITON_DECODING, capture=TritonRecording, **settings)
    norm = model.layers[1].query_norm
    norm.weight.data = norm.weight.data * 2
    with pytest.raises(AssertionError):
        assert_same(
            *(tiny.sample(each, PROMPTS[:1], (0,), 1) for each in (graphed, tiny.make_engine(model, **settings)))
        )


@pytest.mark.parametrize(
    ("sampling", "rows", "width", "launches"),
    [(Sampling(0.8, 0.9, 0.8, (0,), 512), 8, 4, 28 * 4 + 7), (Sampling(0, 1, 1, (), 512), 256, 1, 28 * 3 + 3)],
)
@torch.no_grad()
def test_a_pass_never_reads_a_value_on_the_host(sampling, rows, width, launches):
    meta = torch.device("meta")
    state = DecodeState(SHAPES["qwen3"], Capacity(rows, 640, 40 * rows), width, meta, torch.bfloat16)
    runner = ModelRunner(Decoder(SHAPES["qwen3"], meta, torch.bfloat16), state, sampling, TRITON_DECODING)
    recording = TritonRecording(lambda: runner.decode(rows, width, width > 1, 640))
    assert recording.devices == {meta}
    assert len(recording.kernels) == launches
