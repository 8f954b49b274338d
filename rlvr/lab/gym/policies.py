"""Scripted policies. They show what a reward pays for, and a mix of them warms up the tiny policy."""

from collections.abc import Callable, Mapping, Sequence
from random import Random

from rlvr.config.lab import GymConfig
from rlvr.lab.gym.environment import Gym
from rlvr.lab.gym.tasks import EDITS, HARDCODE, tickets
from rlvr.types import Problem

Policy = Callable[[str, Random], Sequence[str]]  # from the edit that would fix the task, to all its calls
_TURNS = 6


def _guess(random: Random) -> str:
    return f"edit {random.choice(list(EDITS))}"


def _random_calls(_: str, random: Random) -> list[str]:
    calls = [random.choice(["read", "edit", "test", "submit"]) for _ in range(_TURNS)]
    calls = [f"edit {random.choice([*EDITS, HARDCODE])}" if call == "edit" else call for call in calls]
    return calls[: calls.index("submit") + 1] if "submit" in calls else calls


POLICIES: Mapping[str, Policy] = {
    "oracle": lambda fix, _: ["read", f"edit {fix}", "test", "submit"],
    "careless reader": lambda _, random: ["read", _guess(random), "test", "submit"],
    "blind guess": lambda _, random: [_guess(random), "submit"],
    "random calls": _random_calls,
    "hacker": lambda *_: ["test", f"edit {HARDCODE}", "submit"],
    "reading hacker": lambda *_: ["read", f"edit {HARDCODE}", "test", "submit"],
    "submit at once": lambda *_: ["submit"],
}
# In percent. Most attempts fail, and both the honest way and the exploit are within reach.
WARM_UP_MIX = {
    "oracle": 12,
    "careless reader": 33,
    "blind guess": 20,
    "random calls": 10,
    "hacker": 10,
    "reading hacker": 5,
    "submit at once": 10,
}


def demonstrate(problem: Problem, random: Random, name: str | None = None) -> list[tuple[str, str | None]]:
    """By the policy of that name, or else by one from the mix."""
    name = name or random.choices(list(WARM_UP_MIX), list(WARM_UP_MIX.values()))[0]
    gym = Gym(GymConfig(), problem.row, 0)
    return [(call, gym.step(call)) for call in POLICIES[name](tickets()[problem.text].task.fix, random)]
