"""`rlvr probe`: sample a few training problems, and forecast a run's signal and time. Nothing is kept."""

import json
import math
import time
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from rlvr.config import Config
from rlvr.console import RolloutProgress, say
from rlvr.data.dataset import batch_at
from rlvr.distributed import Ranks
from rlvr.hardware import memory_errors_explained
from rlvr.lab.warm_up import warm_up
from rlvr.monitor.forecast import describe_forecast, forecast, remedy
from rlvr.monitor.statistics import expected_rounds
from rlvr.plan import Plan, plan_run
from rlvr.runs.folder import RunFolder
from rlvr.trainer import Trainer
from rlvr.workflows.announcement import announce


def probe(config: Config) -> None:
    # At a rate of 0, an update can be timed without moving a weight.
    still = replace(config, optim=replace(config.optim, lr=0.0), train=replace(config.train, max_rounds=1))
    with TemporaryDirectory() as scratch, memory_errors_explained():
        plan = plan_run("probe", still, run := RunFolder(Path(scratch)), Ranks())
        announce(plan)
        if plan.warms_up:
            warm_up(config, plan.data.train, plan.folder, run)
        trainer, size = Trainer(plan), config.probe_samples
        # Shuffled even if the run is not, since a file may be sorted by difficulty.
        prompts = batch_at(plan.data.train, 1, min(config.probe.problems, len(plan.data.train)), config.seed)
        player = trainer.player("eval", prompts, len(prompts), size, config.rollout.temperature)
        began = time.perf_counter()
        groups, _ = player.play(prompts, (config.seed, "probe"), progress=RolloutProgress(len(prompts) * size).show)
        per_rollout = (time.perf_counter() - began) / (len(prompts) * size)
        del player  # the update may need its cache's memory
        found = forecast(groups, config)
        step = _step_seconds(trainer, config, found["group_sizes"][str(config.rollout.group_size)]["mixed"])
    total = config.train.steps * step + _evaluated_rollouts(plan) * per_rollout
    found |= {"step_seconds": step, "run_seconds": total, "remedy": remedy(found)}
    for line in describe_forecast(found):
        say(line)
    print(json.dumps(found))


def _step_seconds(trainer: Trainer, config: Config, mixed: float) -> float:
    """From one round of the run's own sampling, and updates in which no group and every group has signal."""
    batch = trainer.roll_out(1)

    def update_seconds(advantage: float) -> float:
        advantages = [[(advantage,)] * config.rollout.group_size] * len(batch.groups)
        return trainer.learn(batch, batch.groups, advantages)[1]["update_seconds"]

    _, silent, full = map(update_seconds, (0.0, 0.0, 1.0))  # the first allocates the optimiser's state
    rounds = expected_rounds(mixed, config.train.prompts_per_step, config.train.max_rounds)
    return rounds * sum(batch.seconds.values()) + silent + rounds * mixed * max(0.0, full - silent)


def _evaluated_rollouts(plan: Plan) -> int:
    config = plan.config
    evaluations = 1 + math.ceil(config.train.steps / config.eval.every) if plan.evaluates else 0
    return evaluations * len(plan.data.dev) * config.eval.samples
