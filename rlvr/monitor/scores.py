"""What `rlvr eval` reports beyond accuracy, as pure functions of scored groups."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from statistics import fmean
from typing import Any

from rlvr.monitor.metrics import accuracy_metrics
from rlvr.monitor.statistics import paired_interval, pass_at
from rlvr.types import Group, Verdict


def pass_rates(groups: Sequence[Group], ks: Sequence[int]) -> dict[str, float]:
    """Without `ks`: at the powers of two, and at the number of samples."""
    samples = len(groups[0].rollouts)
    return {
        str(k): fmean(pass_at(k, group.right, samples) for group in groups)
        for k in sorted({*ks} or {samples, *(2**power for power in range(samples.bit_length()))})
    }


def majority_vote(group: Group, same: Callable[[str, str], bool]) -> float:
    """The chance that the commonest answer is right, a tie being settled by lot. The reference has no say."""
    camps: dict[str, list[Verdict]] = {}
    for verdict in (rollout.verdict for rollout in group.rollouts):
        if (answer := verdict.extracted) is not None:
            first = answer if answer in camps else next((each for each in camps if same(each, answer)), answer)
            camps.setdefault(first, []).append(verdict)
    most = max(map(len, camps.values()), default=0)
    shares = [fmean(each.right for each in camp) for camp in camps.values() if len(camp) == most]
    return fmean(shares) if shares else 0.0


def breakdown(groups: Sequence[Group], labels: Sequence[str]) -> dict[str, dict[str, Any]]:
    by_label = defaultdict(list)
    for group, label in zip(groups, labels, strict=True):
        by_label[label].append(group)
    ordered = sorted(by_label, key=lambda label: label.zfill(20) if label.isdecimal() else label)
    return {label: accuracy_metrics(by_label[label]) for label in ordered}


def comparison(before: Sequence[Group], after: Sequence[Group], boxed: bool) -> dict[str, Any]:
    """The gain on the same problems. Under the boxed reward, also its two parts, which add up to it."""
    pairs = list(zip(before, after, strict=True))
    gains = [(new.right - old.right) / len(new.rollouts) for old, new in pairs]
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
    old_boxed, new_boxed = (sum(each.verdict.extracted is not None for each in group.rollouts) for group in (old, new))
    if not (both := min(old_boxed, new_boxed)):
        return 0.0
    return both / len(new.rollouts) * (new.right / new_boxed - old.right / old_boxed)
