"""The update: the gradient of a step's samples, summed over micro-batches and ranks, and the optimiser's steps."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import cycle
from statistics import fmean

import torch
from torch import Tensor

from rlvr.algo.losses import (
    LossFunction,
    Totals,
    importance_weights,
    kl_estimate,
    kl_penalty,
    policy_loss,
    token_weights,
)
from rlvr.config.training import LossConfig, RolloutConfig
from rlvr.distributed import Ranks
from rlvr.errors import ResumableError, RewardError
from rlvr.hardware import Determinism
from rlvr.learner.optimizer import Optimizer
from rlvr.learner.packing import Siblings, micro_batches, minibatches, rank_shares, shuffled_minibatches
from rlvr.models.policy import Policy
from rlvr.types import TrainSample


@dataclass(frozen=True)
class OptimizerStep:
    rate: float
    gradient_norm: float | None  # before clipping; None if the step was discarded
    tokens: int  # of its minibatch
    trained_tokens: int  # those of them that have a gradient
    # The rest are sums over the trained tokens.
    loss: float
    gap: float
    clipped: float
    clipped_high: float  # those of the clipped tokens that have a positive advantage
    kl: float


@dataclass(frozen=True)
class Update:
    """Means over the optimiser steps on a batch. None stands for a figure that was not finite, or was not computed."""

    loss: float | None
    gradient_norm: float | None  # before clipping; None if an optimiser step was discarded
    logprob_gap: float | None  # between sampler and trainer, before any weight moved
    trained_tokens: int
    clip_share: float | None = None
    kl: float | None = None
    steps: tuple[OptimizerStep, ...] = ()


@dataclass
class _MicroBatch:
    groups: list[Siblings]
    # What the weights that sampled it, and the reference, say of its tokens. It is found once, for all passes.
    old_logprobs: Tensor | None = None
    reference_logprobs: Tensor | None = None
    importance: Tensor | float = 1.0
    gap: Tensor | float = 0.0

    @property
    def samples(self) -> list[TrainSample]:
        return [sample for group in self.groups for sample in group]


@dataclass(frozen=True)
class _Minibatch:
    totals: Totals
    micro_batches: list[_MicroBatch]  # this rank's
    tokens: int  # that all ranks run


@dataclass(frozen=True)
class Learner:
    policy: Policy
    optimizer: Optimizer
    loss: LossConfig
    rollout: RolloutConfig
    micro_batch_tokens: int
    passes: int = 1  # over a step's samples
    minibatches: int = 1  # optimiser steps in each pass
    shuffled: bool = False  # whether those take shuffled rollouts, or whole groups in order
    reference: Policy | None = None  # the starting model, if there is a KL term
    loss_function: LossFunction = policy_loss
    ranks: Ranks = field(default_factory=Ranks)
    determinism: Determinism = field(default_factory=Determinism)

    @torch.enable_grad()
    def step(self, groups: Sequence[Siblings], rate: float | Sequence[float]) -> Update:
        """Every rank is given all the groups, and runs its share of them. A list has each optimiser step's rate."""
        rates = rate if isinstance(rate, Sequence) else [rate] * (self.passes * self.minibatches)
        self.optimizer.hold_gradients()
        mean_tokens = sum(sample.length for group in groups for sample in group) / self.minibatches
        parts = (shuffled_minibatches if self.shuffled else minibatches)(groups, self.minibatches)
        batches = [self._minibatch(part, mean_tokens) for part in parts[: len(rates)]]
        with torch.no_grad():  # the weights will have moved by the time these have their turn
            for micro in (micro for batch in batches[1:] for micro in batch.micro_batches):
                self._remember(micro, *self.determinism.run(partial(self._logprobs, micro)))

        steps: list[OptimizerStep] = []
        try:
            for batch, rate in zip(cycle(batches), rates, strict=False):
                steps.append(self._optimizer_step(batch, rate))
        except RewardError as error:  # the user's loss failed. Weights that are between two steps must not be saved.
            raise (ResumableError(error) if steps or self.ranks.size > 1 else error) from error.__cause__

        norms, run = [step.gradient_norm for step in steps], sum(step.trained_tokens for step in steps)
        return Update(
            _mean(sum(step.loss for step in steps), len(steps)),
            None if None in norms else fmean(norm or 0.0 for norm in norms),
            _mean(sum(step.gap for step in steps), run),
            sum(batch.tokens for batch in batches),
            _mean(sum(step.clipped for step in steps), run),
            _mean(sum(step.kl for step in steps), run) if self.reference else None,
            tuple(steps),
        )

    def _optimizer_step(self, batch: _Minibatch, rate: float) -> OptimizerStep:
        sums = self.determinism.run(partial(self._gradient, batch), undo=self.optimizer.clear_gradients)
        if batch.tokens:  # a rank with no share adds its zeros
            self.ranks.sum_([*self.optimizer.gradients, sums])
        return OptimizerStep(rate, self.optimizer.step(rate), batch.totals.tokens, batch.tokens, *sums.tolist())

    def _minibatch(self, groups: Sequence[Siblings], mean_tokens: float) -> _Minibatch:
        # Counted before anything is dropped, so that dropping saves work and changes no gradient.
        lengths = [sample.length for group in groups for sample in group]
        totals = Totals(len(lengths), sum(lengths), mean_tokens, self.rollout.max_new_tokens)
        kept = [samples for group in groups if (samples := [sample for sample in group if self._has_gradient(sample)])]
        share = rank_shares(kept, self.ranks.size, self.policy.costs)[self.ranks.rank]
        micros = [_MicroBatch(part) for part in micro_batches(share, self.micro_batch_tokens, self.policy.costs)]
        return _Minibatch(totals, micros, sum(sample.length for group in kept for sample in group))

    def _has_gradient(self, sample: TrainSample) -> bool:
        """A KL term has one with no advantage, and so may a loss of the user's own."""
        return sample.length > 0 and bool(any(sample.advantages) or self.reference or self.loss.function)

    def _gradient(self, batch: _Minibatch) -> Tensor:
        sums = torch.zeros(5, dtype=torch.float64, device=self.optimizer.device)
        for micro in batch.micro_batches:
            sums += self._backward(micro, batch.totals)
        return sums

    def _backward(self, micro: _MicroBatch, totals: Totals) -> Tensor:
        """Adds the micro-batch's gradient. Returns its share of the sums of an `OptimizerStep`."""
        config, samples = self.loss, micro.samples
        if self.reference and micro.reference_logprobs is None:
            with torch.no_grad():
                micro.reference_logprobs, _ = self.reference.logprobs(micro.groups, self._temperature)
        # The sampler and the reference state theirs over the full softmax, so they are compared with `full`.
        full, logprobs = self._logprobs(micro)
        old_logprobs = self._remember(micro, full, logprobs) if micro.old_logprobs is None else micro.old_logprobs
        advantages = full.new_tensor([value for sample in samples for value in sample.advantages])
        lengths = [sample.length for sample in samples]

        losses, clipped = self.loss_function(logprobs, old_logprobs, advantages, lengths, config)
        kl = torch.zeros_like(full)
        if micro.reference_logprobs is not None:
            kl = kl_penalty(logprobs, old_logprobs, kl_estimate(full, micro.reference_logprobs), config)
        weights = token_weights(lengths, totals, config).to(full.device)
        loss = (weights * (config.kl * kl + micro.importance * losses)).sum()
        loss.backward(loss.new_tensor(self.optimizer.loss_scale))
        figures = loss, torch.as_tensor(micro.gap, device=full.device), clipped, clipped * (advantages > 0), kl
        return torch.stack([figure.detach().sum(dtype=torch.float64) for figure in figures])

    def _remember(self, micro: _MicroBatch, full: Tensor, logprobs: Tensor) -> Tensor:
        """The old log-probabilities are the trainer's own, not the sampler's, so that the first ratio is exactly 1."""
        if drawn := [value for sample in micro.samples for value in sample.logprobs]:
            sampler_logprobs = full.new_tensor(drawn)
            micro.gap = (full.detach() - sampler_logprobs).abs()
            if self.loss.importance_cap:
                micro.importance = importance_weights(full, sampler_logprobs, self.loss.importance_cap)
        micro.old_logprobs = logprobs.detach()
        return micro.old_logprobs

    def _logprobs(self, micro: _MicroBatch) -> tuple[Tensor, Tensor]:
        return self.policy.logprobs(micro.groups, self._temperature, self.rollout.top_p if self.loss.nucleus else 1.0)

    @property
    def _temperature(self) -> float:
        return self.rollout.temperature if self.loss.tempered else 1.0


def _mean(total: float, count: int) -> float | None:
    return total / count if count and math.isfinite(total) else None
