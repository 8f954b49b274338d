"""A policy in training: the two halves of the algorithm's step, and its evaluation."""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import torch.utils.deterministic

from rlvr.model.weights import read_weights
from rlvr.objectives.advantages import group_advantages
from rlvr.rollout import score_groups
from rlvr.runs.metrics import GAP_ALARM, eval_metrics, rollout_records, step_metrics
from rlvr.tasks.dataset import batch_at
from rlvr.types import Group
from rlvr.update.learner import Learner
from rlvr.update.optimizer import Optimizer
from rlvr.workflows.backend import Backend
from rlvr.workflows.hardware import peak_memory_gib
from rlvr.workflows.plan import Plan, sampling


@dataclass(frozen=True)
class Batch:
    step: int
    groups: list[Group]
    seconds: dict[str, float]  # by phase; each ends by reading from the device


class Trainer:
    def __init__(self, plan: Plan) -> None:
        self._plan, config = plan, plan.config
        if config.deterministic:  # read when cuBLAS is first used
            os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        self.model = plan.folder.load(plan.device, plan.dtype)
        self.optimizer = Optimizer(self.model, config.optim)
        if self.optimizer.has_masters:  # the file may hold digits that the parameters lost
            read_weights(plan.folder.path, self.model.spec, self.optimizer.masters)
        if plan.resume and plan.done:
            self.optimizer.load_state_dict(plan.resume.checkpoints.read_optimizer(plan.done))
        self.backend = Backend(self.model, config.rollout)
        self._learner = Learner(
            self.model,
            self.optimizer,
            config.loss,
            config.logprob_temperature,
            plan.sizes.micro_batch_tokens,
            plan.sizes.recompute,
            self.backend.logprob_kernels,
        )
        drawing = sampling(config, plan.folder, config.rollout.temperature)
        self._sampler = self.backend.sampler("train", drawing, config.rollout.group_size, plan.train_capacity)

    def roll_out(self, step: int) -> Batch:
        """Problems, rollouts, rewards."""
        plan, config = self._plan, self._plan.config
        began = time.perf_counter()
        prompts = batch_at(plan.data.train, step, config.train.prompts_per_step, config.shuffle_seed)
        completions = self._sampler.sample([each.ids for each in prompts], (config.seed, "train", step))
        sampled = time.perf_counter()
        groups = score_groups(prompts, completions, plan.folder.tokenizer, plan.reward)
        return Batch(step, groups, {"sample": sampled - began, "reward": time.perf_counter() - sampled})

    def update(self, batch: Batch) -> tuple[dict[str, Any], list[dict[str, Any]]]:
        """Advantages, update, and the step's metrics and rollout records."""
        plan, groups = self._plan, batch.groups
        began = time.perf_counter()
        advantages = group_advantages(torch.tensor([each.rewards for each in groups], dtype=torch.float64)).tolist()
        with _deterministic_algorithms(plan.config.deterministic):
            update = self._learner.step(groups, advantages)
        seconds = {**batch.seconds, "update": time.perf_counter() - began}
        metrics = step_metrics(batch.step, groups, update, seconds, GAP_ALARM[plan.dtype])
        metrics |= {"device": self.model.device.type, "peak_memory_gib": peak_memory_gib(plan.device)}
        return metrics, list(rollout_records(batch.step, groups, advantages))

    def evaluate(self, step: int) -> dict[str, Any]:
        """With the same random numbers at every step, so that differences between steps are the model's."""
        plan, config = self._plan, self._plan.config
        drawing = sampling(config, plan.folder, config.eval_temperature)
        sampler = self.backend.sampler("eval", drawing, config.eval.samples, plan.eval_capacity)
        completions = sampler.sample([each.ids for each in plan.data.dev], (config.seed, "eval"))
        groups = score_groups(plan.data.dev, completions, plan.folder.tokenizer, plan.reward)
        return {"step": step, **eval_metrics(groups)}


@contextmanager
def _deterministic_algorithms(wanted: bool) -> Iterator[None]:
    """Only backward needs these: the sampler has no atomic sums, and their scatters might not be capturable."""
    switch = wanted and not torch.are_deterministic_algorithms_enabled()
    if switch:
        torch.use_deterministic_algorithms(True)
        torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    try:
        yield
    finally:
        if switch:
            torch.use_deterministic_algorithms(False)
