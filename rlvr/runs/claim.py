"""Takes a folder for one process to write in."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import datetime
from itertools import count
from pathlib import Path

from filelock import FileLock, Timeout

from rlvr.errors import UserError
from rlvr.runs.folder import MANIFEST, RunFolder

_LOCK = ".lock"
_LEFTOVERS = {_LOCK, f"{MANIFEST}.partial"}  # of a process that was killed before its run began


@contextmanager
def claim(directory: str | None, resume: bool) -> Iterator[RunFolder]:
    """`directory`, or a new folder under `checkpoints/`. If nothing gets written there, it is removed again."""
    home = Path(directory or "checkpoints").absolute()
    made = [each for each in (home, *home.parents) if not each.exists()]
    if directory:
        _check_usable(RunFolder(home), resume)
    home.mkdir(parents=True, exist_ok=True)
    run = RunFolder(home if directory else _new_folder(home))
    try:
        # The operating system holds the lock, so it ends with its process, however that dies.
        lock = FileLock(run.path / _LOCK).acquire(timeout=0)
    except Timeout as error:
        raise UserError(f"Another process is writing {run.path}. Stop it first, or change run.dir.") from error
    try:
        with lock:
            _check_usable(run, resume)  # again: another process may have used it in the meantime
            yield run
    finally:
        with suppress(OSError):
            if all(each.name == _LOCK for each in run.path.iterdir()):
                (run.path / _LOCK).unlink(missing_ok=True)
                for folder in made if directory else [run.path, *made]:
                    folder.rmdir()


def _check_usable(run: RunFolder, resume: bool) -> None:
    if run.started:
        if not resume:
            raise UserError(f"{run.path} already holds a run. Change run.dir, or train on with resume=auto.")
    elif run.path.exists() and (not run.path.is_dir() or any(e.name not in _LEFTOVERS for e in run.path.iterdir())):
        raise UserError(f"run.dir={run.path} exists and is not an empty folder. Choose another.")


def _new_folder(home: Path) -> Path:
    stamp = f"{datetime.now():%Y-%m-%d-%H%M%S}"
    paths = (home / (stamp if number == 1 else f"{stamp}-{number}") for number in count(1))
    while True:
        with suppress(FileExistsError):
            (path := next(paths)).mkdir()
            return path
