"""`rlvr train`: start or resume a run, take its steps, and say how it went."""

import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from rlvr.config import Config, RunConfig
from rlvr.errors import ResumableError, RewardError, Stopped
from rlvr.runs.checkpoints import Checkpoints, provenance
from rlvr.runs.claim import claim
from rlvr.runs.folder import EVALS, METRICS, RunFolder
from rlvr.runs.logger import Logger
from rlvr.runs.settings import settings
from rlvr.runs.summary import best_step, summarise
from rlvr.runs.terminal import StepProgress, say, warn
from rlvr.runs.tracker import Tracker
from rlvr.workflows.hardware import memory_errors_explained
from rlvr.workflows.manifest import build_manifest
from rlvr.workflows.plan import Plan, plan_run
from rlvr.workflows.stopping import StopSignals
from rlvr.workflows.trainer import Trainer


def train(config: Config) -> None:
    with claim(config.run.dir, resume=config.resume is not None) as run, memory_errors_explained():
        plan = plan_run(config, run)
        _announce(plan)
        trainer = Trainer(plan)
        # The folder is written only now, so a run that cannot start leaves nothing behind.
        reward = replace(config.reward, allow_change=False)
        config = replace(config, resume=None, run=RunConfig(str(run.path)), reward=reward)
        manifest = build_manifest(plan, config, trainer.backend.record)
        run.write(config, manifest, plan.data.sealed)
        if plan.resume:
            plan.resume.go_back()
        checkpoints = Checkpoints(run, manifest["run_id"])
        with StopSignals() as signals, _logging(plan, run, manifest["run_id"], settings(config)) as logger:
            _Loop(plan, trainer, logger, checkpoints, provenance(manifest), signals).run()
        evals = run.records(EVALS)
        for line in summarise(run.records(METRICS), evals):
            say(line)
        say(f"The model is in {checkpoints.path(config.train.steps)}")
        if (best := best_step(evals)) and best != config.train.steps and best in checkpoints.steps():
            say(f"The best on the development set is {checkpoints.path(best)}")


class _Loop:
    def __init__(
        self,
        plan: Plan,
        trainer: Trainer,
        logger: Logger,
        checkpoints: Checkpoints,
        origin: dict[str, Any],
        signals: StopSignals,
    ) -> None:
        self._plan, self._trainer, self._logger, self._signals = plan, trainer, logger, signals
        self._checkpoints, self._origin = checkpoints, origin
        self._evals = logger.folder.records(EVALS)
        self._done = self._saved = plan.done

    def run(self) -> None:
        try:
            self._close_step()  # a kill may have cut this short
            for step in range(self._done + 1, self._plan.config.train.steps + 1):
                with self._signals.safe():
                    batch = self._trainer.roll_out(step)
                self._logger.step(*self._trainer.update(batch))
                self._done = step
                self._close_step()
            self._signals.check()  # or a sweep would go on to its next run
        except (Stopped, RewardError):
            self._save()
            if self._saved:
                say(f"Saved after step {self._saved}.")
            raise

    def _close_step(self) -> None:
        """Save, evaluate and prune, as far as each is due."""
        config, step = self._plan.config, self._done

        def due(every: int) -> bool:
            return step == config.train.steps or (every > 0 and step % every == 0)

        if due(config.checkpoint.every):
            self._save()
        if self._plan.evaluates and due(config.eval.every) and all(each["step"] != step for each in self._evals):
            with self._signals.safe():
                record = self._trainer.evaluate(step)
            self._logger.evaluation(record)
            self._evals.append(record)
            if best_step(self._evals) == step:
                self._save()
        if self._saved == step:
            self._prune()

    def _save(self) -> None:
        if self._saved != self._done:
            self._checkpoints.save(self._done, self._plan.folder, self._trainer.optimizer, self._origin)
            self._saved = self._done
            self._prune()

    def _prune(self) -> None:
        self._checkpoints.prune(self._plan.config.checkpoint.keep, best_step(self._evals))


@contextmanager
def _logging(plan: Plan, run: RunFolder, run_id: str, stored: dict[str, Any]) -> Iterator[Logger]:
    say(f"Run folder: {run.path}")
    tracker = Tracker(plan.config.wandb, run_id, run, stored)
    try:
        with StepProgress(plan.done, plan.config.train.steps) as progress:
            yield Logger(run, progress, tracker)
    except BaseException as error:
        tracker.close(failed=True)
        if isinstance(error, KeyboardInterrupt | ResumableError | OSError):
            warn(f"The run stopped early. To continue it: rlvr train resume={shlex.quote(str(run.path))}")
        raise
    tracker.close(failed=False)


def _announce(plan: Plan) -> None:
    data, setup = plan.data, plan.setup()
    say(f"Model: {plan.folder.name}, in {setup['dtype']} on {setup['device_name']}")
    say(f"Problems: {len(data.train)} for training, {len(data.dev)} for development, {len(data.sealed)} sealed")
    if data.dropped:
        warn(f"Rows left out: {len(data.dropped)}, listed in manifest.json. The first is {data.dropped[0]}.")
    if not plan.folder.tokenizer.stop_ids:
        warn("The model names no end-of-text token, so every rollout will run to rollout.max_new_tokens.")
    if "\\n" in plan.config.prompt.template.replace("\\ne", "") and "\n" not in plan.config.prompt.template:
        warn("The \\n in prompt.template is two characters, not a line break. For several lines, use prompt.file.")
