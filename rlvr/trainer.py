"""The algorithm: problems, rollouts, rewards, advantages, update."""

import time
from collections.abc import Sequence
from itertools import islice

from rlvr.algo.advantages import step_advantages
from rlvr.algo.returns import group_returns, is_mixed
from rlvr.monitor.metrics import GAP_ALARM, batch_metrics, policy_metrics
from rlvr.plan import Plan
from rlvr.runs.records import rollout_records
from rlvr.types import Group, Record
from rlvr.workflows.base_trainer import BaseTrainer, Batch


class Trainer(BaseTrainer):
    def __init__(self, plan: Plan) -> None:
        train, rollout, problems = plan.config.train, plan.config.rollout, plan.data.train
        super().__init__(plan, plan.config.loss, train.updates_per_batch, len(problems))
        self._player = self.player("train", problems, train.prompts_per_step, rollout.group_size, rollout.temperature)

    def roll_out(self, step: int) -> Batch:
        """One round of problems; under dynamic sampling, more until enough groups are mixed."""
        config, began, scoring = self._plan.config, time.perf_counter(), 0.0
        indices: list[int] = []
        groups: list[Group] = []
        for dealt in islice(self.dealer.rounds(), config.train.max_rounds):
            prompts = [self._plan.data.train[index] for index in dealt]
            played, seconds = self._player.play(prompts, (config.seed, "train", step), first=len(groups))
            indices, groups, scoring = indices + dealt, groups + played, scoring + seconds
            if sum(is_mixed(group_returns(group, config)) for group in groups) >= config.train.prompts_per_step:
                break
        return Batch(step, indices, groups, {"sample": time.perf_counter() - began - scoring, "reward": scoring})

    def update(self, batch: Batch) -> tuple[Record, Sequence[Record]]:
        config, groups = self._plan.config, batch.groups
        returns = [group_returns(group, config) for group in groups]
        mixed = [is_mixed(each) for each in returns]
        kept = [index for index in range(len(groups)) if mixed[index] or config.train.max_rounds == 1]
        advantages = step_advantages([returns[index] for index in kept], config.loss.advantage_scale)
        update, metrics = self.learn(batch, [groups[index] for index in kept], advantages)
        self.dealer = self.dealer.after(batch.indices, [each[0] for each in returns])

        metrics |= batch_metrics(groups, mixed, config.train)
        metrics |= policy_metrics(groups, update, batch.seconds["sample"], GAP_ALARM[self._plan.dtype])
        by_index, zeros = dict(zip(kept, advantages, strict=True)), [(0.0,)] * config.rollout.group_size
        logged = [by_index.get(index, zeros) for index in range(len(groups))]
        return metrics, list(rollout_records(batch.step, groups, logged))
