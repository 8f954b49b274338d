"""The update of one step: its gradient, summed over micro-batches and ranks, and the optimiser's step."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import fmean

import torch
from torch import Tensor

from rlvr.algo.advantages import Advantage
from rlvr.algo.losses import Totals, importance_weights, kl_estimate, policy_objective, token_weights
from rlvr.config.training import LossConfig, RolloutConfig
from rlvr.distributed import Ranks
from rlvr.kernels.reference.logprobs import LogprobKernels
from rlvr.kernels.reference.nucleus import over_nucleus
from rlvr.learner.logprobs import token_logprobs
from rlvr.learner.optimizer import Optimizer
from rlvr.learner.packing import PackedBatch, Segment, micro_batches
from rlvr.models.decoder import Decoder
from rlvr.types import Group, Rollout


@dataclass(frozen=True)
class Update:
    """Means over the updates on a batch. None stands for a figure that was not finite, or was not computed."""

    loss: float | None
    gradient_norm: float | None  # before clipping; None if an update was discarded
    logprob_gap: float | None  # before the first update
    trained_tokens: int
    clip_share: float | None = None
    kl: float | None = None


@dataclass
class _Part:
    """A micro-batch, and what its first pass found for the later ones."""

    segments: list[Segment]
    old_logprobs: Tensor | None = None
    reference_logprobs: Tensor | None = None
    importance: Tensor | float = 1.0


@dataclass(frozen=True)
class Learner:
    model: Decoder
    optimizer: Optimizer
    loss: LossConfig
    rollout: RolloutConfig
    micro_batch_tokens: int
    recompute: bool = False
    kernels: LogprobKernels = field(default_factory=LogprobKernels)
    updates: int = 1
    reference: Decoder | None = None  # the starting model, if there is a KL term
    ranks: Ranks = field(default_factory=Ranks)

    def step(self, groups: Sequence[Group], advantages: Sequence[Sequence[Advantage]]) -> Update:
        """Every rank is given all the groups."""
        # Counted before anything is dropped, so that dropping saves work and changes no gradient.
        rollouts = [rollout for group in groups for rollout in group.rollouts]
        counted = sum(each.completion.sampled for each in rollouts if not self._masked(each))
        totals = Totals(len(rollouts), counted, self.rollout.max_new_tokens)
        segments = [self._segment(group, own) for group, own in zip(groups, advantages, strict=True)]
        segments = [each for each in segments if each.completions]
        tokens = sum(completion.sampled for each in segments for completion in each.completions)
        own = [segments[index] for index in self.ranks.share(len(segments))]
        parts = [_Part(each) for each in micro_batches(own, self.micro_batch_tokens)]

        sums, norms = torch.zeros(4, dtype=torch.float64, device=self.model.device), []
        for _ in range(self.updates):
            for part in parts:
                sums += self._backward(part, totals)
            if segments:  # a rank with no part adds its zeros
                self.ranks.sum_([each.grad for each in self.model.parameters() if each.grad is not None])
            norms.append(self.optimizer.step())
        self.ranks.sum_([sums])
        loss, gap, clipped, kl = sums.tolist()
        return Update(
            _mean(loss, self.updates),
            None if None in norms else fmean(each or 0.0 for each in norms),
            _mean(gap, tokens),
            tokens,
            _mean(clipped, tokens * self.updates),
            _mean(kl, tokens * self.updates) if self.reference else None,
        )

    def _backward(self, part: _Part, totals: Totals) -> Tensor:
        """Adds the part's gradient. Returns its share of the loss, and its sums of gap, clipped tokens and KL."""
        config, batch = self.loss, PackedBatch(part.segments, self.model.device)
        if self.reference and part.reference_logprobs is None:
            with torch.no_grad():
                part.reference_logprobs, _ = self._logprobs(self.reference, batch, nucleus=False)
        # The sampler and the reference state theirs over the full softmax, so they are compared with `full`.
        full, logprobs = self._logprobs(self.model, batch, config.nucleus)
        gap = kl = torch.zeros_like(full)
        if part.old_logprobs is None:  # the trainer's own, so that the first update's ratio is exactly 1
            part.old_logprobs, gap = logprobs.detach(), (full - batch.sampler_logprobs).abs()
            if config.importance_cap:
                part.importance = importance_weights(full, batch.sampler_logprobs, config.importance_cap)
        if part.reference_logprobs is not None:
            kl = kl_estimate(full, part.reference_logprobs)
        objective, clipped = policy_objective(logprobs, part.old_logprobs, batch.advantages, batch.lengths, config)
        weights = token_weights(batch.lengths, totals, config).to(full.device)
        loss = (weights * (config.kl * kl - part.importance * objective)).sum()
        loss.backward()
        return torch.stack([each.detach().sum(dtype=torch.float64) for each in (loss, gap, clipped, kl)])

    def _logprobs(self, model: Decoder, batch: PackedBatch, nucleus: bool) -> tuple[Tensor, Tensor]:
        """Of the sampled tokens: over the full softmax, and over the top-p set if that is asked for."""
        hidden = model(batch.tokens, batch.positions, batch.attend, self.recompute).index_select(0, batch.sources)
        temperature = self.rollout.temperature if self.loss.tempered else 1.0
        full = token_logprobs(model, hidden, batch.targets, temperature, self.kernels)
        if not nucleus or self.rollout.top_p == 1:
            return full, full
        kernels = over_nucleus(self.kernels, self.rollout.top_p)
        return full, token_logprobs(model, hidden, batch.targets, temperature, kernels)

    def _segment(self, group: Group, advantages: Sequence[Advantage]) -> Segment:
        """The rollouts of a group that contribute to the gradient. Under a KL term, that takes no advantage."""
        kept = [
            (rollout.completion, advantage)
            for rollout, advantage in zip(group.rollouts, advantages, strict=True)
            if (any(advantage) or self.reference) and not self._masked(rollout)
        ]
        return Segment(group.prompt.ids, tuple(each for each, _ in kept), tuple(value for _, value in kept))

    def _masked(self, rollout: Rollout) -> bool:
        return self.loss.mask_truncated and rollout.completion.truncated


def _mean(total: float, count: int) -> float | None:
    return total / count if count and math.isfinite(total) else None
