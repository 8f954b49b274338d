import math

import torch

from rlvr.algo.advantages import group_advantages
from rlvr.lab.control import shuffled_advantages


def coin_flips(groups):
    return torch.randint(2, (groups, 8), generator=torch.Generator().manual_seed(0)).double()


def test_each_group_keeps_its_advantages_and_an_unscored_rollout_gets_none():
    rewards = coin_flips(50)
    rewards[::2, 3], rewards[1] = math.nan, math.nan
    shuffled = shuffled_advantages(rewards)
    torch.testing.assert_close(shuffled.sort().values, group_advantages(rewards).sort().values)
    assert not shuffled[rewards.isnan()].any()
    assert torch.equal(shuffled, shuffled_advantages(rewards))


def test_a_right_answer_neither_gains_nor_loses_on_average():
    rewards = coin_flips(2000)
    assert group_advantages(rewards)[rewards == 1].mean() > 0.8
    assert abs(shuffled_advantages(rewards)[rewards == 1].mean()) < 0.03
