"""A batch's and an optimiser step's figures, under TRL's names and by its definitions."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable
from statistics import fmean

import torch
from torch import Tensor

from rlvr.algo.advantages import group_advantages
from rlvr.learner.learner import OptimizerStep
from rlvr.trl.config import GRPOConfig
from rlvr.trl.rewards import Rewards, Scored

Figures = list[tuple[str, float]]  # a name may come twice, as two reward functions may share one


def batch_figures(scored: Scored, rewards: Rewards, size: int, stop_ids: Collection[int], args: GRPOConfig) -> Figures:
    """`size` is that of a group."""
    lengths = scored.lengths
    ended = [length for length, ids in zip(lengths, scored.completion_ids, strict=True) if ids[-1] in stop_ids]
    figures = [("completions/clipped_ratio", 1 - len(ended) / len(lengths))]
    for kind, values in (("length", lengths), ("terminated_length", ended or [0])):
        summary = {"mean": fmean(values), "min": float(min(values)), "max": float(max(values))}
        figures += [(f"completions/{name}_{kind}", value) for name, value in summary.items()]
    if scored.failures:
        failures = [failed for by_function in scored.failures for failed in by_function]
        figures += [("tools/call_frequency", len(failures) / len(lengths))]
        figures += [("tools/failure_frequency", fmean(failures or [0]))]
    for name, scores in zip(rewards.names, scored.table().T, strict=True):
        figures += [(f"rewards/{name}/mean", scores.nanmean().item()), (f"rewards/{name}/std", _std(scores))]
    totals = _totals(scored, rewards)
    spreads = [_std(totals)] if args.scale_rewards == "batch" else list(map(_std, totals.view(-1, size)))
    return [
        *figures,
        ("reward", totals.nanmean().item()),
        ("reward_std", _std(totals)),
        ("frac_reward_zero_std", fmean(size == 1 or spread <= 1e-8 for spread in spreads)),
        *((name, fmean(values)) for name, values in scored.logged.items()),
    ]


def step_figures(step: OptimizerStep, args: GRPOConfig) -> Figures:
    tokens = max(step.tokens, 1)
    figures = [("kl", step.kl / tokens)] if args.beta else []
    if args.loss_type == "cispo":
        return [*figures, ("cispo_clip_ratio", step.clipped_high / tokens)]
    counts = {"low": step.clipped - step.clipped_high, "high": step.clipped_high, "region": step.clipped}
    return [*figures, *((f"clip_ratio/{side}_mean", count / tokens) for side, count in counts.items())]


def has_eval_loss(args: GRPOConfig) -> bool:
    """At a ratio of 1, the loss follows from advantages and lengths, unless it has log-probabilities in it."""
    return not args.beta and args.loss_type != "cispo"


def eval_loss(scored: Scored, rewards: Rewards, size: int, stop_ids: Collection[int], args: GRPOConfig) -> float:
    """With the whole data set as one batch."""
    if size == 1:
        return 0.0
    advantages = group_advantages(_totals(scored, rewards).view(-1, size), args.scale_rewards).flatten()  # type: ignore[arg-type]
    masked = args.mask_truncated_completions
    pairs = zip(scored.lengths, scored.completion_ids, strict=True)
    lengths = torch.tensor([0 if masked and ids[-1] not in stop_ids else length for length, ids in pairs])
    divisors = {
        "dapo": lengths.sum().clamp(min=1) / len(lengths),
        "grpo": lengths.clamp(min=1),
        "dr_grpo": torch.tensor(args.max_completion_length),
        "luspo": torch.tensor(1),
    }
    return -(advantages * lengths / divisors[args.loss_type]).mean().item()


def means(figures: Iterable[tuple[str, float]]) -> dict[str, float | None]:
    """NaN stands for a figure that a batch did not have. None stands for one that no batch had."""
    by_name = defaultdict[str, list[float]](list)
    for name, value in figures:
        by_name[name] += [] if math.isnan(value) else [value]
    return {name: fmean(values) if values else None for name, values in by_name.items()}


def _totals(scored: Scored, rewards: Rewards) -> Tensor:
    table = scored.table()
    return (table * table.new_tensor(rewards.weights)).nansum(dim=1).masked_fill(table.isnan().all(dim=1), math.nan)


def _std(values: Tensor) -> float:
    known = values[~values.isnan()]
    return known.std().item() if len(known) > 1 else math.nan
