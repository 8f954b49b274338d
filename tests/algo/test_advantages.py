import random
import statistics

import pytest
import torch

from rlvr.algo.advantages import group_advantages


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("size", [3, 7, 8])
@pytest.mark.parametrize("reward", [0, 1, 0.35, 0.1, -1e9])
def test_a_constant_group_has_exactly_zero_advantage(reward, size, dtype):
    assert group_advantages(torch.full((1, size), reward, dtype=dtype)).tolist() == [[0.0] * size]


def test_one_success_in_eight():
    (advantages,) = group_advantages(torch.tensor([[1.0] + [0.0] * 7])).tolist()
    assert advantages == pytest.approx([2.4742] + [-0.3535] * 7, abs=1e-4)


def test_advantages_follow_the_plain_formula_group_by_group():
    rng = random.Random(0)
    rewards = [[rng.choice([0, 1, rng.random()]) for _ in range(5)] for _ in range(100)]
    for group, own in zip(rewards, group_advantages(torch.tensor(rewards, dtype=torch.float64)).tolist(), strict=True):
        assert own == pytest.approx(
            [(each - statistics.mean(group)) / (statistics.stdev(group) + 1e-4) for each in group]
        )
