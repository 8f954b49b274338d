"""The records of a step and of an evaluation, as pure functions of what happened."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from statistics import fmean
from typing import Any

import torch

from rlvr.objectives.estimates import accuracy_interval
from rlvr.types import Group
from rlvr.update.learner import Update

# Mean absolute log-probability differences that rounding alone does not reach.
GAP_ALARM = {torch.float32: 1e-3, torch.bfloat16: 0.1}


def step_metrics(
    step: int, groups: Sequence[Group], update: Update, seconds: Mapping[str, float], gap_alarm: float
) -> dict[str, Any]:
    entropies = [value for group in groups for each in group.rollouts for value in each.completion.entropies]
    return {
        "step": step,
        **batch_metrics(groups),
        "policy_loss": update.loss,
        "gradient_norm": update.gradient_norm,
        "update_skipped": update.gradient_norm is None,
        "entropy": fmean(entropies),
        "logprob_gap": update.logprob_gap,
        "logprob_gap_alarm": update.logprob_gap is not None and update.logprob_gap > gap_alarm,
        "trained_tokens": update.trained_tokens,
        "tokens_per_second": len(entropies) / seconds["sample"],
        **{f"{phase}_seconds": spent for phase, spent in seconds.items()},
        "step_seconds": sum(seconds.values()),
    }


def batch_metrics(groups: Sequence[Group]) -> dict[str, Any]:
    """The metrics that follow from a step's rollout records alone."""
    constant = [group.rewards[0] for group in groups if len(set(group.rewards)) == 1]
    return {
        **_response_metrics(groups),
        "groups": len(groups),
        "mixed_groups": len(groups) - len(constant),
        "zero_advantage_groups": len(constant),
        "all_wrong_groups": sum(reward <= 0 for reward in constant),
        "all_right_groups": sum(reward >= 1 for reward in constant),
        "sampled_tokens": sum(len(each.completion.ids) for group in groups for each in group.rollouts),
    }


def eval_metrics(groups: Sequence[Group]) -> dict[str, Any]:
    return {**accuracy_metrics(groups), "samples": len(groups[0].rollouts), **_response_metrics(groups)}


def accuracy_metrics(groups: Sequence[Group]) -> dict[str, Any]:
    shares = [group.right / len(group.rollouts) for group in groups]
    low, high = accuracy_interval(shares, len(groups[0].rollouts))
    return {"accuracy": fmean(shares), "accuracy_low": low, "accuracy_high": high, "problems": len(groups)}


def rollout_records(
    step: int, groups: Sequence[Group], advantages: Sequence[Sequence[float]]
) -> Iterator[dict[str, Any]]:
    for index, (group, own) in enumerate(zip(groups, advantages, strict=True)):
        for rollout, advantage in zip(group.rollouts, own, strict=True):
            yield {
                "step": step,
                "group": index,
                "origin": group.prompt.problem.origin,
                "problem": group.prompt.problem.text,
                **({"messages": group.prompt.problem.messages} if group.prompt.problem.messages else {}),
                "response": rollout.response,
                "extracted": rollout.verdict.extracted,
                "reference": group.prompt.problem.reference,
                "reward": rollout.verdict.reward,
                "reason": rollout.verdict.reason,
                "unevaluated": rollout.verdict.unevaluated,
                "advantage": advantage,
                "truncated": rollout.completion.truncated,
                "prompt_ids": group.prompt.ids,
                "completion_ids": rollout.completion.ids,
            }


def _response_metrics(groups: Sequence[Group]) -> dict[str, Any]:
    rollouts = [rollout for group in groups for rollout in group.rollouts]
    return {
        "reward_mean": fmean(each.verdict.reward for each in rollouts),
        "reasons": dict(sorted(Counter(each.verdict.reason for each in rollouts).items())),
        "boxed_rate": fmean(each.verdict.extracted is not None for each in rollouts),
        "unevaluated_share": fmean(each.verdict.unevaluated for each in rollouts),
        "length_mean": fmean(len(each.completion.ids) for each in rollouts),
        "truncated_share": fmean(each.completion.truncated for each in rollouts),
    }
