"""A run, as a script sees it."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rlvr.errors import file_errors_explained
from rlvr.runs.evals import best_step
from rlvr.runs.folder import EVALS, METRICS, RunFolder
from rlvr.runs.naming import NamedRun, find_run


@dataclass(frozen=True)
class Run:
    """What `train`, `sft` and `load_run` return. Each property reads the run folder afresh, so it follows a live run.

    Attributes:
        path: The run folder.
    """

    path: Path

    @property
    def metrics(self) -> list[dict[str, Any]]:
        """One dict for each step."""
        return RunFolder(self.path).records(METRICS)

    @property
    def evals(self) -> list[dict[str, Any]]:
        """One dict for each evaluation on the development set."""
        return RunFolder(self.path).records(EVALS)

    @property
    def last(self) -> Path | None:
        """The newest checkpoint. None before the first is saved."""
        saved = self._checkpoints()
        return saved[max(saved)] if saved else None

    @property
    def best(self) -> Path | None:
        """The checkpoint that did best on the development set. None with no evaluation."""
        saved = self._checkpoints()
        step = best_step([record for record in self.evals if record["step"] in saved])
        return saved[step] if step else None

    def _checkpoints(self) -> dict[int, Path]:
        checkpoints = NamedRun(RunFolder(self.path)).checkpoints
        return {step: checkpoints.path(step) for step in checkpoints.records()}


def load_run(folder: str | os.PathLike[str]) -> Run:
    """Open a run folder, finished or not. A name such as RUN:best opens the run too."""
    with file_errors_explained():
        return Run(find_run(os.fspath(folder)).folder.path)
