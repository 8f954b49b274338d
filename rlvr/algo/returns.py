"""What advantages are taken of: a rollout's reward, less any penalty, and in an episode discounted and shaped."""

from rlvr.config import Config
from rlvr.config.training import EnvConfig
from rlvr.types import Episode, Group, Rollout

Returns = list[tuple[float, ...]]  # [turns][rollouts]; one row, unless advantages are by turn


def group_returns(group: Group, config: Config) -> Returns:
    """A finished episode keeps its last return, so that every turn has the whole group for its baseline."""
    own = [_returns(rollout, config) for rollout in group.rollouts]
    return [tuple(each[min(turn, len(each) - 1)] for each in own) for turn in range(max(map(len, own)))]


def is_mixed(returns: Returns) -> bool:
    return any(max(row) > min(row) for row in returns)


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


def _returns(rollout: Rollout, config: Config) -> list[float]:
    total = rollout.verdict.reward - config.loss.truncation_penalty * rollout.completion.truncated
    if rollout.episode is None:
        return [total]
    returns = turn_returns(rollout.episode, total, config.env, config.reward.environment_weight)
    return returns if config.env.advantages == "turn" else returns[:1]
