import pytest
import torch

from rlvr.kernels.reference.ragged import RaggedAttention
from tests.engine.test_footprint import Meter
from tests.kernels.attention import assert_follows_the_formula, random_lengths


@pytest.mark.parametrize(("seed", "scores"), [(0, 2**18), (1, 2**18), (2, 2**18), (3, 2000), (4, 2000), (5, 100)])
def test_outputs_and_gradients_follow_the_formula(monkeypatch, seed, scores):
    monkeypatch.setattr("rlvr.kernels.reference.ragged.TILE_SCORES", scores)
    assert_follows_the_formula(RaggedAttention, random_lengths(seed), (4, 2, 16), "cpu", torch.float32)


def test_prompts_with_no_completion_follow_the_formula():
    assert_follows_the_formula(RaggedAttention, [[5], [1, 0], [9]], (4, 2, 16), "cpu", torch.float32)


def test_memory_does_not_grow_with_the_completions_that_share_a_long_prompt():
    def peak(completions):
        heads = [torch.randn(100 + completions, 1, 256, requires_grad=True) for _ in range(3)]
        with Meter() as meter:
            RaggedAttention([[100] + [1] * completions], torch.device("cpu"))(*heads).sum().backward()
        return meter.peak

    assert peak(16) < 1.2 * peak(1)
