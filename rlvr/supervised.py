"""`rlvr sft`'s step. Cross-entropy is the policy gradient of given responses, each with an advantage of 1."""

from collections.abc import Sequence

from rlvr.config.training import CROSS_ENTROPY
from rlvr.plan import Plan
from rlvr.runs.records import rollout_records
from rlvr.types import Record
from rlvr.workflows.base_trainer import BaseTrainer, Batch


class Teacher(BaseTrainer):
    def __init__(self, plan: Plan) -> None:
        super().__init__(plan, CROSS_ENTROPY, 1, len(plan.targets))

    def roll_out(self, step: int) -> Batch:
        indices = next(self.dealer.rounds())
        return Batch(step, indices, [self._plan.targets[index] for index in indices], {})

    def update(self, batch: Batch) -> tuple[Record, Sequence[Record]]:
        advantages = [[(1.0,)]] * len(batch.groups)
        _, metrics = self.learn(batch, batch.groups, advantages)
        self.dealer = self.dealer.after(batch.indices, [group.rewards for group in batch.groups])
        return metrics, list(rollout_records(batch.step, batch.groups, advantages))
