"""How much better each rollout did than the rest of its group."""

from collections.abc import Sequence
from itertools import islice
from typing import Literal

import torch
from torch import Tensor

from rlvr.algo.returns import Returns

Scale = Literal["group", "batch", "none"]
Advantage = tuple[float, ...]  # of a rollout: one for all its tokens, or one for each turn


def group_advantages(rewards: Tensor, scale: Scale = "group", eps: float = 1e-4) -> Tensor:
    """Rewards [groups, group_size] less their group's mean, in sample standard deviations of the group or the batch."""
    advantages = rewards - rewards.mean(dim=1, keepdim=True)
    if scale != "none":
        advantages /= rewards.std(dim=1 if scale == "group" else None, keepdim=True) + eps
    # The mean of equal numbers can miss them by a rounding error, so equality is tested, not inferred.
    varies = rewards.amax(dim=1, keepdim=True) > rewards.amin(dim=1, keepdim=True)
    return advantages.where(varies, 0.0)


def step_advantages(returns: Sequence[Returns], scale: Scale) -> list[list[Advantage]]:
    """By group and rollout. Each turn of a group is standardised as a group of its own."""
    if not returns:
        return []
    rows = torch.tensor([row for each in returns for row in each], dtype=torch.float64)
    standardised = iter(group_advantages(rows, scale).tolist())
    return [list(zip(*islice(standardised, len(each)), strict=True)) for each in returns]
