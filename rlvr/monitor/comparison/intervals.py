"""How sure the difference between two groups of runs is, when problems are shared and seeds are few."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from scipy.special import chdtrc, ndtri, stdtrit

from rlvr.monitor.statistics import paired_interval

Floats = NDArray[np.float64]
_Spread = tuple[float, float]  # a variance, and the degrees of freedom of its estimate


def difference_interval(
    own: Floats, leader: Floats, others: Sequence[Floats] = (), fixed: bool = False
) -> tuple[float, float]:
    """The 95% interval of `own`'s accuracy minus the `leader`'s, over new problems and new seeds of training.

    Both are [seeds, problems] shares of right answers. `others` are the accuracies, by seed, of the remaining groups.
    A lone seed is taken to vary as the other side's do, unless it is a `fixed` model, which no seed would change.
    """
    differences, seeded = own.mean(0) - leader.mean(0), [shares for shares in (own, leader) if len(shares) > 1]
    low, high = paired_interval(differences.tolist())  # it is never narrower, since a few seeds may agree by chance
    if not seeded:
        return low, high
    pair, problems = (own.mean(1), leader.mean(1)), len(differences)
    over_seeds, freedom = _pooled(pair, 1 / len(seeded[0])) if fixed else _seed_spread(*pair, others, problems)
    # Luck on single answers is already in the spread over seeds, so it is taken out of the spread over problems.
    luck = sum((shares - shares.mean(1, keepdims=True)).var(0, ddof=1).mean() / len(shares) for shares in seeded)
    over_problems = max(0.0, differences.var() - luck) / max(1, problems - 1)
    # Satterthwaite's degrees of freedom, where the part for problems is as good as known.
    freedom *= (1 + over_problems / over_seeds) ** 2 if over_seeds > 1e-12 else math.inf
    middle, half = float(differences.mean()), _margin((over_seeds + over_problems, freedom))
    return max(-1.0, min(low, middle - half)), min(1.0, max(high, middle + half))


def beaten(means: Floats, highs: Floats) -> NDArray[np.bool_]:
    """Which groups the leader beats, given their differences from it and the upper ends of their 95% intervals.

    The leader is picked after looking, so against one rival the test has two sides, at 4% in all. Chance far less often
    lifts a group above several that are level with each other. One side is then enough, at 5%.
    """
    margins = highs - means
    level = means >= means.max() - margins[means.argmax()] / 2
    return means + margins * ndtri(0.95 if level.sum() > 1 else 0.98) / ndtri(0.975) < 0


def _seed_spread(own: Floats, leader: Floats, others: Sequence[Floats], problems: int) -> _Spread:
    """Two or three seeds say little of a spread, so groups of about the same accuracy as `own` lend theirs.

    Those far from it do not: a run that learned nothing is steadier than one that did, and one that diverged is wilder.
    The leader never borrows, since the group whose seeds vary most is the likeliest to lead by chance.
    """
    pair, weight = [own, leader], 1 / len(own) + 1 / len(leader)
    if min(len(own), len(leader)) == 1:
        return _pooled(pair, weight)
    reach = _margin(_pooled([*pair, *others], weight))
    near = [seeds for seeds in others if len(seeds) > 1 and abs(seeds.mean() - own.mean()) <= reach]
    lenders = near if near and _vary_alike([*pair, *near], problems) else []
    variances, freedom = np.array([_pooled([own, *lenders], 1 / len(own)), _pooled([leader], 1 / len(leader))]).T
    if not variances.any():
        return 0.0, freedom.sum()
    # Welch's degrees of freedom of 1947. Satterthwaite's are too few when both sides have two or three seeds.
    return variances.sum(), min(variances.sum() ** 2 / (variances**2 / (freedom + 2)).sum() - 2, freedom.sum())


def _pooled(groups: Sequence[Floats], weight: float) -> _Spread:
    """Of a quantity with `weight` times the variance of a seed, which is pooled over the groups."""
    freedom = sum(len(seeds) - 1 for seeds in groups)
    return weight * sum(seeds.var() * len(seeds) for seeds in groups) / freedom, freedom


def _margin(spread: _Spread) -> float:
    """Student's."""
    variance, freedom = spread
    return stdtrit(freedom, 0.975) * math.sqrt(variance)


def _vary_alike(groups: Sequence[Floats], problems: int) -> bool:
    """Bartlett's test at 5%. Half a problem is added to each spread, since accuracies can tie exactly."""
    freedom = np.array([len(seeds) - 1 for seeds in groups])
    variances = np.array([seeds.var(ddof=1) for seeds in groups]) + (0.5 / problems) ** 2
    statistic = freedom @ np.log(np.average(variances, weights=freedom) / variances)
    correction = 1 + ((1 / freedom).sum() - 1 / freedom.sum()) / (3 * (len(groups) - 1))
    return bool(chdtrc(len(groups) - 1, max(0.0, statistic) / correction) > 0.05)
