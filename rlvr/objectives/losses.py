"""Policy-gradient losses over one micro-batch of tokens."""

from torch import Tensor


def reinforce(logprobs: Tensor, advantages: Tensor, rollouts: int) -> Tensor:
    """Minus the mean over rollouts of advantage times summed log-probability; inputs are [tokens].

    `rollouts` counts the whole step, dropped ones included, so micro-batch losses simply add up.
    """
    return -(advantages * logprobs).sum() / rollouts
