"""Groups that were scored on the same problems are ranked, and the leader wins if it beats every other."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

import numpy as np

from rlvr.monitor.comparison.groups import Group, differing_keys, group_entries, identity
from rlvr.monitor.comparison.intervals import beaten, difference_interval
from rlvr.monitor.comparison.reading import Entry, Note, Problems

Outcome = Literal[
    "winner", "close", "one seed", "chosen", "other rewards", "other sampling", "sealed", "alone", "unscored"
]


@dataclass(frozen=True)
class Difference:
    """A group's accuracy minus the leader's, with its 95% interval."""

    mean: float
    low: float
    high: float
    covers_seeds: bool


@dataclass(frozen=True)
class Row:
    group: Group
    difference: Difference | None


@dataclass(frozen=True)
class Table:
    problems: Problems | None  # None for runs with no held-out accuracy
    rows: Sequence[Row]  # the best first
    among: Sequence[Group]  # those that its groups are to be told from
    outcome: Outcome
    rivals: Sequence[Group]  # those that keep the leader from winning

    @property
    def groups(self) -> list[Group]:
        return [row.group for row in self.rows]

    @cached_property
    def keys(self) -> list[str]:
        return differing_keys(self.among)


@dataclass(frozen=True)
class Comparison:
    tables: Sequence[Table]  # one for each set of problems. The first names the winner.
    notes: Sequence[Note]


def rank(entries: Sequence[Entry], notes: Sequence[Note] = ()) -> Comparison:
    whole = {identity(entry) for entry in entries if not (entry.unfinished or entry.cut_short)}
    # A run that was cut short is no repeat of one that was not. Runs that all had the same time are a fair study.
    entries = [
        replace(entry, unfinished=entry.cut_short) if entry.cut_short and identity(entry) in whole else entry
        for entry in entries
    ]
    parts = sorted(_by_problems([entry for entry in entries if not entry.unfinished]), key=_precedence)
    grouped = [
        sorted(group_entries(part), key=lambda group: (-(group.accuracy or 0), group.loss or 0)) for part in parts
    ]
    everyone = [group for groups in grouped for group in groups]
    tables = [
        _table(_problems(part), groups, groups if groups is grouped[0] and len(groups) > 1 else everyone)
        for part, groups in zip(parts, grouped, strict=True)
    ]
    unfinished = [Note(entry.folder, f"is left out: {entry.unfinished}.") for entry in entries if entry.unfinished]
    return Comparison(tables, list(dict.fromkeys([*notes, *unfinished, *_remarks(tables)])))


def same_problems(entries: Sequence[Entry]) -> list[list[Entry]]:
    """Those with no held-out figure make a part of their own."""
    parts: list[list[Entry]] = []
    for entry in entries:
        if home := next((part for part in parts if _shares_problems(part[0], entry)), None):
            home.append(entry)
        else:
            parts.append([entry])
    return parts


def _shares_problems(first: Entry, second: Entry) -> bool:
    if first.score and second.score:
        return first.score.problems.same_as(second.score.problems)
    if first.loss is not None and second.loss is not None:
        return first.content["data.dev_hash"] == second.content["data.dev_hash"]
    return first.score is second.score and first.loss is second.loss


def _by_problems(entries: Sequence[Entry]) -> Iterator[list[Entry]]:
    """A run is no rival of its own checkpoint, so those are ranked apart, each beside the models from elsewhere."""
    for part in same_problems(entries):
        runs = {entry.run for entry in part if entry.is_run}
        if any(entry.run in runs and not entry.is_run for entry in part):
            yield [entry for entry in part if entry.is_run or entry.run not in runs]
            yield [entry for entry in part if not entry.is_run]
        else:
            yield part


def _problems(part: Sequence[Entry]) -> Problems | None:
    scored = [entry.score.problems for entry in part if entry.score]
    return next((problems for problems in scored if problems.split == "sealed"), scored[0]) if scored else None


def _precedence(part: Sequence[Entry]) -> tuple[bool, bool, int, int]:
    problems = _problems(part)
    return not problems, bool(problems and problems.split == "sealed"), -sum(entry.is_run for entry in part), -len(part)


def _table(problems: Problems | None, groups: Sequence[Group], among: Sequence[Group]) -> Table:
    leader, *followers = groups
    rows = [Row(group, _difference(group, groups) if problems else None) for group in followers]
    return Table(problems, [Row(leader, None), *rows], among, *_outcome(problems, leader, rows))


def _difference(group: Group, groups: Sequence[Group]) -> Difference | None:
    """On the problems that a reward applied to in every run of both."""
    leader = groups[0]
    if not (common := ~np.isnan(np.vstack([group.shares, leader.shares])).any(0)).any():
        return None
    own, leading = group.shares[:, common], leader.shares[:, common]
    others = [np.array(other.accuracies) for other in groups[1:] if other is not group]
    low, high = difference_interval(own, leading, others, fixed=not (group.trained and leader.trained))
    covers_seeds = max(len(own), len(leading)) > 1 or not (group.trained or leader.trained)
    return Difference(float(own.mean() - leading.mean()), low, high, covers_seeds)


def _outcome(problems: Problems | None, leader: Group, rows: Sequence[Row]) -> tuple[Outcome, list[Group]]:
    if not (problems and rows):
        return "alone" if problems else "unscored", []
    groups = [row.group for row in rows]
    commands = [group.settings["command"] for group in (leader, *groups) if group.entries[0].run_id]
    if problems.split == "sealed" and len(set(commands)) < len(commands):
        return "sealed", []
    if judged_otherwise := [group for group in groups if group.scores[0].judge != leader.scores[0].judge]:
        return "other rewards", judged_otherwise
    if sampled_otherwise := [group for group in groups if group.scores[0].sampling != leader.scores[0].sampling]:
        return "other sampling", sampled_otherwise
    ends = np.array(
        [(difference.mean, difference.high) if (difference := row.difference) else (0, 0) for row in rows], float
    )
    if close := [group for group, lost in zip(groups, beaten(*ends.T), strict=True) if not lost]:
        return "close", close
    if any(score.chosen for score in leader.scores):
        return "chosen", []
    repeated = len(leader.repeats) > 1 or not leader.trained
    covered = all(row.difference and row.difference.covers_seeds for row in rows)
    return "winner" if repeated and covered else "one seed", []


def _remarks(tables: Sequence[Table]) -> Iterator[Note]:
    """On runs. What an evaluation was scored on is plain from its table."""
    for table in tables:
        for group in table.groups:
            for first, *copies in group.repeats if group.entries[0].is_run else ():
                for run in (first, *copies):
                    if run.cut_short:
                        yield Note(run.folder, f"counts as it stands: {run.cut_short}.")
                    if not table.problems:
                        yield Note(run.folder, "has no accuracy on a development set, so it cannot win.")
                    elif table is not tables[0]:
                        yield Note(run.folder, "was scored on other development problems, so it is ranked apart.")
                for copy in copies:
                    yield Note(copy.folder, f"repeats seed {copy.seed} of its group, so the two count as one.")
                if table.problems and len(group.repeats) == 1:
                    yield Note(first.folder, "is the single seed of its settings, so their spread is not known.")
