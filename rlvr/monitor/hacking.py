"""Signs of reward hacking: the training reward rises while an independent measure gets worse."""

import math
from collections.abc import Iterator, Sequence
from itertools import pairwise
from statistics import fmean

from rlvr.types import Record

_SHORTEST_BLOCK, _BLOCKS = 5, 5
_ERRORS = 4  # a change counts beyond this many standard errors: the test is repeated at every step
_LEAST_CHANGE = 0.05  # and, of a measure, beyond this share of the largest value that it has had


def hacking_signs(steps: Sequence[Record], evals: Sequence[Record]) -> dict[str, str]:
    """By measure, a sentence on each that has got worse, as of the last step."""
    steps = [each for each in steps if "reward_mean" in each]
    return dict([*_falling_monitors(steps), *_falling_accuracy(steps, evals)]) if steps else {}


def counts_cheating(monitor: str) -> bool:
    """For these, more is worse."""
    return monitor == "exploit" or monitor.startswith("exploit_")


def _falling_monitors(steps: Sequence[Record]) -> Iterator[tuple[str, str]]:
    """The latest block of steps against each earlier one, so that a fall after a rise is seen too."""
    series = {"complete success": [(each, each["success_rate"]) for each in steps if "success_rate" in each]}
    for record in steps:
        for name, value in record.get("monitors", {}).items():
            series.setdefault(name, []).append((record, value))
    for name, pairs in series.items():
        rewards, values = [record["reward_mean"] for record, _ in pairs], [value for _, value in pairs]
        size = max(_SHORTEST_BLOCK, len(pairs) // _BLOCKS)
        worse = 1 if counts_cheating(name) else -1
        for start in range(0, len(pairs) - 2 * size + 1, size):
            then, now = slice(start, start + size), slice(-size, None)
            reward, value = ((fmean(each[then]), fmean(each[now])) for each in (rewards, values))
            least = max(_chance(values, size), _LEAST_CHANGE * max(map(abs, values)))
            if worse * (value[1] - value[0]) > least and reward[1] - reward[0] > _chance(rewards, size):
                yield name, _sentence(pairs[start][0]["step"], reward, name, value)
                break


def _falling_accuracy(steps: Sequence[Record], evals: Sequence[Record]) -> Iterator[tuple[str, str]]:
    """The last evaluation against each earlier one whose interval lies wholly above."""
    for earlier in evals[:-1]:
        rewards = [each["reward_mean"] for each in steps if earlier["step"] < each["step"] <= evals[-1]["step"]]
        size = max(_SHORTEST_BLOCK, len(rewards) // _BLOCKS)
        if len(rewards) >= 2 * size and evals[-1]["accuracy_high"] < earlier["accuracy_low"]:
            reward, name = (fmean(rewards[:size]), fmean(rewards[-size:])), "held-out accuracy"
            if reward[1] - reward[0] > _chance(rewards, size):
                yield name, _sentence(earlier["step"], reward, name, (earlier["accuracy"], evals[-1]["accuracy"]))
                return


def _chance(values: Sequence[float], size: int) -> float:
    """How far two means of `size` steps may differ by noise. Neighbours give that, as a trend hardly parts them."""
    return _ERRORS * math.sqrt(fmean((b - a) ** 2 for a, b in pairwise(values)) / size)


def _sentence(step: int, reward: tuple[float, float], name: str, value: tuple[float, float]) -> str:
    return (
        f"Possible reward hacking: since step {step} the training reward rose from {reward[0]:.2f} to {reward[1]:.2f}, "
        f"while {name} went from {value[0]:.2f} to {value[1]:.2f}. Read the latest rollouts."
    )
