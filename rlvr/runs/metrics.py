"""The records of a step and of an evaluation, as pure functions of what happened."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from statistics import fmean
from typing import Any

import torch

from rlvr.types import Group
from rlvr.update.learner import Update

# Mean absolute log-probability differences that rounding alone does not reach.
GAP_ALARM = {torch.float32: 1e-3, torch.bfloat16: 0.1}


def step_metrics(
    step: int, groups: Sequence[Group], update: Update, seconds: Mapping[str, float], gap_alarm: float
) -> dict[str, Any]:
    constant = [group.rewards[0] for group in groups if len(set(group.rewards)) == 1]
    entropies = [value for group in groups for each in group.rollouts for value in each.completion.entropies]
    return {
        "step": step,
        "reward_mean": fmean(reward for group in groups for reward in group.rewards),
        "policy_loss": update.loss,
        "gradient_norm": update.gradient_norm,
        "update_skipped": update.gradient_norm is None,
        "groups": len(groups),
        "mixed_groups": len(groups) - len(constant),
        "zero_advantage_groups": len(constant),
        "all_wrong_groups": sum(reward <= 0 for reward in constant),
        "all_right_groups": sum(reward >= 1 for reward in constant),
        **_response_metrics(groups),
        "entropy": fmean(entropies),
        "logprob_gap": update.logprob_gap,
        "logprob_gap_alarm": update.logprob_gap is not None and update.logprob_gap > gap_alarm,
        "sampled_tokens": len(entropies),
        "trained_tokens": update.trained_tokens,
        "tokens_per_second": len(entropies) / seconds["sample"],
        **{f"{phase}_seconds": spent for phase, spent in seconds.items()},
        "step_seconds": sum(seconds.values()),
    }


def eval_metrics(step: int, groups: Sequence[Group]) -> dict[str, Any]:
    rewards = [reward for group in groups for reward in group.rewards]
    return {
        "step": step,
        "accuracy": fmean(reward >= 1 for reward in rewards),
        "problems": len(groups),
        "samples": len(groups[0].rollouts),
        "reward_mean": fmean(rewards),
        **_response_metrics(groups),
    }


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
                "response": rollout.response,
                "extracted": rollout.verdict.extracted,
                "reference": group.prompt.problem.reference,
                "reward": rollout.verdict.reward,
                "reason": rollout.verdict.reason,
                "advantage": advantage,
                "truncated": rollout.completion.truncated,
                "prompt_ids": group.prompt.ids,
                "completion_ids": rollout.completion.ids,
            }


def _response_metrics(groups: Sequence[Group]) -> dict[str, Any]:
    rollouts = [rollout for group in groups for rollout in group.rollouts]
    return {
        "reasons": dict(sorted(Counter(each.verdict.reason for each in rollouts).items())),
        "boxed_rate": fmean(each.verdict.extracted is not None for each in rollouts),
        "length_mean": fmean(len(each.completion.ids) for each in rollouts),
        "truncated_share": fmean(each.completion.truncated for each in rollouts),
    }
