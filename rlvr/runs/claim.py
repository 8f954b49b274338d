"""Takes a folder for one process to write in."""

import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import datetime
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING

from filelock import FileLock, Timeout

from rlvr.errors import UserError
from rlvr.runs.checkpoints import follow_umask
from rlvr.runs.folder import LOCK, MANIFEST, RunFolder, flush_to_disk

if TYPE_CHECKING:  # it imports torch, which `rlvr train --cfg job` does without
    from rlvr.runs.history import History

START = "start"  # the starting model, if it was given as an object
_BEGUN = f"{MANIFEST}.partial"


@contextmanager
def claim(directory: str | None, resume: bool) -> Iterator[RunFolder]:
    """`directory`, or a new folder under `checkpoints/`. If nothing gets written there, it is removed again."""
    home = Path(directory or "checkpoints").absolute()
    made = [folder for folder in (home, *home.parents) if not folder.exists()]
    if directory:
        _check_usable(RunFolder(home), resume)
    home.mkdir(parents=True, exist_ok=True)
    run = RunFolder(home if directory else _new_folder(home))
    try:
        # The operating system holds the lock, so it ends with its process, however that dies.
        lock = FileLock(run.path / LOCK).acquire(timeout=0)
    except Timeout as error:
        raise UserError(
            f"Another process is writing {run.path}. Stop it first, or change run.dir. "
            f"If there is none, delete the file {LOCK} there."
        ) from error
    try:
        with lock:
            run = RunFolder(run.path, (run.path / LOCK).stat())
            _check_usable(run, resume)  # again: another process may have used it in the meantime
            _clear_leftovers(run)
            try:
                yield run
            finally:
                _clear_leftovers(run)
    finally:
        with suppress(OSError):
            if run.held and all(entry.name == LOCK for entry in run.path.iterdir()):
                (run.path / LOCK).unlink(missing_ok=True)
                for folder in made if directory else [run.path, *made]:
                    folder.rmdir()


def write_start(run: RunFolder, write: Callable[[Path], None], history: "History") -> None:
    """Keep a starting model that has no folder of its own. It counts only once the manifest is written too."""
    (run.path / _BEGUN).touch()
    flush_to_disk(run.path)
    (start := run.path / START).mkdir()
    write(start)
    if history.stages:
        history.write(start)
    follow_umask(start, run.path / _BEGUN)
    for path in (*start.iterdir(), start):
        flush_to_disk(path)


def is_unused(path: Path) -> bool:
    """Whether a new run could start there."""
    return not os.path.lexists(path) or (path.is_dir() and not _foreign(RunFolder(path)))


def _leftovers(run: RunFolder) -> set[str]:
    """Of a process that ended before its run began. Without the half-written manifest, a start is the user's own."""
    return {_BEGUN, START} if (run.path / _BEGUN).exists() and not run.started else set()


def _clear_leftovers(run: RunFolder) -> None:
    if run.held and _leftovers(run):
        shutil.rmtree(run.path / START, ignore_errors=True)
        (run.path / _BEGUN).unlink()


def _check_usable(run: RunFolder, resume: bool) -> None:
    if run.started:
        if not resume:
            raise UserError(f"{run.path} already holds a run. Change run.dir, or train on with resume=auto.")
    elif run.path.exists() and (not run.path.is_dir() or _foreign(run)):
        raise UserError(f"run.dir={run.path} exists and is not an empty folder. Choose another.")


def _foreign(run: RunFolder) -> set[str]:
    return {entry.name for entry in run.path.iterdir()} - {LOCK, *_leftovers(run)}


def _new_folder(home: Path) -> Path:
    stamp = f"{datetime.now():%Y-%m-%d-%H%M%S}"
    paths = (home / (stamp if number == 1 else f"{stamp}-{number}") for number in count(1))
    while True:
        with suppress(FileExistsError):
            (path := next(paths)).mkdir()
            return path
