"""Logged rollouts, as the report, the trackers and `rlvr rollouts` show them."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

from rlvr.runs.folder import ROLLOUTS, RunFolder
from rlvr.runs.shapes import Shape, StepLine
from rlvr.types import NOT_APPLICABLE, Record

MAX_RESPONSES = 4


class _Score(Shape):
    reward: float


class _Call(Shape):
    error: str | None


class _Turn(Shape):
    calls: Sequence[_Call] = ()


class _Shown(StepLine, _Score):
    group: int
    response: str
    reason: str
    origin: str | None = None
    extracted: str | None = None
    components: Mapping[str, _Score] = {}
    monitors: Mapping[str, _Score] = {}
    completion_ids: Sequence[int] = ()
    turns: Sequence[_Turn] = ()


@dataclass(frozen=True)
class Sample:
    """One group. Identical responses stand once, with their number."""

    responses: list[tuple[Record, int]]
    rollouts: int

    @property
    def left_out(self) -> int:
        return self.rollouts - sum(count for _, count in self.responses)


def was_scored(rollout: Record) -> bool:
    """If no reward applied, the 0 in the log stands for nothing."""
    return rollout.get("reason") != NOT_APPLICABLE.reason


def grade(rollout: Record) -> str:
    """Good is success, as a sum of rewards can reach 1 with the problem unsolved."""
    if rollout.get("success", rollout["reward"] >= 1):
        return "good"
    return "bad" if was_scored(rollout) and rollout["reward"] <= 0 else "partial"


def describe_reward(rollout: Record) -> str:
    return f"reward {rollout['reward']:g}" if was_scored(rollout) else "no reward"


def read_steps(run: RunFolder, first: int = 0, last: float = math.inf) -> Iterator[dict[str, Any]]:
    return run.between(ROLLOUTS, first, last, _Shown)


def first_mixed_group(rollouts: Iterable[Record]) -> list[Record]:
    """Of one step's rollouts. Failing that, its first group."""
    first: list[Record] = []
    for _, members in groupby(rollouts, key=lambda rollout: rollout["group"]):
        group = list(members)
        if len({rollout["reward"] for rollout in group if was_scored(rollout)}) > 1:
            return group
        first = first or group
    return first


def sample(run: RunFolder, step: int) -> Sample | None:
    """The best and the worst responses of one of the step's groups."""
    chosen = first_mixed_group(read_steps(run, step, step))
    alike: dict[tuple[str, float], list[Record]] = {}
    for rollout in sorted(chosen, key=lambda rollout: (not was_scored(rollout), -rollout["reward"])):
        alike.setdefault((rollout["response"], rollout["reward"]), []).append(rollout)
    responses = [(same[0], len(same)) for same in alike.values()]
    if len(responses) > MAX_RESPONSES:
        del responses[MAX_RESPONSES // 2 : -MAX_RESPONSES // 2]
    return Sample(responses, len(chosen)) if chosen else None
