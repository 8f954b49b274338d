"""`rlvr probe`: sample a few training problems, and forecast a run's signal and time. Nothing is kept."""

import math
import time
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from rlvr.algo.curriculum import batch_at
from rlvr.config import Config
from rlvr.console import RolloutProgress, say
from rlvr.distributed import Ranks
from rlvr.monitor.forecast import describe_forecast, forecast, remedy
from rlvr.monitor.statistics import expected_rounds
from rlvr.plan import Plan, announce, plan_run
from rlvr.rollout import cache_shape
from rlvr.runs.folder import RunFolder
from rlvr.runtime import Runtime, open_runtime
from rlvr.trainer import roll_out
from rlvr.types import Objects, TrainSample


def probe(config: Config, objects: Objects) -> dict[str, Any]:
    one_round = replace(config, train=replace(config.train, max_rounds=1))
    with TemporaryDirectory() as scratch:
        announce(plan := plan_run("probe", one_round, objects, RunFolder(Path(scratch)), Ranks()))
        with open_runtime(plan) as runtime:
            # Shuffled even if the run is not, since a file may be sorted by difficulty.
            prompts = batch_at(plan.data.train, 0, min(config.probe.problems, len(plan.data.train)), config.seed)
            wanted = cache_shape(config, prompts, len(prompts), config.probe_samples)
            worker = runtime.worker(wanted, config.rollout.temperature)
            began = time.perf_counter()
            groups, _ = worker.roll_out(prompts, (config.seed, "probe"), progress=RolloutProgress(wanted.rows).show)
            per_rollout = (time.perf_counter() - began) / wanted.rows
            del worker  # the update may need its cache's memory
            found = forecast(groups, config)
            step = _step_seconds(runtime, config, found["group_sizes"][str(config.rollout.group_size)]["mixed"])
    total = config.train.steps * step + _evaluated_rollouts(plan) * per_rollout
    found |= {"step_seconds": step, "run_seconds": total, "remedy": remedy(found)}
    for line in describe_forecast(found):
        say(line)
    return found


def _step_seconds(runtime: Runtime, config: Config, mixed: float) -> float:
    """From one round of the run's own sampling, and updates in which no group and every group has signal."""
    batch = roll_out(runtime, 1)
    runtime.lend_pool()

    def update_seconds(advantage: float) -> float:
        advantages, began = [(advantage,)] * config.rollout.group_size, time.perf_counter()
        samples = [TrainSample.of_group(group, advantages, config.loss.mask_truncated) for group in batch.groups]
        runtime.learner.step(samples, rate=0.0)  # so that no weight moves
        return time.perf_counter() - began

    _, silent, full = map(update_seconds, (0.0, 0.0, 1.0))  # the first allocates the optimiser's state
    rounds = expected_rounds(mixed, config.train.prompts_per_step, config.train.max_rounds)
    return rounds * sum(batch.seconds.values()) + silent + rounds * mixed * max(0.0, full - silent)


def _evaluated_rollouts(plan: Plan) -> int:
    config = plan.config
    evaluations = 1 + math.ceil(config.train.steps / config.eval.every) if plan.evaluates else 0
    return evaluations * len(plan.data.dev) * plan.data.samples(config.eval.samples)
