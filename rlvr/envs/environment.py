"""Multi-turn environments: the protocol that users implement, and the checked way in which the loop plays one."""

import copy
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Protocol

from rlvr.concurrency import Dispatcher, Job
from rlvr.errors import UserError, excerpt
from rlvr.types import Episode, Problem, Turn, Verdict
from rlvr.user_code import Call, UserFunction

MAX_OBSERVATION_CHARACTERS = 250_000  # each is logged for every episode


class Environment(Protocol):
    """One episode, made as `Environment(task, seed)`. The task is the data row, whose problem is the prompt.

    Randomness must come from the seed, or the run can be neither resumed exactly nor audited. For `env.shaping`, add a
    method `potential() -> float` that values the present state. Each method may be `async`.
    """

    def step(self, action: str) -> str | tuple[str | None, float] | None:
        """What the model reads next, or None to end the episode; alone, or with a reward for this turn."""

    def score(self) -> float | Verdict:
        """Called once, when the episode has ended or reached a limit. The turns' rewards are added to it."""


@dataclass
class Play:
    """An episode under way."""

    environment: Any
    origin: str
    seed: int
    turns: list[Turn] = field(default_factory=list)


@dataclass(frozen=True)
class Environments:
    """Plays the episodes of one run, side by side. A turn waits for all of them, so no reply's timing matters."""

    name: str
    make: Callable[[Mapping[str, Any], int], Environment]
    contract: Mapping[str, Any]
    fault: Callable[[Problem], str | None] | None = None  # why a problem cannot be played, asked when the data loads
    shaped: bool = False  # whether potentials are read
    dispatcher: Dispatcher = field(default_factory=Dispatcher)

    def start(self, problems: Sequence[Problem], seeds: Sequence[int]) -> list[Play]:
        pairs = list(zip(problems, seeds, strict=True))
        made = self.dispatcher.run(
            [
                (
                    Call(self.name, f"{problem.origin}, at the start"),
                    partial(self.make, copy.deepcopy(problem.row), seed),
                )
                for problem, seed in pairs
            ]
        )
        return [Play(own, problem.origin, seed) for own, (problem, seed) in zip(made, pairs, strict=True)]

    def step(self, plays: Sequence[Play], actions: Sequence[str]) -> list[str | None]:
        """Each episode's observation, or None where it has ended."""
        moves = [
            (
                Call(self.name, f"{play.origin}, at turn {len(play.turns) + 1}, with the action {excerpt(text)}"),
                play,
                text,
            )
            for play, text in zip(plays, actions, strict=True)
        ]
        potentials = [0.0] * len(moves)
        if self.shaped:
            potentials = self.dispatcher.run([_job(call, play, "potential") for call, play, _ in moves])
        replies = self.dispatcher.run([_job(call, play, "step", action) for call, play, action in moves])
        for (call, play, action), potential, reply in zip(moves, potentials, replies, strict=True):
            observation, reward = reply if isinstance(reply, tuple) and len(reply) == 2 else (reply, 0.0)
            if not isinstance(observation, str | None):
                raise call.refusal(reply, "text or None, alone or with a reward")
            if len(observation or "") > MAX_OBSERVATION_CHARACTERS:
                raise call.refusal(observation, f"an observation of at most {MAX_OBSERVATION_CHARACTERS:,} characters")
            if isinstance(reward, bool):  # the habit of returning (observation, done) would be paid for
                raise call.refusal(
                    reply, "a number as the turn's reward, and None as the observation to end the episode"
                )
            play.turns.append(Turn(action, observation, call.number(reward), call.number(potential)))
        return [play.turns[-1].observation for play in plays]

    def finish(self, play: Play, then: Callable[[Episode, Verdict], object]) -> None:
        """Asks for the episode's score, and does not wait for it."""
        call = Call(self.name, f"{play.origin}, when it was scored")
        self.dispatcher.submit(_job(call, play, "score"), lambda score: then(*_ended(play, call.verdict(score))))

    def replay(self, problem: Problem, seed: int, actions: Iterable[str]) -> tuple[Episode, Verdict]:
        """One episode whose actions are known."""
        plays = self.start([problem], [seed])
        for action in actions:
            self.step(plays, [action])
        ends = []
        self.finish(plays[0], lambda *end: ends.append(end))
        with self.dispatcher.dropped_on_failure():
            self.dispatcher.wait()
        return ends[0]


def user_environments(code: UserFunction, shaped: bool) -> Environments:
    needed, make = ["step", "score", *["potential"] * shaped], code.function
    if isinstance(make, type) and (missing := [name for name in needed if not callable(getattr(make, name, None))]):
        raise UserError(f"env.name={code.name} has no method {missing[0]}. It needs {' and '.join(needed)}.")
    contract = {"name": "class", "path": code.path, "source_hash": code.source_hash}
    return Environments(code.name, make, contract, shaped=shaped)


def _ended(play: Play, verdict: Verdict) -> tuple[Episode, Verdict]:
    if any(rewards := [turn.reward for turn in play.turns]):  # these are no part of success
        verdict = replace(verdict, reward=round(math.fsum([verdict.reward, *rewards]), 12), success=verdict.right)
    return Episode(play.seed, tuple(play.turns)), verdict


def _job(call: Call, play: Play, method: str, *arguments: str) -> Job:
    return call, lambda: getattr(play.environment, method)(*arguments)
