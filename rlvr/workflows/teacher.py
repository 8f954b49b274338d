"""`rlvr sft`'s step. Cross-entropy is the policy gradient of given responses, each with an advantage of 1."""

from rlvr.config.training import LossConfig
from rlvr.runs.records import rollout_records
from rlvr.workflows.plan import Plan
from rlvr.workflows.policy import Batch, Policy, Record

CROSS_ENTROPY = LossConfig("cross_entropy", tempered=False, mask_truncated=False, normaliser="tokens")


class Teacher(Policy):
    def __init__(self, plan: Plan) -> None:
        super().__init__(plan, CROSS_ENTROPY, 1, len(plan.targets))

    def roll_out(self, step: int) -> Batch:
        indices = next(self.dealer.rounds())
        return Batch(step, indices, [self._plan.targets[index] for index in indices], {})

    def update(self, batch: Batch) -> tuple[Record, list[Record]]:
        advantages = [[(1.0,)]] * len(batch.groups)
        _, metrics = self.learn(batch, batch.groups, advantages)
        self.dealer = self.dealer.after(batch.indices, [group.rewards for group in batch.groups])
        return metrics, list(rollout_records(batch.step, batch.groups, advantages))
