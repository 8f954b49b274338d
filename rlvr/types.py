"""The data that flows through the loop."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

Record = Mapping[str, Any]  # a line of a log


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
    """All that follows a prompt. Sampled ids are trained on as they are, never re-encoded from text."""

    ids: tuple[int, ...]  # with the stop token, if one was drawn
    logprobs: tuple[float, ...]  # of the sampled ids
    entropies: tuple[float, ...]
    truncated: bool  # reached a length cap
    spans: tuple[tuple[int, int], ...] = ()  # in an episode, each action's start and end; between them are observations

    @property
    def actions(self) -> tuple[tuple[int, int], ...]:
        return self.spans or ((0, len(self.ids)),)

    @property
    def sampled(self) -> int:
        return sum(end - start for start, end in self.actions)


@dataclass(frozen=True)
class Verdict:
    reward: float
    reason: str
    extracted: str | None = None
    unevaluated: bool = False  # an expression, such as 2+2, earned the reward for a plain number
    success: bool | None = None  # whether the problem was wholly solved; by default, that is a reward of 1 or more
    components: Mapping[str, "Verdict"] = field(default_factory=dict, hash=False)  # what the reward is made of
    monitors: Mapping[str, "Verdict"] = field(default_factory=dict, hash=False)  # logged, and never trained on

    @property
    def right(self) -> bool:
        return self.reward >= 1 if self.success is None else self.success


@dataclass(frozen=True)
class Turn:
    action: str
    observation: str | None  # None if the environment ended the episode
    reward: float
    potential: float  # of the state before the action


@dataclass(frozen=True)
class Episode:
    seed: int
    turns: tuple[Turn, ...]

    @property
    def transcript(self) -> str:
        """Each line of an action follows `> `, and each of an observation `< `, so neither can pose as the other."""
        texts = (pair for turn in self.turns for pair in ((">", turn.action), ("<", turn.observation)))
        return "\n".join(
            f"{mark} {line}" for mark, text in texts if text is not None for line in text.splitlines() or [""]
        )


@dataclass(frozen=True)
class Rollout:
    completion: Completion
    response: str  # of an episode, its transcript
    verdict: Verdict
    episode: Episode | None = None

    @property
    def answer(self) -> str:
        """The last thing that the model wrote."""
        return self.episode.turns[-1].action if self.episode else self.response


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
        return sum(rollout.verdict.right for rollout in self.rollouts)
