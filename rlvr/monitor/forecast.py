"""What a probe's groups say of a run's: how many will carry signal, at each group size."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from datetime import timedelta
from statistics import fmean
from typing import Any

from rlvr.algo.advantages import group_returns
from rlvr.config import Config
from rlvr.monitor.metrics import eval_metrics, share_right
from rlvr.monitor.statistics import accuracy_interval, all_from, count_interval
from rlvr.monitor.summary import LOW_SIGNAL_SHARE, advice, describe_accuracy, scored_problems
from rlvr.types import Group, Record

FIRST_GROUPS = 16  # enough for a share, and few enough that even a quick learner has hardly moved
_KINDS = ("all_wrong", "mixed", "all_right")


def forecast(groups: Sequence[Group], config: Config) -> dict[str, Any]:
    samples, size = len(groups[0].rollouts), config.rollout.group_size
    sizes = sorted({size, *(2**power for power in range(1, samples.bit_length()))})
    chances = {other: [_chances(group, other, config) for group in groups] for other in sizes}
    steps = min(math.ceil(FIRST_GROUPS / config.train.prompts_per_step), config.train.steps)
    count = steps * config.train.prompts_per_step
    low, high = count_interval([problem["mixed"] for problem in chances[size]], samples // size, count)
    return {
        **eval_metrics(groups),
        "problems_by_right": dict(sorted(Counter(group.right for group in groups if group.rewards).items())),
        "always_solved": sum(share_right(group) == 1 for group in groups),
        "rewarded_wrong": fmean(problem["rewarded_wrong"] for problem in chances[size]),
        "group_size": size,
        "group_sizes": {str(other): _shares(chances[other], samples // other) for other in sizes},
        "first_steps": {"steps": steps, "groups": count, "mixed_low": low / count, "mixed_high": high / count},
    }


def describe_forecast(found: Record) -> Iterator[str]:
    by_right, samples, first = found["problems_by_right"], found["samples"], found["first_steps"]
    never, always = by_right.get(0, 0), found["always_solved"]
    yield f"{found['problems']} training problems, {samples} rollouts each"
    yield f"  pass rate   {describe_accuracy(found)}"
    yield f"  problems    {never} never solved, {scored_problems(found) - never - always} sometimes, {always} always"
    yield f"  boxed       {found['boxed_rate']:.1%}"
    yield f"  truncated   {found['truncated_share']:.1%}"
    if "tool_calls_mean" in found:
        yield f"  tool calls  {found['tool_calls_mean']:.1f} each, {found['tool_error_share']:.1%} failed"
    yield "Expected share of groups (95% interval)"
    yield f"  {'size':>6}   " + "".join(f"{kind.replace('_', ' '):22}" for kind in _KINDS).rstrip()
    for size, shares in found["group_sizes"].items():
        cells = (f"{shares[kind]:.0%} ({shares[f'{kind}_low']:.0%} to {shares[f'{kind}_high']:.0%})" for kind in _KINDS)
        mark = "<- this run" if int(size) == found["group_size"] else ""
        yield f"  {size:>6}   {''.join(f'{cell:22}' for cell in cells)}{mark}".rstrip()
    yield (
        f"Of the {first['groups']} groups that the first {first['steps']} steps start with, expect "
        f"{first['mixed_low']:.0%} to {first['mixed_high']:.0%} to be mixed."
    )
    yield (
        f"A step would take about {found['step_seconds']:.1f} s here, and the run with its evaluations "
        f"{timedelta(seconds=round(found['run_seconds']))}, if lengths and rewards stayed as they are."
    )
    yield found["remedy"]


def remedy(found: Record) -> str:
    shares = found["group_sizes"][str(found["group_size"])]
    if shares["mixed"] >= LOW_SIGNAL_SHARE:
        return "That is enough signal to train on."
    counts = {f"{kind}_groups": shares[kind] for kind in _KINDS} | {"rewarded_wrong_groups": found["rewarded_wrong"]}
    return f"That is little signal. {advice([{**found, **counts}])}"


def _chances(group: Group, size: int, config: Config) -> dict[str, float]:
    """Of each kind of group, for `size` of the rollouts. Under 0 and 1, they estimate (1 - p)^size and p^size."""
    returns = zip(group.rollouts, zip(*group_returns(group, config.returns), strict=True), strict=True)
    scored = [(rollout.verdict, earned) for rollout, earned in returns if rollout.verdict.applies]
    samples = len(group.rollouts)
    unscored = samples - len(scored)
    none_scored = all_from(unscored, samples, size)

    def tie(among: Iterable[tuple[float, ...]]) -> float:
        """That at least one is scored, and that all which are have one and the same of these returns."""
        return sum(all_from(count + unscored, samples, size) - none_scored for count in Counter(among).values())

    return {
        "all_wrong": tie(earned for verdict, earned in scored if not verdict.right),
        "mixed": max(0.0, 1 - none_scored - tie(earned for _, earned in scored)),
        "all_right": tie(earned for verdict, earned in scored if verdict.right),
        "rewarded_wrong": tie(earned for verdict, earned in scored if not verdict.right and verdict.reward > 0),
    }


def _shares(chances: Sequence[dict[str, float]], trials: int) -> dict[str, float]:
    shares: dict[str, float] = {}
    for kind in _KINDS:
        by_problem = [problem[kind] for problem in chances]
        low, high = accuracy_interval(by_problem, trials)
        shares |= {kind: fmean(by_problem), f"{kind}_low": low, f"{kind}_high": high}
    return shares
