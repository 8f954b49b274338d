"""`rlvr train` and `rlvr sft`: start or resume a run, take its steps, and say how it went."""

import shlex
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any, Literal

import torch

from rlvr.config import Config
from rlvr.config.outputs import RunConfig
from rlvr.console import StepProgress, say, warn
from rlvr.distributed import join_ranks
from rlvr.errors import ResumableError, RewardError, Stopped
from rlvr.hardware import memory_errors_explained
from rlvr.lab.warm_up import warm_up
from rlvr.monitor.logger import Logger
from rlvr.monitor.summary import best_step, summarise
from rlvr.monitor.tracker import Tracker
from rlvr.plan import Plan, plan_run
from rlvr.runs.checkpoints import Checkpoints, provenance
from rlvr.runs.claim import claim
from rlvr.runs.folder import EVALS, METRICS, RunFolder
from rlvr.runs.manifest import build_manifest
from rlvr.runs.settings import settings
from rlvr.runs.stopping import StopSignals
from rlvr.supervised import Teacher
from rlvr.trainer import Trainer
from rlvr.types import Record
from rlvr.workflows.announcement import announce
from rlvr.workflows.base_trainer import BaseTrainer


def train(config: Config, command: Literal["train", "sft"] = "train") -> None:
    """Every rank runs this. The main one alone writes and speaks."""
    ranks = join_ranks(config.device)
    with ExitStack() as stack, memory_errors_explained():
        run = ranks.lead(lambda: stack.enter_context(claim(config.run.dir, resume=config.resume is not None)))
        plan = ranks.together(lambda: plan_run(command, config, run, ranks))
        ranks.lead(lambda: announce(plan))
        if plan.warms_up:
            ranks.lead(lambda: warm_up(config, plan.data.train, plan.folder, run))
        trainer = ranks.together(lambda: Teacher(plan) if command == "sft" else Trainer(plan))
        signals = stack.enter_context(StopSignals(ranks))
        # The folder is written only now, so a run that cannot start leaves nothing behind.
        stored, manifest = ranks.lead(lambda: _write_folder(plan, trainer, run))
        checkpoints = Checkpoints(run, manifest["run_id"])
        with _logging(plan, checkpoints, stored) as logger:
            _Loop(plan, trainer, logger, checkpoints, provenance(manifest), signals).run()
        if ranks.main:
            _conclude(checkpoints, config.train.steps)


class _Loop:
    def __init__(
        self,
        plan: Plan,
        trainer: BaseTrainer,
        logger: Logger | None,
        checkpoints: Checkpoints,
        origin: dict[str, Any],
        signals: StopSignals,
    ) -> None:
        self._plan, self._trainer, self._logger, self._signals = plan, trainer, logger, signals
        self._checkpoints, self._origin, self._lead = checkpoints, origin, plan.ranks.lead
        self._evals = self._lead(lambda: checkpoints.run.records(EVALS))
        self._done = self._saved = plan.done

    def run(self) -> None:
        try:
            self._close_step()  # a kill may have cut this short
            for step in range(self._done + 1, self._plan.config.train.steps + 1):
                with self._abandonable():
                    batch = self._trainer.roll_out(step)
                self._record(*self._trainer.update(batch))
                self._close_step()
            self._signals.check()  # or a sweep would go on to its next run
        except (Stopped, RewardError):
            self._save()
            if self._saved and self._logger:
                say(f"Saved after step {self._saved}.")
            raise

    @contextmanager
    def _abandonable(self) -> Iterator[None]:
        try:
            with self._signals.safe():
                yield
        except (MemoryError, torch.OutOfMemoryError):
            if self._plan.ranks.size == 1:  # other ranks would not know to join in
                self._save()
            raise

    def _record(self, metrics: Record, rollouts: Sequence[Record]) -> None:
        self._lead(lambda: self._logger.step(metrics, rollouts) if self._logger else None)
        self._done = metrics["step"]

    def _close_step(self) -> None:
        """Save, evaluate and prune, as far as each is due."""
        config, step = self._plan.config, self._done

        def due(every: int) -> bool:
            return step == config.train.steps or (every > 0 and step % every == 0)

        if due(config.checkpoint.every):
            self._save()
        if self._plan.evaluates and due(config.eval.every) and all(each["step"] != step for each in self._evals):
            with self._abandonable():
                record = self._trainer.evaluate(step)
            self._lead(lambda: self._logger.evaluation(record) if self._logger else None)
            self._evals.append(dict(record))
            if best_step(self._evals) == step:
                self._save()
        if self._saved == step:
            self._prune()

    def _save(self) -> None:
        if self._saved != self._done:
            state = self._plan.folder, self._trainer.optimizer, self._trainer.dealer.state(), self._origin
            self._lead(lambda: self._checkpoints.save(self._done, *state))
            self._saved = self._done
            self._prune()

    def _prune(self) -> None:
        self._lead(lambda: self._checkpoints.prune(self._plan.config.checkpoint.keep, best_step(self._evals)))


def _write_folder(plan: Plan, trainer: BaseTrainer, run: RunFolder) -> tuple[dict[str, Any], dict[str, Any]]:
    """Returns the settings as stored, and the manifest."""
    reward = replace(plan.config.reward, allow_change=False)
    config = replace(plan.config, resume=None, run=RunConfig(str(run.path)), reward=reward)
    manifest = build_manifest(plan, config, trainer.backend.record)
    run.write(config, manifest, plan.data.sealed)
    if plan.resume:
        plan.resume.go_back()
    return settings(config), manifest


@contextmanager
def _logging(plan: Plan, checkpoints: Checkpoints, stored: dict[str, Any]) -> Iterator[Logger | None]:
    if not plan.ranks.main:
        yield None
        return
    run = checkpoints.run
    say(f"Run folder: {run.path}")
    tracker = Tracker(plan.config.wandb, checkpoints.run_id, run, stored)
    try:
        with StepProgress(plan.done, plan.config.train.steps) as progress:
            yield Logger(run, progress, tracker)
    except BaseException as error:
        tracker.close(failed=True)
        if isinstance(error, KeyboardInterrupt | ResumableError | OSError | MemoryError | torch.OutOfMemoryError):
            warn(f"The run stopped early. To continue it: rlvr {plan.command} resume={shlex.quote(str(run.path))}")
        raise
    tracker.close(failed=False)


def _conclude(checkpoints: Checkpoints, last: int) -> None:
    evals = checkpoints.run.records(EVALS)
    for line in summarise(checkpoints.run.records(METRICS), evals):
        say(line)
    say(f"The model is in {checkpoints.path(last)}")
    if (best := best_step(evals)) and best != last and best in checkpoints.steps():
        say(f"The best on the development set is {checkpoints.path(best)}")
