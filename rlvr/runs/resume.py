"""Where a stored run picks up again, whether it is still the same run, and which model it goes on from."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path
from typing import Any

from rlvr.config import Config, flatten
from rlvr.console import say, warn
from rlvr.errors import UserError
from rlvr.models.folder import ModelFolder, content_sha256, open_model
from rlvr.runs.checkpoints import Checkpoints
from rlvr.runs.claim import START
from rlvr.runs.evals import has_stalled
from rlvr.runs.folder import EVALS, METRICS, REWOUND, ROLLOUTS, RunFolder
from rlvr.runs.history import History, open_checked, read_history
from rlvr.runs.settings import LENGTH, MEASURE, RATE_AND_BATCH, differences, dotted, frozen, only, recorded_settings
from rlvr.runs.shapes import EvalLine
from rlvr.runs.stored import StoredRun
from rlvr.types import Objects


@dataclass(frozen=True)
class Resume:
    stored: StoredRun
    checkpoints: Checkpoints
    step: int  # of the newest sound checkpoint; 0 if there is none
    logged: int  # the last step in the logs
    unusable: dict[int, str]  # newer checkpoints, and what is wrong with each
    ended: bool  # whether it has no step left to take
    changes: Sequence[str]  # of the settings that decide what the later steps do, in words
    reread: Sequence[str] = ()  # what this release reads differently from the one that took the last step

    @property
    def rows_renumbered(self) -> bool:
        """Whether the checkpoint counts the problems otherwise than they are counted now."""
        return bool({"rows", "targets"} & {*self.reread}) or self.step <= self.stored.steps_on_other_rows

    def sizes(self, config: Config) -> dict[str, Any] | None:
        """Of cache and micro-batch, as the run had them. Another batch gets its own."""
        batches = {
            (settings.train.prompts_per_step, settings.rollout.group_size) for settings in (self.stored.config, config)
        }
        return self.stored.latest("sizes") if len(batches) == 1 else None

    def check_start(self, source: Path) -> None:
        """A local starting model is known by its hash. A checkpoint can do without it, but not contradict it."""
        first = self.stored.manifest["model"]
        if first["sha256"] and source.is_dir() and (found := content_sha256(source)) != first["sha256"]:
            raise self.stored.refusal(differences({"model.sha256": first["sha256"]}, {"model.sha256": found}))

    def check_can_go_on(self) -> None:
        if self.step and not self.ended and not self.checkpoints.has_optimizer(self.step):
            damage = "".join(
                f"Its checkpoint of step {step} is damaged: {fault}. " for step, fault in self.unusable.items()
            )
            raise UserError(
                f"{self.stored.folder.path} cannot be trained further. {damage}The optimiser's state of step "
                f"{self.step} was deleted, by rlvr clean or under checkpoint.optimizer=last. To start a new run from "
                f"its weights, give model.name={self.checkpoints.path(self.step)} and another run.dir."
            )

    def go_back(self) -> None:
        """Leave the folder as it was after `step`. What came later is moved aside, not deleted."""
        for step, fault in self.unusable.items():
            aside = self.checkpoints.set_aside(step)
            warn(f"The checkpoint of step {step} cannot be used: {fault}. It is now called {aside.name}.")
        self.checkpoints.run.rewind(self.step)
        say(f"Resuming after step {self.step}")
        if self.changes:
            say(f"From here on: {'; '.join(self.changes)}. The manifest records this.")
        if self.reread:
            warn(
                f"This release reads the run's {' and '.join(self.reread)} differently, after a correction. The run "
                "goes on under the new reading, and its manifest records that."
            )
        if self.logged > self.step:
            say(f"Steps {self.step + 1} to {self.logged} have no checkpoint. Their log lines are now in {REWOUND}/.")


def find_resume(run: RunFolder, command: str, config: Config) -> Resume:
    """Changes nothing on the disk, since the resume may yet be refused."""
    stored = StoredRun(run, manifest := run.read_manifest(), "resumed")
    if manifest["command"] != command:
        raise UserError(
            f"{run.path} is a run of rlvr {manifest['command']}, and only that resumes it. To start a new run from "
            "its weights, give a checkpoint as model.name."
        )
    before, now = dotted(stored.config), dotted(config)
    recorded = frozen(before | recorded_settings(manifest))
    if manifest["model"]["sha256"] and Path(config.model.name).is_absolute() and Path(config.model.name).is_dir():
        del recorded["model.name"]  # it may have moved, and is compared by its hash
    if changes := differences(recorded, now):
        raise stored.refusal(changes)
    checkpoints, step, unusable = stored.checkpoints, 0, {}
    for candidate in reversed(checkpoints.steps()):
        if (fault := checkpoints.fault(candidate)) is None:
            step = candidate
            break
        unusable[candidate] = fault
    if unusable and not step:
        newest = max(unusable)
        raise UserError(
            f"{checkpoints.path(newest)} cannot be used: {unusable[newest]}, and there is no sound checkpoint before "
            "it. Restore it, or move the run's step-* folders away to start again from the beginning."
        )
    if step > config.train.steps:
        raise UserError(f"{run.path} is at step {step}, past train.steps={config.train.steps}. Raise train.steps.")
    if record := checkpoints.record(step):
        # Checkpoints of earlier releases do not count the evaluations, but the first came before any step.
        at_start = manifest["data"]["dev"]["problems"] and flatten(manifest["config"]).get("eval.every")
        _check_logs(stored, step, record.get("evaluations", int(bool(at_start))))
    logged = max((metrics["step"] for metrics in run.between(METRICS, step + 1, math.inf)), default=step)
    changes = differences(only(before, (*RATE_AND_BATCH, *MEASURE, *LENGTH)), now)
    watched = list(run.between(EVALS, 0, step)) if config.eval.patience else []
    ended = step == config.train.steps or has_stalled(watched, config.eval.patience)
    if ended and (idle := differences(only(before, (*RATE_AND_BATCH, *MEASURE)), now)):
        raise UserError(  # or it would pass for the setting that the run had
            f"{run.path} has ended at step {step}, so this change would apply to no step: {'; '.join(idle)}. "
            f"Raise {'train.steps' if step == config.train.steps else 'eval.patience'} too, or start a new run in "
            "another run.dir. To score the run in another way, use rlvr eval."
        )
    return Resume(stored, checkpoints, step, logged, unusable, ended, changes)


def current_model(
    config: Config, objects: Objects, run: RunFolder, resume: Resume | None
) -> tuple[ModelFolder, History]:
    if resume:
        resume.check_start(run.path / START if config.model.name in objects.models else Path(config.model.name))
    if not (resume and resume.step):
        return starting_model(config, objects, run, resume)
    checkpoint = resume.checkpoints.path(resume.step)  # its bytes were checked when it was chosen
    return open_model(str(checkpoint), None, config.model), read_history(checkpoint)


def starting_model(
    config: Config, objects: Objects, run: RunFolder, resume: Resume | None
) -> tuple[ModelFolder, History]:
    """One that was given as an object is kept in the run's folder."""
    name, first = config.model.name, resume.stored.manifest["model"] if resume else None
    source = run.path / START if name in objects.models else Path(name)
    if first and first["sha256"] and not source.is_dir():
        cure = "Restore it." if name in objects.models else "If it has moved, say where with model.name=FOLDER."
        raise UserError(f"{source} is missing, and this resume needs the starting model. {cure}")
    if name not in objects.models:
        return open_checked(name, first["commit"] if first else config.model.revision, config.model)
    folder, history = open_checked(str(source), None, config.model)
    return replace(folder, name=name), history


def _check_logs(stored: StoredRun, step: int, evaluations: int) -> None:
    """Refuses logs that have lost lines. A gap in the middle of the rollouts is for the audit to find."""
    run = stored.folder

    def refusal(log: str, lost: str) -> UserError:
        return UserError(
            f"{run.path / log} lacks {lost}, though the run reached step {step}. Restore it, or start a new run with "
            "a checkpoint as model.name."
        )

    if (run.path / METRICS).is_file():
        with (run.path / METRICS).open("rb") as file:
            lines = sum(1 for _ in file)
        if lines < step:
            logged = {metrics["step"] for metrics in run.stream(METRICS)}
            raise refusal(METRICS, f"step {min(set(range(1, step + 1)) - logged)}")
    for log, wanted in product((METRICS, ROLLOUTS), (1, step)):
        if not run.has_step(log, wanted):
            raise refusal(log, f"step {wanted}")
    if not stored.has_all_rollouts(step):
        raise refusal(ROLLOUTS, f"the end of step {step}")
    # Without the evaluations, the best checkpoint would be taken for any other and pruned.
    if (found := sum(1 for _ in run.between(EVALS, 0, step, EvalLine))) < evaluations:
        raise refusal(EVALS, f"{evaluations - found} of its evaluations")
