"""How users name a run or one of its checkpoints: RUN, RUN:best, RUN:last, RUN:N, or the checkpoint's folder."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

from rlvr.errors import UserError
from rlvr.runs.checkpoints import RECORD, Checkpoints
from rlvr.runs.evals import best_step
from rlvr.runs.folder import EVALS, MANIFEST, RunFolder, open_run
from rlvr.runs.shapes import EvalLine
from rlvr.text import user_path
from rlvr.types import OBJECT

_LISTED = 12  # checkpoints or runs, in a message


@dataclass(frozen=True)
class NamedRun:
    folder: RunFolder
    step: int | None = None  # if the name picks one

    @property
    def checkpoints(self) -> Checkpoints:
        return Checkpoints(self.folder, self.folder.read_manifest()["run_id"])

    def checkpoint(self) -> Path:
        """The one that is named, or else the newest."""
        checkpoints = self.checkpoints
        if self.step is None:
            if not (newest := checkpoints.newest()):
                raise UserError(f"{self.folder.path} has no checkpoint yet. Train it further, or name another model.")
            return newest
        if checkpoints.record(self.step):
            return checkpoints.path(self.step)
        if self.step in checkpoints.steps():
            fault = checkpoints.fault(self.step)
            raise UserError(f"{checkpoints.path(self.step)} cannot be used: {fault}. {self.choices()}")
        raise UserError(f"{self.folder.path} has no checkpoint of step {self.step}. {self.choices()}")

    def choices(self) -> str:
        steps = [*self.checkpoints.records()]
        best = ["best"] * (best_step(self.folder.records(EVALS)) in steps)
        if not steps:
            return "Train it further."
        return f"Choose from {', '.join([*['...'] * (len(steps) > _LISTED), *map(str, steps[-_LISTED:]), *best])}."

    def pick(self, choice: str) -> "NamedRun":
        """`choice` is what follows the colon."""
        if re.fullmatch("[0-9]{1,18}", choice):
            return NamedRun(self.folder, int(choice))
        if choice == "last":
            return NamedRun(self.folder, int(NamedRun(self.folder).checkpoint().name.removeprefix("step-")))
        if choice != "best":
            raise UserError(f"{self.folder.path} has no checkpoint called {choice!r}. {self.choices()}")
        if step := best_step(list(self.folder.stream(EVALS, EvalLine))):
            return NamedRun(self.folder, step)
        raise UserError(
            f"{self.folder.path} has no best checkpoint, since none of its steps was evaluated on a development set. "
            + self.choices()
        )


def find_run(name: str, any_step: bool = False) -> NamedRun:
    """With `any_step`, the step need not have a checkpoint, as where only the logs are read."""
    path, choice = split_name(name)
    if not RunFolder(path).started:
        _explain(path)
    run = NamedRun(open_run(str(path) if choice is not None else name))
    if choice is not None:
        run = run.pick(choice)
        if not any_step:
            run.checkpoint()
    return run


def model_path(name: str) -> str:
    """The checkpoint that a run's name stands for. Any other name, such as a hub id, comes back as it is."""
    path, choice = split_name(name)
    if re.fullmatch("step-[0-9]+", Path(name).name) or Path(absolute(name), "config.json").is_file():
        return name  # whether it is there is for its reader to find, since a resume can do without it
    of_runs = RunFolder(path).started or sweep_folders(path)
    return str(find_run(name).checkpoint()) if of_runs or choice is not None else name


def split_name(name: str) -> tuple[Path, str | None]:
    """The run's folder, and what picks a checkpoint in it. A folder whose own name has a colon is just that."""
    path = Path(absolute(name))
    for spelling in (path, Path(os.path.realpath(path))):
        if (match := re.fullmatch("step-([0-9]+)", spelling.name)) and RunFolder(spelling.parent).started:
            return spelling.parent, match[1]
    before, colon, choice = name.rpartition(":")
    if colon and before and not os.path.lexists(path) and (folder := Path(absolute(before))).is_dir():
        return (folder, choice) if RunFolder(folder).started or choice in ("best", "last") else (path, None)
    return path, None


def sweep_folders(path: Path) -> list[RunFolder]:
    """The runs in a folder's numbered subfolders, which is where a sweep puts its jobs."""
    numbered = sorted(
        (entry for entry in path.glob("[0-9]*") if entry.name.isdecimal()), key=lambda entry: int(entry.name)
    )
    return [folder for folder in map(RunFolder, numbered) if folder.started]


def _explain(path: Path) -> None:
    """The folders that are most often taken for a run."""
    if jobs := sweep_folders(path):
        raise UserError(
            f"{path} is a sweep, and one run is needed here. Name one of its runs, such as {jobs[0].path}; "
            "rlvr compare says which did best."
        )
    if inside := [
        manifest.parent for manifest in sorted(path.glob(f"rlvr-[0-9]*/{MANIFEST}"))
    ]:  # as in rlvr.trl's output_dir
        raise UserError(f"{path} is not a run folder, but holds {len(inside)}. Name one, such as {inside[-1]}.")
    if (path / RECORD).is_file():
        raise UserError(
            f"{path} is a model outside its run's folder, and the run is needed here. Name the run, or give the model "
            "as model.name."
        )


def absolute(path: str) -> str:
    # Not Path.resolve: the hub's cache links to files without a suffix.
    return path if path.startswith(OBJECT) else os.path.abspath(user_path(path))  # noqa: PTH100
