"""`rlvr clean`: delete the optimiser's state of finished runs, which only further training needs."""

import os
import shlex
import sys
from collections.abc import Sequence
from pathlib import Path

from rlvr.console import say, warn
from rlvr.errors import UserError, file_errors_explained
from rlvr.runs.checkpoints import OPTIMIZER, altered_file
from rlvr.runs.claim import claim
from rlvr.runs.disk import in_units
from rlvr.runs.finding import find_runs
from rlvr.runs.folder import RunFolder
from rlvr.runs.naming import NamedRun, split_name
from rlvr.runs.stored import StoredRun


def clean(names: Sequence[str], dry_run: bool, yes: bool) -> int:
    """A run that cannot be cleaned is named and left alone, and the exit status is then 1."""
    found: dict[Path, tuple[RunFolder, int]] = {}
    (runs, faults), named = find_runs(names), [Path(os.path.realpath(split_name(name)[0])) for name in names]
    for fault in faults:
        warn(str(fault))
    status = int(bool(faults))
    for run in runs:
        try:
            with file_errors_explained():
                if not any(map((real := run.folder.path.resolve()).is_relative_to, named)):
                    raise UserError(f"A link leads to it from the folders that were named. To clean it, name {real}.")
                found |= _deletable(run)
        except UserError as error:
            warn(f"{run.folder.path} is left alone. {error}")
            status = 1
    if not found:
        say("There is nothing to delete.")
        return status
    say("These hold the optimiser's state. Without it a run keeps its models and logs, but cannot be trained further.")
    for file in found:
        linked = " (a hard link elsewhere keeps this space in use)" if file.stat().st_nlink > 1 else ""
        say(f"  {in_units(file.stat().st_size):>10}  {file}{linked}")
    total = in_units(sum(file.stat().st_size for file in found))
    if dry_run or not (yes or _agrees(total)):
        say(f"Nothing was deleted. Cleaning would delete {total}.")
        return status
    for folder, step in found.values():
        with claim(str(folder.path), resume=True) as held:  # again: it may have been resumed while the user read
            _finished(held).checkpoints.free_optimizer(step)
    say(f"Deleted {total}.")
    return status


def _deletable(run: NamedRun) -> dict[Path, tuple[RunFolder, int]]:
    """Only files whose every byte is what the run wrote."""
    run.folder.read_manifest()  # a folder that has lost it is no place for a lock
    with claim(str(run.folder.path), resume=True) as held:
        checkpoints = _finished(held).checkpoints
        records, newest = checkpoints.records(), checkpoints.steps()[-1]
        if fault := checkpoints.fault(newest):
            raise UserError(f"Its newest checkpoint cannot be used: {fault}. Resume the run to make it anew.")
        return {
            file: (run.folder, step)
            for step, record in records.items()
            if run.step in (None, step) and (file := checkpoints.optimizer_file(step))
            if not altered_file(file.parent, {OPTIMIZER: record["files"][OPTIMIZER]})
        }


def _finished(folder: RunFolder) -> StoredRun:
    stored = StoredRun(folder, folder.read_manifest())
    if not stored.finished or stored.out_of_time:
        step, command = max(stored.checkpoints.records(), default=0), stored.manifest["command"]
        end_there = f", or end it at its newest checkpoint by adding train.steps={step}" if step else ""
        raise UserError(
            "The run has not finished, and a resume needs its optimiser's state. Finish it with "
            f"rlvr {command} resume={shlex.quote(str(folder.path))}{end_there}."
        )
    return stored


def _agrees(total: str) -> bool:
    """Only a person at a terminal is asked."""
    if not (sys.stdin and sys.stdin.isatty()):
        return True
    say(f"Delete {total}? [y/N]")
    return sys.stdin.readline().strip().lower() in ("y", "yes")
