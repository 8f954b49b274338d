"""What `rlvr eval` reports beyond accuracy: figures from scored groups, and its result in words."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from statistics import fmean
from typing import Any

from rlvr.errors import RewardError, excerpt
from rlvr.monitor.metrics import accuracy_metrics, share_right
from rlvr.monitor.statistics import paired_gains, paired_interval, pass_at
from rlvr.monitor.summary import describe_accuracy, scored_problems
from rlvr.types import Group, Record, Verdict

_VALUES_LISTED = 30


def pass_rates(groups: Sequence[Group], ks: Sequence[int]) -> dict[str, float]:
    """Without `ks`: at the powers of two, and at the number of samples.

    A problem counts towards pass@k if a reward applied to k of its samples, since fewer give no unbiased estimate.
    """
    samples = min(len(group.rollouts) for group in groups)
    counts = [(group.right, len(group.rewards)) for group in groups]
    chances = {
        str(k): [pass_at(k, right, scored) for right, scored in counts if scored >= k]
        for k in sorted({*ks} or {samples, *(2**power for power in range(samples.bit_length()))})
    }
    return {k: fmean(by_problem) for k, by_problem in chances.items() if by_problem}


def majority_vote(group: Group, same: Callable[[str, str], bool]) -> float:
    """The chance that the commonest answer is right, a tie being settled by lot. The reference has no say."""
    camps: dict[str, list[Verdict]] = {}
    for verdict in (rollout.verdict for rollout in group.rollouts):
        if (answer := verdict.extracted) is not None:
            first = answer if answer in camps else next((known for known in camps if same(known, answer)), answer)
            camps.setdefault(first, []).append(verdict)
    most = max(map(len, camps.values()), default=0)
    shares = [fmean(verdict.right for verdict in camp) for camp in camps.values() if len(camp) == most]
    return fmean(shares) if shares else 0.0


def breakdown(groups: Sequence[Group], labels: Sequence[str]) -> dict[str, dict[str, Any]]:
    by_label = defaultdict(list)
    for group, label in zip(groups, labels, strict=True):
        by_label[label].append(group)
    ordered = sorted(by_label, key=lambda label: label.zfill(20) if label.isdecimal() else label)
    return {
        label: accuracy_metrics(by_label[label]) for label in ordered if any(group.rewards for group in by_label[label])
    }


def comparison(before: Sequence[Group], after: Sequence[Group], boxed: bool) -> dict[str, Any]:
    """The gain on the same problems. Under the boxed reward, also its two parts, which add up to it."""
    pairs = [(old, new) for old, new in zip(before, after, strict=True) if old.rewards and new.rewards]
    if not pairs:
        raise RewardError("A reward applied to no problem for both models, so they cannot be compared.")
    gains = paired_gains([*map(share_right, before)], [*map(share_right, after)])
    low, high = paired_interval(gains)
    more_right = fmean(_gain_where_both_box(old, new) for old, new in pairs)
    return {
        "gain": fmean(gains),
        "gain_low": low,
        "gain_high": high,
        "better": sum(gain > 0 for gain in gains),
        "worse": sum(gain < 0 for gain in gains),
        "learned_to_box": fmean(gains) - more_right if boxed else None,
        "got_more_right": more_right if boxed else None,
    }


def _gain_where_both_box(old: Group, new: Group) -> float:
    """The change in accuracy among boxed answers, over the share of samples that both models box."""
    old_boxed, new_boxed = (
        sum(rollout.verdict.extracted is not None for rollout in group.rollouts) for group in (old, new)
    )
    if not (both := min(old_boxed / len(old.rewards), new_boxed / len(new.rewards))):
        return 0.0
    return both * (new.right / new_boxed - old.right / old_boxed)


def describe_scores(summary: Record, column: str | None) -> Iterator[str]:
    yield from _describe_model(summary, column)
    if "baseline" not in summary:
        return
    yield from _describe_model(summary["baseline"], column)
    change = summary["comparison"]
    gain, low, high = (100 * change[key] for key in ("gain", "gain_low", "gain_high"))
    yield (
        f"Gain over the baseline: {gain:+.1f} points (paired 95% interval {low:+.1f} to {high:+.1f}); "
        f"{change['better']} problems got better and {change['worse']} worse."
    )
    if change["learned_to_box"] is not None:
        yield f"  learned to box  {100 * change['learned_to_box']:+.1f} (where only one of the two boxed an answer)"
        yield f"  got more right  {100 * change['got_more_right']:+.1f} (where both did)"
    if low <= 0 <= high:
        yield "The interval includes 0: these problems do not tell the two models apart."


def _describe_model(scores: Record, column: str | None) -> Iterator[str]:
    how = f"{scores['samples']} at temperature {scores['temperature']:g}" if scores["temperature"] else "greedy"
    yield f"{scores['model']}, {scores['problems']} problems, {how}"
    yield f"  accuracy       {describe_accuracy(scores)}"
    if unscored := scores.get("unscored_problems"):
        yield f"  left out       {unscored} problems that no reward applied to"
    if scores["samples"] > 1:
        yield "  pass@k         " + ", ".join(f"@{k} {rate:.1%}" for k, rate in scores["pass_at"].items())
        if scores["majority_vote"] is not None:
            yield f"  majority vote  {scores['majority_vote']:.1%}"
    yield f"  boxed          {scores['boxed_rate']:.1%}"
    yield f"  truncated      {scores['truncated_share']:.1%}"
    if "tool_calls_mean" in scores:
        yield f"  tool calls     {scores['tool_calls_mean']:.1f} each, {scores['tool_error_share']:.1%} failed"
    yield "  reasons        " + " ".join(f"{reason}={count}" for reason, count in scores["reasons"].items())
    if len(sources := scores.get("sources", {})) > 1:
        yield from _describe_parts("source", sources)
    yield from _describe_parts(column, scores["by"] or {})


def _describe_parts(column: str | None, parts: Record) -> Iterator[str]:
    values = list(parts.items())
    for value, scores in values[:_VALUES_LISTED]:
        yield f"  {column} {excerpt(value, 40)}: {describe_accuracy(scores)} on {scored_problems(scores)}"
    if len(values) > _VALUES_LISTED:
        yield f"  ... and {len(values) - _VALUES_LISTED} more values of {column}"
