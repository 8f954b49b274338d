"""Random weights of Qwen3-0.6B's full shape. This takes about 14 GB of memory, and 9 GB in the temporary folder."""

import pytest
import torch

import rlvr
from rlvr.models.policies import NativePolicy
from rlvr.types import Completion, TrainSample
from tests import tiny
from tests.shapes import QWEN3, write_random_model

pytestmark = pytest.mark.slow
TOKENS = 151_669  # the output rows above have no token


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_random_model(tmp_path_factory.mktemp("qwen3"), QWEN3, tokens=TOKENS)


@torch.no_grad()
def test_log_probabilities_equal_those_of_transformers(folder):
    ids = torch.randint(TOKENS, (48,), generator=torch.Generator().manual_seed(0))
    logits = tiny.load_reference(folder)(ids[None]).logits[0, 15:-1, :TOKENS]
    expected = logits.log_softmax(-1).gather(1, ids[16:, None])[:, 0]
    sample = TrainSample.imitating(tuple(ids[:16].tolist()), Completion(tuple(ids[16:].tolist()), (), (), False))
    logprobs, _ = NativePolicy(None, tiny.load(folder)).logprobs([[sample]], 1.0)
    torch.testing.assert_close(logprobs, expected, atol=1e-4, rtol=0)


def test_two_short_steps_have_a_gradient_and_the_samplers_log_probabilities(folder):
    def ends_in_an_even_digit(response, task):
        return response.endswith(tuple("02468"))

    settings = {"prompt": "plain", "rollout.max_new_tokens": 16, "train.steps": 2, "wandb.mode": "disabled"}
    run = rlvr.train(model=folder, data=folder / "problems.jsonl", rewards=ends_in_an_even_digit, settings=settings)
    assert any(step["gradient_norm"] for step in run.metrics)
    assert not any(step["logprob_gap_alarm"] for step in run.metrics)
