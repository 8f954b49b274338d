"""What samples say about a policy, and how surely. Problems are the independent unit; samples of one are not.

SciPy takes a second to import, so the functions that need it import it themselves.
"""

import math
from collections.abc import Sequence
from statistics import NormalDist, fmean

_Z = NormalDist().inv_cdf(0.975)


def accuracy_interval(shares: Sequence[float], samples: float = 1) -> tuple[float, float]:
    """Wilson's 95% interval of the mean of `shares`, each a problem's share of right answers among `samples`.

    SciPy's takes only whole numbers of trials.
    """
    mean = fmean(shares)
    binomial, pull = mean * (1 - mean), _Z**2 / _trials(shares, samples)
    centre, half = mean + pull / 2, math.sqrt(pull * binomial + pull**2 / 4)
    return max(0.0, min(mean, (centre - half) / (1 + pull))), min(1.0, max(mean, (centre + half) / (1 + pull)))


def count_interval(shares: Sequence[float], samples: int, future: int) -> tuple[int, int]:
    """The 95% range of the count of successes in `future` new trials: beta-binomial, under Jeffreys' prior."""
    from scipy.stats import betabinom

    mean, trials = fmean(shares), _trials(shares, samples)
    low, high = betabinom.ppf([0.025, 0.975], future, mean * trials + 0.5, (1 - mean) * trials + 0.5)
    return int(low), int(high)


def _trials(shares: Sequence[float], samples: float) -> float:
    """How many independent trials would have the variance seen between problems. With one sample, one for each."""
    mean, problems = fmean(shares), len(shares)
    binomial = mean * (1 - mean)
    # One further problem of the greatest variance, lest a few problems that happen to agree look certain.
    between = (sum((share - mean) ** 2 for share in shares) + binomial) / (problems + 1)
    return problems * min(binomial / between, samples) if binomial > 0 else problems


def paired_interval(differences: Sequence[float]) -> tuple[float, float]:
    """The 95% interval of the mean of per-problem differences in [-1, 1].

    As in Agresti and Min's interval for matched pairs, half a win, half a loss and one tie are added first.
    """
    count = len(differences) + 2
    centre = sum(differences) / count
    half = _Z * math.sqrt(((sum(difference**2 for difference in differences) + 1) / count - centre**2) / count)
    return max(-1.0, centre - half), min(1.0, centre + half)


def paired_gains(before: Sequence[float | None], after: Sequence[float | None]) -> list[float]:
    """By problem, the change in its share of right answers. None stands for a problem that no reward applied to."""
    return [new - old for old, new in zip(before, after, strict=True) if old is not None and new is not None]


def all_from(count: int, samples: int, size: int) -> float:
    """The unbiased estimate of p^size, where `count` of the samples had the outcome whose chance is p."""
    return math.comb(count, size) / math.comb(samples, size)


def pass_at(k: int, right: int, samples: int) -> float:
    """The chance that k of the samples, drawn without replacement, include a right one. It is unbiased."""
    if not 1 <= k <= samples:
        raise ValueError(f"pass@{k} cannot be estimated from {samples} samples")
    return 1 - all_from(samples - right, samples, k)


def expected_rounds(mixed: float, size: int, cap: int) -> float:
    """Of dynamic sampling: a further round of `size` groups is taken as long as fewer than `size` are mixed."""
    from scipy.stats import binom

    return 1 + float(binom.cdf(size - 1, range(size, cap * size, size), mixed).sum())
