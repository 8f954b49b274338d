"""The runs and evaluations below the folders that a user names."""

import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from rlvr.errors import UserError
from rlvr.runs.folder import CONFIG, LOCK, MANIFEST, METRICS, PROBLEMS, SUMMARY, RunFolder
from rlvr.runs.naming import NamedRun, find_run, split_name


@dataclass(frozen=True)
class Found:
    path: Path
    is_run: bool  # else an evaluation
    choice: str | None = None  # what picks a step of the run, such as "best"
    fault: UserError | None = None  # if the path holds neither


def find(paths: Sequence[str]) -> list[Found]:
    """Each folder once, however often it is named. A damaged one is found too, so that it can be named."""
    if not paths:
        raise UserError("No folder is named. Name runs, sweeps or evaluation folders.")
    found: dict[tuple[Path, str | None], Found] = {}
    for name in paths:
        path, choice = split_name(name)
        below = [replace(folder, choice=choice) for folder in _below(path) if folder.is_run or choice is None]
        try:
            below = below or [Found(find_run(str(path)).folder.path, is_run=True, choice=choice)]
        except UserError as error:
            below = [Found(path, is_run=False, fault=error)]
        for folder in below:
            found.setdefault((Path(os.path.realpath(folder.path)), folder.choice), folder)
    if len(faults := [folder.fault for folder in found.values() if folder.fault]) == len(found):
        raise faults[0]
    return list(found.values())


def find_runs(names: Sequence[str]) -> tuple[list[NamedRun], list[UserError]]:
    """Each run once, and what is wrong with each name that gives none.

    A folder stands for every run below it, and a name such as RUN:best keeps its step.
    """
    found: dict[tuple[Path, int | None], NamedRun] = {}
    faults = []
    for name in names:
        path, choice = split_name(name)
        below = [] if choice else [NamedRun(RunFolder(folder.path)) for folder in _below(path) if folder.is_run]
        try:
            for run in below or [find_run(name)]:
                found.setdefault((run.folder.path.resolve(), run.step), run)
        except UserError as error:
            faults.append(error)
    if faults and not found:
        raise faults[0]
    return list(found.values()), faults


def short_names(paths: Sequence[Path]) -> dict[Path, str]:
    """As little of the end of each path as tells it from the others. A sweep's numbered jobs keep its name."""
    distinct = set(paths)

    def name(path: Path) -> str:
        depth = 2 if path.name.isdecimal() else 1
        while sum(other.parts[-depth:] == path.parts[-depth:] for other in distinct) > 1:
            depth += 1
        return "/".join(path.parts[1:][-depth:])

    return {path: name(path) for path in paths}


def _below(parent: Path) -> Iterator[Found]:
    """In the order of their names, with numbers by value. Hidden folders are left out, and links are followed once."""
    seen = set()
    for folder, children, files in os.walk(parent, followlinks=True):
        if (real := os.path.realpath(folder)) in seen:
            children.clear()
            continue
        seen.add(real)
        children[:] = sorted((name for name in children if not name.startswith(".")), key=_by_value)
        # Other programs use these names too, so one file proves nothing, and a damaged folder may lack any one.
        if len({MANIFEST, CONFIG, METRICS} & {*files}) > 1:
            yield Found(Path(folder), is_run=True)
            if folder == str(parent):  # a sweep that began with one job has the others inside that one's folder
                children[:] = filter(str.isdecimal, children)
        elif len({SUMMARY, CONFIG, PROBLEMS, LOCK} & {*files}) > 2:
            yield Found(Path(folder), is_run=False)


def _by_value(name: str) -> str:
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), name)
