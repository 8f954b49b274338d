"""The whole sampler on the C kernels."""

import sys

import pytest
import torch

from rlvr.engine.c_runner import CRunner
from rlvr.engine.cache import CacheShape
from rlvr.engine.parity import c_differences
from rlvr.engine.sampling import Sampling
from rlvr.engine.scheduler import Engine
from rlvr.errors import UserError
from tests import tiny
from tests.engine.recording import assert_same
from tests.shapes import SHAPES

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the C kernels are for Linux")
PROMPTS = [[5, 6, 7], [8], list(range(3, 30))]


@pytest.mark.parametrize("shape", ["qwen3", "odd"])
def test_the_step_agrees_with_its_reference_and_reads_no_unused_cache(shape):
    assert [each for each in c_differences(SHAPES[shape]) if not each.size < 5e-6] == []


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("qwen3", {}),
        ("qwen2", {"head_dim": 16, "rope_parameters": {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0}}),
        ("llama", {"head_dim": 16, "attention_bias": True, "mlp_bias": True, "tie_word_embeddings": False}),
    ],
)
def test_log_probabilities_equal_those_of_transformers(tmp_path, family, changes):
    folder = tiny.write_model(tmp_path, family, **changes)
    sampling, reference = Sampling(0.8, 0.9, 0.8, ()), tiny.load_reference(folder)
    engine = Engine(tiny.load(folder), sampling, 2, CacheShape(6, 3, 27, 40), runner=CRunner)
    for prompt, group in zip(PROMPTS, tiny.sample(engine, PROMPTS, (0,)), strict=True):
        for each in group:
            expected = tiny.reference_logprobs(reference, prompt, each.ids, 0.8)
            assert each.logprobs == pytest.approx(expected.tolist(), abs=2e-5)


@pytest.mark.parametrize(("temperature", "threads"), [(0.8, 1), (0.8, 2), (0.0, 1)])
def test_it_draws_the_references_tokens_across_retirement_refill_and_updates(model, monkeypatch, temperature, threads):
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    settings = model, Sampling(temperature, 0.9, 1.0, (0, 3, 4)), 8, CacheShape(21, 4, 27, 12)
    native, reference = Engine(*settings, runner=CRunner), Engine(*settings)
    learner, advantages = tiny.make_learner(model), [(1.0,)] + [(-0.5,)] * 7
    for step in range(2):
        groups = tiny.sample(reference, PROMPTS * 2, (step,))
        assert_same(tiny.sample(native, PROMPTS * 2, (step,)), groups)
        assert (
            tiny.learn(
                learner, [tiny.make_group(PROMPTS[0], groups[0], [1] + [0] * 7)], [advantages], 0.02
            ).gradient_norm
            > 0
        )


@pytest.mark.parametrize("damaged", ["qkv", "gate_up"])
@torch.no_grad()
def test_nan_in_a_decode_step_is_reported(model, monkeypatch, damaged):
    engine = Engine(model, Sampling(0.8, 0.9, 0.8, ()), 1, CacheShape(1, 1, 3, 3), runner=CRunner)
    prefill = CRunner.prefill

    def prefill_and_damage(*arguments):
        prefill(*arguments)
        getattr(model.layers[1], damaged).weight[0, 0] = torch.nan

    monkeypatch.setattr(CRunner, "prefill", prefill_and_damage)
    with pytest.raises(UserError, match="not finite"):
        tiny.sample(engine, PROMPTS[:1], (0,))
