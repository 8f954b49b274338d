"""One policy-gradient step."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch

from rlvr.config import LossConfig
from rlvr.kernels.logprobs import LogprobKernels
from rlvr.model.decoder import Decoder
from rlvr.objectives.losses import reinforce
from rlvr.types import Group
from rlvr.update.logprobs import token_logprobs
from rlvr.update.optimizer import Optimizer
from rlvr.update.packing import PackedBatch, Segment, micro_batches


@dataclass(frozen=True)
class Update:
    loss: float | None  # None if it was not finite
    gradient_norm: float | None  # before clipping; None if it was not finite, and the step was skipped
    logprob_gap: float | None  # None if the trainer saw no token
    trained_tokens: int


@dataclass(frozen=True)
class Learner:
    model: Decoder
    optimizer: Optimizer
    loss: LossConfig
    logprob_temperature: float
    micro_batch_tokens: int
    recompute: bool = False
    kernels: LogprobKernels = field(default_factory=LogprobKernels)

    def step(self, groups: Sequence[Group], advantages: Sequence[Sequence[float]]) -> Update:
        # Counted before anything is dropped, so that dropping saves work and changes no gradient.
        rollouts = sum(len(group.rollouts) for group in groups)
        segments = [self._segment(group, own) for group, own in zip(groups, advantages, strict=True)]
        loss, gap = (torch.zeros((), dtype=torch.float64, device=self.model.device) for _ in range(2))
        tokens = 0
        for part in micro_batches([each for each in segments if each.completions], self.micro_batch_tokens):
            batch = PackedBatch(part, self.model.device)
            hidden = self.model(batch.tokens, batch.positions, batch.attend, self.recompute)
            hidden = hidden.index_select(0, batch.sources)
            logprobs = token_logprobs(self.model, hidden, batch.targets, self.logprob_temperature, self.kernels)
            share = reinforce(logprobs, batch.advantages, rollouts)
            share.backward()
            loss += share.detach()
            gap += (logprobs.detach() - batch.sampler_logprobs).abs().sum()
            tokens += len(batch.targets)
        norm = self.optimizer.step()
        return Update(_finite(loss.item()), norm, _finite(gap.item() / tokens) if tokens else None, tokens)

    def _segment(self, group: Group, advantages: Sequence[float]) -> Segment:
        """The rollouts of a group that contribute to the gradient."""
        kept = [
            (rollout.completion, advantage)
            for rollout, advantage in zip(group.rollouts, advantages, strict=True)
            if advantage != 0 and not (self.loss.mask_truncated and rollout.completion.truncated)
        ]
        return Segment(group.prompt.ids, tuple(each for each, _ in kept), tuple(value for _, value in kept))


def _finite(value: float) -> float | None:
    return value if math.isfinite(value) else None
