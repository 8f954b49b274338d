"""What a CUDA graph demands of the decode step, checked without a GPU."""

import weakref
from contextlib import contextmanager
from dataclasses import replace
from unittest.mock import MagicMock

import pytest
import torch

from rlvr.engine.cache import Capacity
from rlvr.engine.graphs import CudaCapture
from rlvr.engine.runner import ModelRunner
from rlvr.engine.sampling import Sampling
from rlvr.engine.state import DecodeState
from rlvr.errors import UserError
from rlvr.kernels.reference.decoding import REFERENCE_DECODING
from rlvr.models.decoder import Decoder
from tests import tiny
from tests.engine.recording import Recording, assert_same
from tests.shapes import QWEN3

PROMPTS = [[5, 6, 7], [8], list(range(3, 30)), [9, 9], [4, 5, 6, 7, 8]]
OPTIONS = {"stop_ids": (0, 3), "rows": 7, "new": 14}


@pytest.fixture(autouse=True)
def few_idle_passes(monkeypatch):
    monkeypatch.setattr("rlvr.engine.graphs.PASSES_PER_SYNC", 3)
    monkeypatch.setattr("rlvr.engine.graphs.FEWEST_ROWS", 2)


def compare_across_an_update(model, capture, **options):
    """Twenty rollouts share seven rows, so rows retire and refill, and every bucket is used."""
    graphed = tiny.make_engine(model, capture=capture, **OPTIONS, **options)
    eager, learner = tiny.make_engine(model, **OPTIONS, **options), tiny.make_learner(model)
    for step, prompts in enumerate([PROMPTS, PROMPTS[:1]]):
        groups = tiny.sample(eager, prompts, (step,))
        assert_same(tiny.sample(graphed, prompts, (step,)), groups)
        update = tiny.learn(
            learner, [tiny.make_group(prompts[0], groups[0], [1, 0, 0, 0])], [[(1.0,), *[(-1.0,)] * 3]], 0.02
        )
        assert update.gradient_norm > 0


@pytest.mark.parametrize(
    "options", [{"top_p": 0.6, "speculate": 3}, {"top_p": 1.0}, {"temperature": 0.0, "speculate": "auto"}]
)
def test_a_recorded_step_equals_eager_across_retirement_refill_and_updates(model, monkeypatch, options):
    monkeypatch.setattr("rlvr.kernels.reference.draw.rounds_for", lambda _: 1)  # so that top-p rejects many draws
    compare_across_an_update(model, Recording, **options)


def test_a_recorded_step_follows_bfloat16_weights_cast_back_from_their_masters(model_folder):
    model = tiny.load(model_folder, torch.bfloat16)
    graphed, learner = tiny.make_engine(model, capture=Recording, **OPTIONS), tiny.make_learner(model)
    for step in range(2):
        (group,) = tiny.sample(graphed, PROMPTS[:1], (step,))
        update = tiny.learn(
            learner, [tiny.make_group(PROMPTS[0], group, [1, 0, 0, 0])], [[(1.0,), *[(-1.0,)] * 3]], 0.05
        )
        assert update.logprob_gap < 0.03


def test_the_recording_exposes_a_rebound_tensor(model):
    graphed, eager = tiny.make_engine(model, capture=Recording, **OPTIONS), tiny.make_engine(model, **OPTIONS)
    model.norm.weight.data = model.norm.weight.data * 2
    with pytest.raises(AssertionError):
        assert_same(tiny.sample(graphed, PROMPTS, (0,)), tiny.sample(eager, PROMPTS, (0,)))


@pytest.mark.parametrize(
    "sampling", [Sampling(0.8, 0.9, 0.8, (0,), 9), Sampling(0.8, 1, 1, (), 9, top_k=5), Sampling(0, 1, 1, (0, 1), 9)]
)
def test_the_step_never_reads_a_value_on_the_host(sampling):
    """The meta device has no values, so any such read raises. The widths are Qwen3-0.6B's."""
    spec = replace(QWEN3, layers=2)
    meta = torch.device("meta")
    state = DecodeState(spec, Capacity(8, 640, 320), 4, meta, torch.bfloat16)
    runner = ModelRunner(Decoder(spec, meta, torch.bfloat16), state, sampling, REFERENCE_DECODING)
    with torch.no_grad():
        recording = Recording(lambda: (runner.decode(8, 1, False, 640), runner.decode(8, 4, True, 640)))
    assert recording.devices == {meta}


def test_a_failed_capture_names_its_first_cause_and_the_switch(monkeypatch):
    @contextmanager
    def graph(*_, **__):
        try:
            yield
        finally:
            raise RuntimeError("operation failed due to a previous error during capture")

    monkeypatch.setattr(torch, "cuda", MagicMock(graph=graph))
    step = MagicMock(side_effect=[None, RuntimeError("operation not permitted when stream is capturing")])
    with pytest.raises(UserError, match=r"not permitted when stream is capturing\. Set rollout.cuda_graphs=false"):
        CudaCapture(MagicMock())(step)


def test_graphs_that_only_a_cycle_holds_are_destroyed_before_any_capture(monkeypatch):
    monkeypatch.setattr(torch, "cuda", MagicMock())
    stream, stale = MagicMock(), Recording(lambda: None)
    stale.cycle, stale = stale, weakref.ref(stale)
    CudaCapture(stream)
    assert not stale()
