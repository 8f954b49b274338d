"""How much better each rollout did than the rest of its group."""

from torch import Tensor


def group_advantages(rewards: Tensor, eps: float = 1e-4) -> Tensor:
    """Rewards [groups, group_size] as distances from their group's mean, in sample standard deviations."""
    spread, mean = rewards.std(dim=1, keepdim=True), rewards.mean(dim=1, keepdim=True)
    # The mean of equal numbers can miss them by a rounding error, so equality is tested, not inferred.
    varies = rewards.amax(dim=1, keepdim=True) > rewards.amin(dim=1, keepdim=True)
    return ((rewards - mean) / (spread + eps)).where(varies, 0.0)
