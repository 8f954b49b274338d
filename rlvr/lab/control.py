"""A control for any experiment: `loss.advantages=rlvr.lab.control.shuffled_advantages`."""

import random

import torch
from torch import Tensor

from rlvr.algo.advantages import group_advantages


def shuffled_advantages(rewards: Tensor) -> Tensor:
    """GRPO's advantages, after the rewards [groups, group_size] are dealt out again at random within each group.

    The same groups are trained on, with advantages of the same sizes, but a right answer gains nothing on average.
    """
    stream = random.Random(str(rewards.tolist()))  # so that a resume and the audit deal the same way
    shuffled = rewards.clone()
    for group in shuffled:
        scored = ~group.isnan()
        group[scored] = torch.tensor(stream.sample(group[scored].tolist(), int(scored.sum())), dtype=group.dtype)
    return group_advantages(shuffled)
