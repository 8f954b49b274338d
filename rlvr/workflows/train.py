"""`rlvr train`: start or resume a run, take its steps, and say how it went."""

import shlex
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from rlvr.config import Config, RunConfig
from rlvr.errors import RewardError
from rlvr.runs.checkpoints import Checkpoints
from rlvr.runs.folder import EVALS, METRICS, RunFolder, new_run_path, settings
from rlvr.runs.logger import Logger
from rlvr.runs.summary import summarise
from rlvr.runs.terminal import StepProgress, say, warn
from rlvr.runs.tracker import Mode, Tracker, resolve_mode
from rlvr.workflows.hardware import memory_errors_explained
from rlvr.workflows.plan import Plan, plan_run
from rlvr.workflows.trainer import Trainer


def train(config: Config) -> None:
    with memory_errors_explained():
        wandb_mode = resolve_mode(config.wandb)
        plan = plan_run(config)
        _announce(plan)
        trainer = Trainer(plan)
        # The folder is touched only now, so a run that cannot start leaves nothing behind.
        run = RunFolder(Path(config.run.dir) if config.run.dir else new_run_path())
        checkpoints = Checkpoints(run.path)
        if plan.done:
            checkpoints.restore_optimizer(plan.done, trainer.optimizer)
        with _logging(plan, run, wandb_mode) as logger:
            _take_steps(plan, trainer, logger, checkpoints)
    for line in summarise(run.records(METRICS), run.records(EVALS)):
        say(line)
    say(f"The model is in {checkpoints.path(config.train.steps)}")


def _take_steps(plan: Plan, trainer: Trainer, logger: Logger, checkpoints: Checkpoints) -> None:
    config = plan.config

    def due(step: int, every: int) -> bool:
        return step == config.train.steps or (every > 0 and step % every == 0)

    def save(step: int) -> None:
        checkpoints.save(step, plan.folder, trainer.optimizer, config.checkpoint.keep)

    evaluated = {record["step"] for record in logger.folder.records(EVALS)}
    if plan.evaluates and due(plan.done, config.eval.every) and plan.done not in evaluated:
        logger.evaluation(trainer.evaluate(plan.done))
    done = plan.done
    try:
        for step in range(done + 1, config.train.steps + 1):
            logger.step(*trainer.step(step))
            done = step
            if due(step, config.checkpoint.every):
                save(step)
            if plan.evaluates and due(step, config.eval.every):
                logger.evaluation(trainer.evaluate(step))
    except RewardError:
        if done and done not in checkpoints.steps():
            save(done)
        raise


@contextmanager
def _logging(plan: Plan, run: RunFolder, wandb_mode: Mode) -> Iterator[Logger]:
    config = replace(plan.config, resume=None, run=RunConfig(str(run.path)))
    manifest = _manifest(plan)
    run.write(config, manifest)
    run.rewind(plan.done)
    say(f"Run folder: {run.path}")
    tracker = Tracker(wandb_mode, config.wandb.project, manifest["run_id"], run.path, settings(config))
    try:
        with StepProgress(plan.done, config.train.steps) as progress:
            yield Logger(run, progress, tracker)
    except BaseException:
        tracker.close(failed=True)
        warn(f"The run stopped early. To continue it: rlvr train resume={shlex.quote(str(run.path))}")
        raise
    tracker.close(failed=False)


def _manifest(plan: Plan) -> dict[str, Any]:
    if plan.stored:
        return {**plan.stored, "resumes": [*plan.stored["resumes"], {"step": plan.done, **plan.setup()}]}
    return {
        "run_id": uuid.uuid4().hex[:12],
        **plan.setup(),
        "model": {"name": plan.folder.name, "commit": plan.folder.commit},
        **plan.identity(),
        "data_sources": plan.data.sources,
        "dropped_rows": [asdict(row) for row in plan.data.dropped],
        "resumes": [],
    }


def _announce(plan: Plan) -> None:
    data, setup = plan.data, plan.setup()
    say(f"Model: {plan.folder.name}, in {setup['dtype']} on {setup['device_name']}")
    say(f"Problems: {len(data.train)} for training, {len(data.dev)} for development")
    if data.dropped:
        warn(f"Rows left out: {len(data.dropped)}, listed in manifest.json. The first is {data.dropped[0]}.")
    if not plan.folder.tokenizer.stop_ids:
        warn("The model names no end-of-text token, so every rollout will run to rollout.max_new_tokens.")
    if plan.stored:
        say(f"Resuming after step {plan.done}")
