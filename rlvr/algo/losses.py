"""The parts that a loss is composed of, over one micro-batch. Rollouts lie end to end, so tensors are [tokens].

loss = sum of weight * (kl * kl_penalty + importance_weight * policy_loss)
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from rlvr.config.training import LossConfig

# Log-ratios are cut off here. A ratio of 5e8 is an outlier whatever its exact size, and infinity would void the step.
_MAX_LOG_RATIO = 20.0

LossFunction = Callable[[Tensor, Tensor, Tensor, Sequence[int], LossConfig], tuple[Tensor, Tensor]]


@dataclass(frozen=True)
class Totals:
    """Of one optimiser step, counted before any rollout is dropped, so that micro-batches and ranks simply add up."""

    rollouts: int
    tokens: int
    mean_tokens: float  # over the minibatches of its step
    cap: int  # rollout.max_new_tokens


def token_weights(lengths: Sequence[int], totals: Totals, config: LossConfig) -> Tensor:
    """The normaliser: what each token of rollouts of these lengths counts for."""

    def weight(length: int) -> float:
        if config.normaliser in ("tokens", "mean_tokens"):
            return 1 / (totals.tokens if config.normaliser == "tokens" else totals.mean_tokens)
        return 1 / (totals.rollouts * {"rollouts": 1, "length": length, "cap": totals.cap}[config.normaliser])

    return torch.tensor([weight(length) for length in lengths]).repeat_interleave(torch.tensor(lengths))


def policy_loss(
    logprobs: Tensor, old_logprobs: Tensor, advantages: Tensor, lengths: Sequence[int], config: LossConfig
) -> tuple[Tensor, Tensor]:
    """Each token's loss, and whether clipping bound it."""
    unclipped = torch.zeros_like(logprobs, dtype=torch.bool)
    if config.ratio == "none":
        return -advantages * logprobs, unclipped
    log_ratio = logprobs - old_logprobs
    if config.ratio == "sequence":
        log_ratio = torch.cat([rollout.mean().expand_as(rollout) for rollout in log_ratio.split(list(lengths))])
    ratio = log_ratio.clamp(max=_MAX_LOG_RATIO).exp()
    if config.clip == "none":
        return -advantages * ratio, unclipped
    bounded = ratio.detach().clamp(1 - config.clip_low, 1 + config.clip_high)
    if config.clip == "weight":  # the token keeps its gradient, at a bounded weight
        return -advantages * bounded * logprobs, bounded != ratio
    clipped = advantages * bounded < advantages * ratio
    return -advantages * bounded.where(clipped, ratio), clipped


def kl_estimate(logprobs: Tensor, reference_logprobs: Tensor) -> Tensor:
    """r - log r - 1 for r = reference / policy. It is never negative, and its mean is KL(policy, reference)."""
    log_ratio = (reference_logprobs - logprobs).clamp(max=_MAX_LOG_RATIO)
    return log_ratio.expm1() - log_ratio


def kl_penalty(logprobs: Tensor, old_logprobs: Tensor, estimate: Tensor, config: LossConfig) -> Tensor:
    """Times the ratio, the estimate has the gradient of KL(policy, reference) too. That holds even at a ratio of 1."""
    return estimate * (logprobs - old_logprobs).clamp(max=_MAX_LOG_RATIO).exp() if config.kl_ratio else estimate


def importance_weights(trainer_logprobs: Tensor, sampler_logprobs: Tensor, cap: float) -> Tensor:
    """Corrects for the rounding by which the sampler's policy differs from the trainer's, up to `cap`."""
    return (trainer_logprobs.detach() - sampler_logprobs).exp().clamp(max=cap)
