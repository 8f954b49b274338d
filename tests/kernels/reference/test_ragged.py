import pytest
import torch

from rlvr.kernels.reference.ragged import RaggedAttention
from tests.kernels.attention import assert_follows_the_formula, random_lengths


@pytest.mark.parametrize("seed", range(6))
def test_outputs_and_gradients_follow_the_formula(seed):
    assert_follows_the_formula(RaggedAttention, random_lengths(seed), (4, 2, 16), "cpu", torch.float32)


def test_prompts_with_no_completion_follow_the_formula():
    assert_follows_the_formula(RaggedAttention, [[5], [1, 0], [9]], (4, 2, 16), "cpu", torch.float32)
