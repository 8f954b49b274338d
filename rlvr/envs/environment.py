"""Multi-turn environments: the protocol that users implement, and the checked way in which the loop plays one."""

import copy
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Protocol

from rlvr.concurrency import Dispatcher, Job
from rlvr.envs.tools import Toolbox
from rlvr.errors import UserError, excerpt
from rlvr.types import Episode, Message, Problem, ToolCall, Turn, Verdict
from rlvr.user_code import Call, UserFunction

MAX_OBSERVATION_CHARACTERS = 250_000  # each is logged for every episode
_MESSAGE_KEYS = {"role", "content", "name", "tool_call_id"}

Observation = str | Message | Sequence[Message] | None


class Environment(Protocol):
    """One episode, made as `Environment(task, seed)`. The task is the data row, whose problem is the prompt.

    Randomness must come from the seed, or the run can be neither resumed exactly nor audited. For `env.shaping`, add a
    method `potential() -> float` that values the present state. Each method may be `async`.
    """

    def step(self, action: str) -> Observation | tuple[Observation, float]:
        """What the model reads next, or None to end the episode; alone, or with a reward for this turn.

        It is text, or a message such as `{"role": "tool", "content": "4"}`, or a list of messages.
        """

    def score(self) -> float | Verdict:
        """Called once, when the episode has ended or reached a limit. The turns' rewards are added to it."""


class _NoEnvironment:
    """With tools alone, an action that calls none of them ends the episode."""

    def __init__(self, task: Mapping[str, Any], seed: int) -> None:
        pass

    def step(self, action: str) -> None:
        return None

    def score(self) -> float:
        return 0.0


@dataclass(frozen=True)
class Action:
    text: str
    calls: tuple[ToolCall, ...] = ()
    in_reasoning: bool | None = None  # as in a `Turn`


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
    tools: Toolbox | None = None  # they answer an action that calls them, and the environment any other

    def start(self, problems: Sequence[Problem], seeds: Sequence[int]) -> list[Play]:
        def job(problem: Problem, seed: int) -> Job:
            call = Call(self.name, f"{problem.origin}, at the start")
            return call, partial(self.make, copy.deepcopy(problem.row), seed)

        pairs = list(zip(problems, seeds, strict=True))
        made = self.dispatcher.run([job(*pair) for pair in pairs])
        return [
            Play(environment, problem.origin, seed) for environment, (problem, seed) in zip(made, pairs, strict=True)
        ]

    def step(self, plays: Sequence[Play], actions: Sequence[Action], last: bool = False) -> None:
        """Adds a turn to each episode. In the `last` turn no tool is run, since the model could not read its result."""
        moves = [
            (f"{play.origin}, at turn {len(play.turns) + 1}, with the action {excerpt(action.text)}", play, action)
            for play, action in zip(plays, actions, strict=True)
        ]
        potentials = [0.0] * len(moves)
        if self.shaped:
            potentials = self.dispatcher.run(
                [_job(Call(self.name, case), play, "potential") for case, play, _ in moves]
            )

        def jobs(case: str, play: Play, action: Action) -> list[Job]:
            if self.tools and action.calls:
                return [] if last else [self.tools.job(call, case) for call in action.calls]
            return [_job(Call(self.name, case), play, "step", action.text)]

        replies = iter(self.dispatcher.run([job for move in moves for job in jobs(*move)]))
        for (case, play, action), potential in zip(moves, potentials, strict=True):
            call = Call(self.name, case)
            turn = Turn(action.text, None, 0.0, call.number(potential), action.calls, (), action.in_reasoning)
            if not action.calls:
                turn = _observed(turn, next(replies), call)
            elif not last:
                calls = tuple(next(replies) for _ in action.calls)
                turn = replace(turn, calls=calls, observation="\n".join(call.result for call in calls))
            play.turns.append(turn)

    def finish(self, play: Play, then: Callable[[Episode, Verdict], object]) -> None:
        """Asks for the episode's score, and does not wait for it."""
        call = Call(self.name, f"{play.origin}, when it was scored")
        self.dispatcher.submit(_job(call, play, "score"), lambda score: then(*_ended(play, call.verdict(score))))

    def replay(self, problem: Problem, seed: int, actions: Iterable[str | Turn]) -> tuple[Episode, Verdict]:
        """One episode whose actions are known, or whose turns were logged."""
        plays = self.start([problem], [seed])
        for action in actions:
            if isinstance(action, str):
                self.step(plays, [Action(action)])
            else:
                self.step(plays, [Action(action.action, action.calls, action.in_reasoning)], action.observation is None)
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


def with_tools(environments: Environments | None, tools: Toolbox, dispatcher: Dispatcher) -> Environments:
    return replace(environments or Environments("The tools", _NoEnvironment, {}, dispatcher=dispatcher), tools=tools)


def _observed(turn: Turn, reply: Any, call: Call) -> Turn:
    """With what the environment's `step` has returned."""
    paid = isinstance(reply, tuple) and len(reply) == 2 and not isinstance(reply[1], Mapping)
    observation, reward = reply if paid else (reply, 0.0)
    messages: tuple[Message, ...] = ()
    if isinstance(observation, Mapping | list | tuple):
        listed = [observation] if isinstance(observation, Mapping) else observation
        if not (listed and all(map(_is_reply, listed))):
            raise call.refusal(reply, 'messages such as {"role": "user", "content": "text"}, of the role user or tool')
        messages = tuple(map(dict, listed))
        observation = "\n".join(message["content"] for message in messages)
    if not isinstance(observation, str | None):
        raise call.refusal(reply, "text, messages or None, alone or with a reward")
    if len(observation or "") > MAX_OBSERVATION_CHARACTERS:
        raise call.refusal(observation, f"an observation of at most {MAX_OBSERVATION_CHARACTERS:,} characters")
    if isinstance(reward, bool):  # the habit of returning (observation, done) would be paid for
        raise call.refusal(reply, "a number as the turn's reward, and None as the observation to end the episode")
    return replace(turn, observation=observation, reward=call.number(reward), messages=messages)


def _is_reply(message: object) -> bool:
    if not (isinstance(message, Mapping) and {"role", "content"} <= message.keys() <= _MESSAGE_KEYS):
        return False
    return all(isinstance(value, str) for value in message.values()) and message["role"] in ("user", "tool")


def _ended(play: Play, verdict: Verdict) -> tuple[Episode, Verdict]:
    if any(rewards := [turn.reward for turn in play.turns]):  # these are no part of success
        verdict = replace(verdict, reward=round(math.fsum([verdict.reward, *rewards]), 12), success=verdict.right)
    return Episode(play.seed, tuple(play.turns)), verdict


def _job(call: Call, play: Play, method: str, *arguments: str) -> Job:
    return call, lambda: getattr(play.environment, method)(*arguments)
