"""The data that flows through the loop."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Problem:
    text: str
    reference: str | None  # None only under a user's reward function
    row: Mapping[str, Any]  # the data row, as the file had it
    origin: str  # "problems.csv, row 14"
    messages: tuple[tuple[str, str], ...] = ()  # (role, content), if the row gave its prompt as a chat


@dataclass(frozen=True)
class Prompt:
    """A problem as the model reads it."""

    problem: Problem
    ids: tuple[int, ...]


@dataclass(frozen=True)
class Completion:
    """What the sampler drew. The ids are trained on as they are, never re-encoded from text."""

    ids: tuple[int, ...]  # with the stop token, if one was drawn
    logprobs: tuple[float, ...]
    entropies: tuple[float, ...]
    truncated: bool  # reached the length cap without a stop token


@dataclass(frozen=True)
class Verdict:
    reward: float
    reason: str
    extracted: str | None
    unevaluated: bool = False  # an expression, such as 2+2, earned the reward for a plain number


@dataclass(frozen=True)
class Rollout:
    completion: Completion
    response: str
    verdict: Verdict


@dataclass(frozen=True)
class Group:
    """All rollouts of one prompt."""

    prompt: Prompt
    rollouts: tuple[Rollout, ...]

    @property
    def rewards(self) -> list[float]:
        return [rollout.verdict.reward for rollout in self.rollouts]

    @property
    def right(self) -> int:
        return sum(reward >= 1 for reward in self.rewards)
