"""A model in training, whatever it is trained on: its optimiser, its place in the data, and its evaluation."""

import os
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import torch.utils.deterministic

from rlvr.algo.advantages import Advantage
from rlvr.algo.curriculum import PromptSampler
from rlvr.config.training import LossConfig
from rlvr.engine.backend import Backend, Purpose
from rlvr.hardware import peak_memory_gib
from rlvr.learner.learner import Learner, Update
from rlvr.learner.optimizer import Optimizer
from rlvr.learner.schedule import learning_rate
from rlvr.models.weights import read_weights
from rlvr.monitor.metrics import eval_metrics, update_metrics
from rlvr.plan import Plan
from rlvr.rollout.player import Player
from rlvr.types import Group, Prompt, Record


@dataclass(frozen=True)
class Batch:
    step: int
    indices: list[int]  # of the groups' problems
    groups: list[Group]
    seconds: dict[str, float]  # by phase; each ends by reading from the device


class BaseTrainer(ABC):
    def __init__(self, plan: Plan, loss: LossConfig, updates: int, problems: int) -> None:
        self._plan, config = plan, plan.config
        if config.deterministic:  # read when cuBLAS is first used
            os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        self.model = plan.folder.load(plan.device, plan.dtype)
        self.optimizer = Optimizer(self.model, config.optim)
        self.dealer = PromptSampler(config, problems)
        if self.optimizer.has_masters:  # the file may hold digits that the parameters lost
            read_weights(plan.folder.path, self.model.spec, self.optimizer.masters)
        if plan.resume and plan.done:
            self.optimizer.load_state_dict(plan.resume.checkpoints.read_optimizer(plan.done))
            self.dealer = self.dealer.restored(plan.resume.checkpoints.read_order(plan.done))
        self.backend = Backend(self.model, config.rollout)
        self._learner = Learner(
            self.model,
            self.optimizer,
            loss,
            config.rollout,
            plan.sizes.micro_batch_tokens,
            plan.sizes.recompute,
            self.backend.logprob_kernels,
            updates,
            plan.reference.load(plan.device, plan.dtype).requires_grad_(False) if plan.reference else None,
            plan.ranks,
        )

    @abstractmethod
    def roll_out(self, step: int) -> Batch:
        """The half of a step that changes nothing, and so can be abandoned."""

    @abstractmethod
    def update(self, batch: Batch) -> tuple[Record, Sequence[Record]]:
        """The other half. Returns the step's metrics and rollout records."""

    def evaluate(self, step: int) -> Record:
        """With the same random numbers at every step, so that differences between steps are the model's."""
        config, problems = self._plan.config, self._plan.data.dev
        player = self.player("eval", problems, len(problems), config.eval.samples, config.eval_temperature)
        groups, _ = player.play(problems, (config.seed, "eval"))
        return {"step": step, **eval_metrics(groups), "right_by_problem": [group.right for group in groups]}

    def player(self, purpose: Purpose, prompts: Sequence[Prompt], count: int, size: int, temperature: float) -> Player:
        """For groups of `size` on `count` of the prompts at a time."""
        plan, room = self._plan, self._plan.capacity(prompts, count, size)
        return self.backend.player(purpose, plan.config, plan.folder, plan.reward, temperature, size, room, plan.ranks)

    def learn(
        self, batch: Batch, groups: Sequence[Group], advantages: Sequence[Sequence[Advantage]]
    ) -> tuple[Update, dict[str, Any]]:
        """Update on `groups` of the batch. Also returns the metrics that every kind of step has."""
        config, began = self._plan.config, time.perf_counter()
        self.optimizer.set_rate(rate := learning_rate(batch.step, config.train.steps, config.optim))
        with _deterministic_algorithms(config.deterministic):
            update = self._learner.step(groups, advantages)
        metrics = update_metrics(update, rate, {**batch.seconds, "update": time.perf_counter() - began})
        device = self.model.device
        return update, {
            "step": batch.step,
            **metrics,
            "device": device.type,
            "peak_memory_gib": peak_memory_gib(device),
        }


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
