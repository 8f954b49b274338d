"""The whole sampler on the C kernels."""

import sys

import pytest
import torch

from rlvr.engine.parity import c_differences
from rlvr.errors import UserError
from rlvr.kernels.cpu.decoding import c_decoding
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
    model, reference = tiny.load(folder), tiny.load_reference(folder)
    engine = tiny.make_engine(model, stop_ids=(), new=40, kernels=c_decoding(model.spec.head_dim), speculate=2)
    for prompt, group in zip(PROMPTS, tiny.sample(engine, PROMPTS, (0,), 2), strict=True):
        for each in group:
            expected = tiny.reference_logprobs(reference, prompt, each.ids, 0.8)
            assert each.logprobs == pytest.approx(expected.tolist(), abs=2e-5)


@pytest.mark.parametrize(("temperature", "threads"), [(0.8, 1), (0.8, 2), (0.0, 1)])
def test_it_draws_the_references_tokens_across_retirement_refill_and_updates(model, monkeypatch, temperature, threads):
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    settings = {"temperature": temperature, "stop_ids": (0, 3, 4), "rows": 21}
    native = tiny.make_engine(model, kernels=c_decoding(16), speculate=3, **settings)
    reference = tiny.make_engine(model, **settings)
    learner, advantages = tiny.make_learner(model), [(1.0,)] + [(-0.5,)] * 7
    for step in range(2):
        groups = tiny.sample(reference, PROMPTS * 2, (step,), 8)
        assert_same(tiny.sample(native, PROMPTS * 2, (step,), 8), groups)
        assert (
            tiny.learn(
                learner, [tiny.make_group(PROMPTS[0], groups[0], [1] + [0] * 7)], [advantages], 0.02
            ).gradient_norm
            > 0
        )


def test_drafts_the_pools_size_and_the_other_rows_change_no_bit(model):
    def sample(**options):
        return tiny.sample(tiny.make_engine(model, 0.5, new=30, kernels=c_decoding(16), **options), PROMPTS, (0,), 8)

    assert sample() == sample(speculate=5, rows=24) == sample(speculate="auto", block_size=4, blocks=24)


@pytest.mark.parametrize("damaged", ["qkv", "gate_up"])
@torch.no_grad()
def test_nan_in_a_layer_is_reported(model, damaged):
    getattr(model.layers[1], damaged).weight[0, 0] = torch.nan
    with pytest.raises(UserError, match="not finite"):
        tiny.sample(tiny.make_engine(model, kernels=c_decoding(16)), PROMPTS[:1], (0,))
