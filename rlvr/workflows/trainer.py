"""A policy in training: the algorithm's step, and its evaluation."""

import time
from collections.abc import Sequence
from typing import Any

import torch

from rlvr.model.weights import read_weights
from rlvr.objectives.advantages import group_advantages
from rlvr.rollout import score_groups
from rlvr.runs.metrics import GAP_ALARM, eval_metrics, rollout_records, step_metrics
from rlvr.sampler.step import Sampling
from rlvr.tasks.dataset import batch_at
from rlvr.update.learner import Learner
from rlvr.update.optimizer import Optimizer
from rlvr.workflows.backend import Backend
from rlvr.workflows.hardware import peak_memory_gib
from rlvr.workflows.plan import Plan


class Trainer:
    def __init__(self, plan: Plan) -> None:
        self._plan, config = plan, plan.config
        self.model = plan.folder.load(plan.device, plan.dtype)
        self.optimizer = Optimizer(self.model, config.optim)
        if self.optimizer.has_masters:  # the file may hold digits that the parameters lost
            read_weights(plan.folder.path, self.model.spec, self.optimizer.masters)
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
        self._sampler = self.backend.sampler(
            "train", self._sampling(config.rollout.temperature), config.rollout.group_size, plan.train_capacity
        )

    def step(self, step: int) -> tuple[dict[str, Any], Sequence[dict[str, Any]]]:
        """Take a step; returns its metrics and rollout records. Each phase ends by reading from the device."""
        plan, config = self._plan, self._plan.config
        began = time.perf_counter()
        shuffle_seed = config.seed if config.data.shuffle else None
        prompts = batch_at(plan.data.train, step, config.train.prompts_per_step, shuffle_seed)
        completions = self._sampler.sample([each.ids for each in prompts], (config.seed, "train", step))
        sampled = time.perf_counter()
        groups = score_groups(prompts, completions, plan.folder.tokenizer, plan.reward)
        advantages = group_advantages(torch.tensor([each.rewards for each in groups], dtype=torch.float64)).tolist()
        scored = time.perf_counter()
        update = self._learner.step(groups, advantages)
        seconds = {
            "sample": sampled - began,
            "reward": scored - sampled,
            "update": time.perf_counter() - scored,
        }

        metrics = step_metrics(step, groups, update, seconds, GAP_ALARM[plan.dtype])
        metrics["peak_memory_gib"] = peak_memory_gib(plan.device)
        return metrics, list(rollout_records(step, groups, advantages))

    def evaluate(self, step: int) -> dict[str, Any]:
        """Score the development set: greedily for one sample a problem, else sampled as in training."""
        plan, config = self._plan, self._plan.config
        temperature = config.rollout.temperature if config.eval.samples > 1 else 0.0
        sampler = self.backend.sampler("eval", self._sampling(temperature), config.eval.samples, plan.eval_capacity)
        completions = sampler.sample([each.ids for each in plan.data.dev], (config.seed, "eval", step))
        return eval_metrics(step, score_groups(plan.data.dev, completions, plan.folder.tokenizer, plan.reward))

    def _sampling(self, temperature: float) -> Sampling:
        config, stop_ids = self._plan.config, self._plan.folder.tokenizer.stop_ids
        return Sampling(temperature, config.rollout.top_p, config.logprob_temperature, stop_ids)
