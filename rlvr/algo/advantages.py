"""From rewards to returns, and from returns to how much better each rollout did than the rest of its group.

A return is NaN where no reward applied. Such a rollout is no part of any baseline, and its advantage is 0.
"""

import math
from collections.abc import Callable, Sequence
from itertools import islice
from typing import Literal

import torch
from torch import Tensor

from rlvr.config.training import EnvConfig, ReturnsConfig
from rlvr.types import Advantage, Episode, Group, Rollout

Returns = list[tuple[float, ...]]  # of a group: [turns][rollouts], with one row unless advantages are by turn
AdvantageFunction = Callable[[Tensor], Tensor]  # [groups, group_size] to the same


def group_advantages(
    rewards: Tensor,
    scale: Literal["group", "batch", "none"] = "group",
    baseline: Literal["mean", "leave_one_out"] = "mean",
    eps: float = 1e-4,
) -> Tensor:
    """Rewards [groups, group_size] less their baseline, in sample standard deviations of the group or the batch."""
    scored = ~rewards.isnan()
    filled = rewards.where(scored, rewards.nanmean(dim=1, keepdim=True))
    advantages = filled - filled.mean(dim=1, keepdim=True)
    if baseline == "leave_one_out":  # r less the mean of the n - 1 others is n / (n - 1) times r less the mean of all
        count = scored.sum(dim=1, keepdim=True, dtype=rewards.dtype)
        advantages *= count / (count - 1)
    if scale != "none":
        advantages /= _std(rewards, dim=1 if scale == "group" else None) + eps
    # The mean of equal numbers can miss them by a rounding error, so equality is tested, not inferred.
    varies = rewards.where(scored, -math.inf).amax(dim=1) > rewards.where(scored, math.inf).amin(dim=1)
    return advantages.where(scored & varies[:, None], 0.0)


def step_advantages(returns: Sequence[Returns], function: AdvantageFunction) -> list[list[Advantage]]:
    """By group and rollout. Each turn of a group is a row of its own."""
    if not returns:
        return []
    rows = torch.tensor([row for group in returns for row in group], dtype=torch.float64)
    advantages = iter(function(rows).tolist())
    return [list(zip(*islice(advantages, len(group)), strict=True)) for group in returns]


def is_mixed(returns: Returns) -> bool:
    """Whether the group carries signal."""
    return any(len({value for value in row if not math.isnan(value)}) > 1 for row in returns)


def group_returns(group: Group, config: ReturnsConfig) -> Returns:
    """A finished episode keeps its last return, so that every turn has the whole group for its baseline."""
    by_rollout = [_returns(rollout, config) for rollout in group.rollouts]
    turns = range(max(map(len, by_rollout)))
    return [tuple(returns[min(turn, len(returns) - 1)] for returns in by_rollout) for turn in turns]


def turn_returns(episode: Episode, total: float, config: EnvConfig, weight: float = 1.0) -> list[float]:
    """From each turn on. `total` is the episode's reward; what its turns did not pay of that comes with the last.

    `weight` is that of the environment's reward in the total.

    Shaping adds discount * potential(next) - potential(now) to each turn. The potential at the end is 0, whatever the
    environment would say, so these terms telescope to -potential(now). They are summed so, which leaves no rounding.
    """
    rewards = [weight * turn.reward for turn in episode.turns[:-1]]
    returns, ahead = [], 0.0
    for reward in reversed([*rewards, total - sum(rewards)]):
        returns.append(ahead := reward + config.discount * ahead)
    returns.reverse()
    if config.discount == 1:
        returns[0] = total  # equal totals must stay equal, in whatever parts they came
    return [value - config.shaping * turn.potential for value, turn in zip(returns, episode.turns, strict=True)]


def _returns(rollout: Rollout, config: ReturnsConfig) -> list[float]:
    if not rollout.verdict.applies:
        return [math.nan]
    total = rollout.verdict.reward - config.truncation_penalty * rollout.completion.truncated
    if rollout.episode is None:
        return [total]
    returns = turn_returns(rollout.episode, total, config.env, config.environment_weight)
    return returns if config.env.advantages == "turn" else returns[:1]


def _std(values: Tensor, dim: int | None) -> Tensor:
    """Of those that are not NaN. Their mean stands in for the others, and adds nothing to the sum of squares."""
    known = ~values.isnan()
    filled = values.where(known, values.nanmean(dim=dim, keepdim=True))
    count, size = known.sum(dim=dim, keepdim=True, dtype=values.dtype), values.shape[dim] if dim else values.numel()
    return filled.std(dim=dim, keepdim=True) * ((size - 1) / (count - 1)).sqrt()
