"""`output_dir`, which may hold anything. Each run gets a folder in it, and whatever is in the way is moved aside.

A `checkpoint-N` holds hard links to the files of a checkpoint of the run, the trainer's state, and the run's name.
"""

import filecmp
import json
import os
import re
import shutil
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory

from transformers import TrainerState

from rlvr.console import warn
from rlvr.errors import UserError
from rlvr.runs.checkpoints import Checkpoints
from rlvr.runs.claim import START
from rlvr.runs.folder import RunFolder
from rlvr.text import user_path

STATE, _ORIGIN = "trainer_state.json", "rlvr_run.json"
# Beside new weights, transformers might load these in their place.
MODEL_FILES = ("model*.safetensors", "model.safetensors.index.json", "adapter_config.json")


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    run: str  # the name of the run's folder
    run_id: str
    step: int  # the run's, which counts generation batches
    global_step: int
    files: list[str]

    @classmethod
    def at(cls, path: Path) -> "Checkpoint | None":
        with suppress(OSError, ValueError, TypeError):
            return cls(path, **json.loads((path / _ORIGIN).read_bytes()))
        return None


class Output:
    """Only the main rank uses this."""

    def __init__(self, path: str) -> None:
        self.path = Path(path).absolute()
        self._written: dict[Path, int] = {}  # by this trainer, with the time. It may write over those.

    def unused(self, prefix: str) -> Path:
        return _unused(self.path, prefix)

    def write(self, folder: Path, writer: Callable[[Path], object], outdates: Collection[str] = ()) -> None:
        """Put into `folder` what `writer` makes. Files that match `outdates` are moved aside too."""
        folder = folder.absolute()
        folder.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(prefix=".saving-", dir=folder) as scratch:
            writer(Path(scratch))
            new = {folder / path.name: path for path in Path(scratch).iterdir()}
            present = {*filter(os.path.lexists, new), *(path for pattern in outdates for path in folder.glob(pattern))}
            _move_aside(folder, sorted(path for path in present if not self._may_replace(path, new.get(path))))
            for target, path in new.items():
                self._written[target] = path.replace(target).stat().st_mtime_ns

    def publish(self, run: RunFolder, step: int, state: TrainerState) -> Path:
        """Make the run's checkpoint of `step` a `checkpoint-N`."""
        checkpoints, path = _checkpoints(run), self.path / f"checkpoint-{state.global_step}"

        def writer(scratch: Path) -> None:
            shutil.copytree(checkpoints.path(step), folder := scratch / path.name, copy_function=_link)
            state.save_to_json(str(folder / STATE))
            files = [file.name for file in folder.iterdir()]
            origin = {"run": run.path.name, "run_id": checkpoints.run_id, "step": step, "files": files}
            (folder / _ORIGIN).write_text(json.dumps({**origin, "global_step": state.global_step}), encoding="utf-8")

        there = Checkpoint.at(path)
        if not (there and (there.run, there.run_id) == (run.path.name, checkpoints.run_id)):
            self.write(self.path, writer)
        else:  # saved twice, as at the end of a step and of its epoch
            state.save_to_json(str(path / STATE))
        return path

    def rotate(self, newest: Path, limit: int | None, best: str | None) -> None:
        """Delete the oldest of this run's checkpoints, down to `limit`. Files that others have put there stay."""
        if not (limit and limit > 0 and (last := Checkpoint.at(newest))):
            return
        older = [saved for saved in self._found() if saved.run_id == last.run_id and saved.step < last.step]
        spare = sorted((saved for saved in older if str(saved.path) != best), key=lambda saved: saved.step)
        for checkpoint in spare[: max(len(older) + 1 - limit, 0)]:
            for file in checkpoint.path.iterdir():
                if file.name in (*checkpoint.files, _ORIGIN) and file.is_file():
                    file.unlink()
            with suppress(OSError):
                checkpoint.path.rmdir()

    def find(self, resume: bool | str | os.PathLike[str]) -> Checkpoint:
        """True stands for the newest checkpoint of the latest run that has one."""
        if isinstance(resume, bool):
            if not (found := self._found()):
                raise UserError(
                    f"{self.path} has no checkpoint that rlvr.trl wrote. Leave resume_from_checkpoint out; to start "
                    "from the weights of another library's checkpoint, give it as model."
                )
            return max(found, key=lambda saved: (_number(saved.run), saved.step))
        if not (checkpoint := Checkpoint.at(user_path(resume).absolute())):
            raise UserError(
                f"resume_from_checkpoint={resume} is no checkpoint that rlvr.trl wrote. Give one such as "
                f"{self.path / 'checkpoint-500'}; to start from its weights alone, give it as model."
            )
        return checkpoint

    def run_at(self, checkpoint: Checkpoint) -> Path:
        """The checkpoint's run; if that has gone further or is elsewhere, a copy that ends with the checkpoint."""
        homes = (RunFolder(parent / checkpoint.run) for parent in checkpoint.path.resolve().parents[:2])
        run = next((run for run in homes if run.started and _checkpoints(run).run_id == checkpoint.run_id), None)
        if run is None:
            raise UserError(
                f"Resuming from {checkpoint.path} needs its run's folder, {checkpoint.run}, beside it. Restore that; "
                "to start from the weights alone, give the checkpoint as model."
            )
        if run.path.parent == self.path.resolve() and _checkpoints(run).steps()[-1:] == [checkpoint.step]:
            return self.path / checkpoint.run
        branch = RunFolder(self.unused("rlvr"))
        shutil.copytree(run.path, branch.path, ignore=shutil.ignore_patterns("step-*", START, ".*"))
        shutil.copytree(run.path / START, branch.path / START, copy_function=_link)
        ignore = shutil.ignore_patterns(STATE, _ORIGIN)
        shutil.copytree(checkpoint.path, _checkpoints(branch).path(checkpoint.step), copy_function=_link, ignore=ignore)
        return branch.path

    def _found(self) -> list[Checkpoint]:
        """One that a user has renamed is theirs to keep."""
        found = filter(None, map(Checkpoint.at, self.path.glob("checkpoint-*")))
        return [saved for saved in found if saved.path.name == f"checkpoint-{saved.global_step}"]

    def _may_replace(self, path: Path, new: Path | None) -> bool:
        if not (new and new.is_file() and path.is_file()) or path.is_symlink():
            return False
        return self._written.get(path) == path.stat().st_mtime_ns or filecmp.cmp(path, new, shallow=False)


def _checkpoints(run: RunFolder) -> Checkpoints:
    return Checkpoints(run, run.read_manifest()["run_id"])


def _number(name: str) -> int:
    return int(match[1]) if (match := re.search(r"-([0-9]+)$", name)) else 0


def _unused(folder: Path, prefix: str) -> Path:
    """Numbered above all that are there, so that the numbers tell the order."""
    taken = [_number(path.name) for path in folder.glob(f"{prefix}-[0-9]*")]
    paths = (folder / f"{prefix}-{number}" for number in count(max(taken, default=0) + 1))
    return next(path for path in paths if not os.path.lexists(path))


def _move_aside(folder: Path, paths: Collection[Path]) -> None:
    if paths:
        (aside := _unused(folder, "replaced")).mkdir()
        for path in paths:
            path.rename(aside / path.name)
        warn(f"Moved to {aside}, so as not to be overwritten: {', '.join(path.name for path in paths)}.")


def _link(source: str, target: str) -> None:
    try:
        os.link(source, target)
    except OSError:  # as on a mounted cloud drive
        shutil.copy2(source, target)
