"""The records of a step and of an evaluation."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from statistics import fmean
from typing import Any

import torch

from rlvr.config.training import TrainConfig
from rlvr.distributed import Ranks
from rlvr.errors import RewardError
from rlvr.hardware import peak_memory_gib
from rlvr.learner.learner import Update
from rlvr.learner.packing import micro_batches
from rlvr.models.policy import Policy
from rlvr.monitor.statistics import accuracy_interval
from rlvr.rewards.extraction import last_box
from rlvr.types import Group, Record, TrainSample, Verdict, last_action

# Mean absolute log-probability differences that rounding alone does not reach.
GAP_ALARM = {torch.float32: 1e-3, torch.bfloat16: 0.1, torch.float16: 0.02}


def batch_metrics(groups: Sequence[Group], mixed: Sequence[bool], config: TrainConfig) -> dict[str, Any]:
    """What follows from a step's rollout records alone. Groups that dynamic sampling left out count too."""
    constant = [group for group, varies in zip(groups, mixed, strict=True) if not varies]
    wrong = [group for group in constant if share_right(group) == 0]
    refills = {"rounds": len(groups) // config.prompts_per_step, "short_batch": sum(mixed) < config.prompts_per_step}
    return {
        **_response_metrics(groups),
        **_by_source(groups, _source_metrics),
        "groups": len(groups),
        "mixed_groups": sum(mixed),
        "zero_advantage_groups": len(constant),
        "all_wrong_groups": len(wrong),
        "all_right_groups": sum(share_right(group) == 1 for group in constant),
        "rewarded_wrong_groups": sum(min(group.rewards) > 0 for group in wrong),
        **(refills if config.max_rounds > 1 else {}),
        "sampled_tokens": sum(rollout.completion.sampled for group in groups for rollout in group.rollouts),
    }


def policy_metrics(
    groups: Sequence[Group], update: Update, sample_seconds: float, dtype: torch.dtype
) -> dict[str, Any]:
    entropies = [value for group in groups for rollout in group.rollouts for value in rollout.completion.entropies]
    return {
        "entropy": fmean(entropies),
        "clip_share": update.clip_share,
        "kl": update.kl,
        "logprob_gap": update.logprob_gap,
        "logprob_gap_alarm": update.logprob_gap is not None and update.logprob_gap > GAP_ALARM[dtype],
        "tokens_per_second": len(entropies) / sample_seconds,
    }


def update_metrics(
    step: int, update: Update, rate: float, seconds: Mapping[str, float], device: torch.device
) -> dict[str, Any]:
    """What a supervised step has too."""
    return {
        "step": step,
        "policy_loss": update.loss,
        "gradient_norm": update.gradient_norm,
        "update_skipped": update.gradient_norm is None,
        "learning_rate": rate,
        "trained_tokens": update.trained_tokens,
        **{f"{phase}_seconds": spent for phase, spent in seconds.items()},
        "step_seconds": sum(seconds.values()),
        "device": device.type,
        "peak_memory_gib": peak_memory_gib(device),
    }


def eval_metrics(groups: Sequence[Group]) -> dict[str, Any]:
    by_source = _by_source(
        groups, lambda source_groups: {**accuracy_metrics(source_groups), **_source_metrics(source_groups)}
    )
    return {**accuracy_metrics(groups), "samples": len(groups[0].rollouts), **_response_metrics(groups), **by_source}


def accuracy_metrics(groups: Sequence[Group]) -> dict[str, Any]:
    """Over the rollouts that a reward applied to. A problem with none is left out, and counted."""
    scored = [group for group in groups if group.rewards]
    if not scored:
        raise RewardError("No reward applies to any of the problems to evaluate on: each returned None for them all.")
    shares = [group.right / len(group.rewards) for group in scored]
    low, high = accuracy_interval(shares, fmean(len(group.rewards) for group in scored))
    unscored = {"unscored_problems": len(groups) - len(scored)} if len(scored) < len(groups) else {}
    return {"accuracy": fmean(shares), "accuracy_low": low, "accuracy_high": high, "problems": len(groups), **unscored}


def by_problem(groups: Sequence[Group]) -> dict[str, list[int]]:
    """What pairs one evaluation of a run with another."""
    scored = [len(group.rewards) for group in groups]
    usual = all(count == len(groups[0].rollouts) for count in scored)
    return {"right_by_problem": [group.right for group in groups], **({} if usual else {"scored_by_problem": scored})}


@torch.no_grad()
def held_out_loss(policy: Policy, targets: Sequence[Group], micro_batch_tokens: int, ranks: Ranks) -> Record:
    """The mean cross-entropy of the taught tokens of `rlvr sft`, on targets that it does not train on."""
    samples = [[TrainSample.imitating(target.prompt.ids, target.rollouts[0].completion)] for target in targets]

    def own_share() -> list[float]:
        batches = micro_batches([samples[at] for at in ranks.share(len(samples))], micro_batch_tokens, policy.costs)
        return [policy.logprobs(batch, 1.0)[0].cpu().double().sum().item() for batch in batches]

    tokens = sum(sample.length for (sample,) in samples)
    return {"loss": -math.fsum(total for share in ranks.gather(own_share) for total in share) / tokens}


def share_right(group: Group) -> float | None:
    """Of the rollouts that a reward applied to; None if there are none."""
    return group.right / len(group.rewards) if group.rewards else None


def _by_source(groups: Sequence[Group], measure: Callable[[Sequence[Group]], dict[str, Any]]) -> dict[str, Any]:
    """Of each source that a reward applied to."""
    by_name = defaultdict(list)
    for group in groups:
        by_name[group.prompt.problem.source].append(group)
    scored = [name for name in sorted(by_name) if name and any(group.rewards for group in by_name[name])]
    return {"sources": {name: measure(by_name[name]) for name in scored}} if scored else {}


def _source_metrics(groups: Sequence[Group]) -> dict[str, Any]:
    rollouts = [rollout for group in groups for rollout in group.rollouts]
    scored = [rollout.verdict for rollout in rollouts if rollout.verdict.applies]
    return {
        "problems": len(groups),
        "reward_mean": fmean(verdict.reward for verdict in scored),
        "success_rate": fmean(verdict.right for verdict in scored),
        "length_mean": fmean(rollout.completion.sampled for rollout in rollouts),
        "truncated_share": fmean(rollout.completion.truncated for rollout in rollouts),
    }


def _response_metrics(groups: Sequence[Group]) -> dict[str, Any]:
    rollouts = [rollout for group in groups for rollout in group.rollouts]
    verdicts = [rollout.verdict for rollout in rollouts]
    scored = [verdict for verdict in verdicts if verdict.applies]
    boxes = [last_box(last_action(rollout.response, rollout.episode)) for rollout in rollouts]
    metrics: dict[str, Any] = {
        "reward_mean": fmean(verdict.reward for verdict in scored) if scored else None,
        "success_rate": fmean(verdict.right for verdict in scored) if scored else None,
        "reasons": _reasons(verdicts),
        "boxed_rate": fmean(box is not None for box in boxes),
        "unevaluated_share": fmean(verdict.unevaluated for verdict in scored) if scored else 0.0,
        "length_mean": fmean(rollout.completion.sampled for rollout in rollouts),
        "truncated_share": fmean(rollout.completion.truncated for rollout in rollouts),
        **_named_metrics("component", (verdict.components for verdict in verdicts)),
        **_named_metrics("monitor", (verdict.monitors for verdict in verdicts)),
    }
    if "exploit" in metrics.get("monitors", ()):
        metrics["exploit_share"] = metrics["monitors"]["exploit"]
    if episodes := [rollout.episode for rollout in rollouts if rollout.episode]:
        metrics["turns_mean"] = fmean(len(episode.turns) for episode in episodes)
        if any(group.prompt.problem.tools for group in groups):
            failed = [call.error is not None for episode in episodes for call in episode.calls]
            metrics |= {"tool_calls_mean": len(failed) / len(rollouts), "tool_error_share": fmean(failed or [0])}
    return metrics


def _named_metrics(kind: str, parts: Iterable[Mapping[str, Verdict]]) -> dict[str, Any]:
    """Each name's mean and reasons, over the rollouts that it applied to."""
    by_name = defaultdict(list)
    for named in parts:
        for name, verdict in named.items():
            if verdict.applies:
                by_name[name].append(verdict)
    means = {name: fmean(verdict.reward for verdict in part_verdicts) for name, part_verdicts in by_name.items()}
    reasons = {name: _reasons(part_verdicts) for name, part_verdicts in by_name.items()}
    return {f"{kind}s": means, f"{kind}_reasons": reasons} if by_name else {}


def _reasons(verdicts: Iterable[Verdict]) -> dict[str, int]:
    return dict(sorted(Counter(verdict.reason for verdict in verdicts).items()))
