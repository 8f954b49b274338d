"""Multi-turn environments: the protocol that users implement, and the checked way in which the loop plays one."""

import copy
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Protocol

from rlvr.errors import UserError, excerpt
from rlvr.types import Episode, Problem, Turn, Verdict
from rlvr.user_code import Call, import_callable, source_hash


class Environment(Protocol):
    """One episode, made as `Environment(task, seed)`. The task is the data row, whose problem is the prompt.

    Randomness must come from the seed, or the run can be neither resumed exactly nor audited. For `env.shaping`, add a
    method `potential() -> float` that values the present state.
    """

    def step(self, action: str) -> str | tuple[str | None, float] | None:
        """What the model reads next, or None to end the episode; alone, or with a reward for this turn."""

    def score(self) -> float | Verdict:
        """Called once, when the episode has ended or reached a limit. The turns' rewards are added to it."""


@dataclass(frozen=True)
class Environments:
    """Makes the episodes of one run."""

    name: str
    make: Callable[[Mapping[str, Any], int], Environment]
    contract: Mapping[str, Any]
    shaped: bool  # whether potentials are read
    fault: Callable[[Problem], str | None] | None = None  # why a problem cannot be played, asked when the data loads


def user_environments(path: str, shaped: bool) -> Environments:
    make = import_callable("env.name", path)
    needed = ["step", "score", *["potential"] * shaped]
    if isinstance(make, type) and (missing := [name for name in needed if not callable(getattr(make, name, None))]):
        raise UserError(f"env.name={path} has no method {missing[0]}. It needs {' and '.join(needed)}.")
    return Environments(path, make, {"name": "class", "path": path, "source_hash": source_hash(path, make)}, shaped)


class Play:
    """An episode under way."""

    def __init__(self, environments: Environments, problem: Problem, seed: int) -> None:
        self._environments, self._origin, self._seed = environments, problem.origin, seed
        self._turns: list[Turn] = []
        self._environment = self._call("at the start")(lambda: environments.make(copy.deepcopy(problem.row), seed))

    def step(self, action: str) -> str | None:
        call = self._call(f"at turn {len(self._turns) + 1}, with the action {excerpt(action)}")
        potential = call.number(call(lambda: self._environment.potential())) if self._environments.shaped else 0.0
        result = call(lambda: self._environment.step(action))
        observation, reward = result if isinstance(result, tuple) and len(result) == 2 else (result, 0.0)
        if not isinstance(observation, str | None):
            raise call.refusal(result, "text or None, alone or with a reward")
        if isinstance(reward, bool):  # the habit of returning (observation, done) would be paid for
            raise call.refusal(result, "a number as the turn's reward, and None as the observation to end the episode")
        self._turns.append(Turn(action, observation, call.number(reward), potential))
        return observation

    def finish(self) -> tuple[Episode, Verdict]:
        call = self._call("when it was scored")
        verdict = call.verdict(call(lambda: self._environment.score()))
        if any(rewards := [turn.reward for turn in self._turns]):  # these are no part of success
            verdict = replace(verdict, reward=round(math.fsum([verdict.reward, *rewards]), 12), success=verdict.right)
        return Episode(self._seed, tuple(self._turns)), verdict

    def _call(self, moment: str) -> Call:
        return Call(self._environments.name, f"{self._origin}, {moment}")
