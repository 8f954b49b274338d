"""Finds rollouts in a log of any size."""

import json
from bisect import bisect_left
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import groupby
from typing import IO, Any

from rlvr.errors import UserError
from rlvr.runs.folder import ROLLOUTS, RunFolder
from rlvr.types import NOT_APPLICABLE, Record

MAX_RESPONSES = 4
_SHAPE: dict[str, Any] = {"step": int, "group": int, "response": str, "reward": int | float, "reason": str}


@dataclass(frozen=True)
class Sample:
    """One group. Identical responses stand once, with their number."""

    responses: list[tuple[dict[str, Any], int]]
    rollouts: int

    @property
    def left_out(self) -> int:
        return self.rollouts - sum(count for _, count in self.responses)


def was_scored(rollout: Record) -> bool:
    """If no reward applied, the 0 in the log stands for nothing."""
    return rollout.get("reason") != NOT_APPLICABLE.reason


def rewards_differ(group: Iterable[Record]) -> bool:
    return len({rollout["reward"] for rollout in group if was_scored(rollout)}) > 1


def grade(rollout: Record) -> str:
    """Good is success, as a sum of rewards can reach 1 with the problem unsolved."""
    if rollout.get("success", rollout["reward"] >= 1):
        return "good"
    return "bad" if was_scored(rollout) and rollout["reward"] <= 0 else "partial"


def describe_reward(rollout: Record) -> str:
    return f"reward {rollout['reward']:g}" if was_scored(rollout) else "no reward"


def read_steps(run: RunFolder, first: int = 0, last: int | None = None) -> Iterator[dict[str, Any]]:
    """The rollouts of these steps, one at a time. The log is in order of step, so bisection finds the first."""

    def reached(file: IO[bytes], offset: int) -> bool:
        record = next(_records_from(file, offset), None)
        return record is None or record["step"] >= first

    path = run.path / ROLLOUTS
    if not path.exists():
        return
    with path.open("rb") as file:
        try:
            start = bisect_left(range(path.stat().st_size), True, key=lambda offset: reached(file, offset))
            for record in _records_from(file, start):
                if last is not None and record["step"] > last:
                    return
                if not all(isinstance(record.get(key), kind) for key, kind in _SHAPE.items()):
                    raise UserError(f"{path} has a damaged rollout at step {record['step']}. Restore or delete it.")
                yield record
        except (ValueError, KeyError, AttributeError, TypeError, RecursionError):
            for _ in run.stream(ROLLOUTS):  # reading from the top names the damaged line
                pass
            raise


def sample(run: RunFolder, step: int) -> Sample | None:
    """The step's first mixed group, or failing that its first group: its best and its worst responses."""
    chosen: list[dict[str, Any]] = []
    for _, members in groupby(read_steps(run, step, step), key=lambda rollout: rollout["group"]):
        group = list(members)
        if rewards_differ(group):
            chosen = group
            break
        chosen = chosen or group
    alike: dict[tuple[str, float], list[dict[str, Any]]] = {}
    for rollout in sorted(chosen, key=lambda rollout: (not was_scored(rollout), -rollout["reward"])):
        alike.setdefault((rollout["response"], rollout["reward"]), []).append(rollout)
    responses = [(same[0], len(same)) for same in alike.values()]
    if len(responses) > MAX_RESPONSES:
        del responses[MAX_RESPONSES // 2 : -MAX_RESPONSES // 2]
    return Sample(responses, len(chosen)) if chosen else None


def _records_from(file: IO[bytes], offset: int) -> Iterator[dict[str, Any]]:
    """Of the lines that start at or after `offset`, but for a last one that is still being written."""
    file.seek(max(offset - 1, 0))
    if offset:
        file.readline()
    for line in file:
        if not line.endswith(b"\n"):
            return
        if line.strip():
            yield json.loads(line)
