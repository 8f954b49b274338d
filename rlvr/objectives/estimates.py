"""What samples say about a policy, and how surely. Problems are the independent unit; samples of one are not."""

import math
from collections.abc import Sequence
from itertools import takewhile
from statistics import NormalDist, fmean

_Z = NormalDist().inv_cdf(0.975)


def accuracy_interval(shares: Sequence[float], samples: int = 1, future: int | None = None) -> tuple[float, float]:
    """The 95% interval of the mean of `shares`, each a problem's share of right answers among `samples`.

    It is Wilson's, on the number of independent trials that would have the variance seen between problems.
    With one sample, that is the number of problems. With `future`, it is for the share seen in so many new trials.
    """
    mean, problems = fmean(shares), len(shares)
    binomial = mean * (1 - mean)
    # One further problem of the greatest variance, lest a few problems that happen to agree look certain.
    between = (sum((share - mean) ** 2 for share in shares) + binomial) / (problems + 1)
    trials = problems * min(binomial / between, samples) if binomial else problems
    pull = _Z**2 * (1 / trials + (1 / future if future else 0))
    centre, half = mean + pull / 2, math.sqrt(pull * binomial + pull**2 / 4)
    return max(0.0, min(mean, (centre - half) / (1 + pull))), min(1.0, max(mean, (centre + half) / (1 + pull)))


def paired_interval(differences: Sequence[float]) -> tuple[float, float]:
    """The 95% interval of the mean of per-problem differences in [-1, 1].

    As in Agresti and Min's interval for matched pairs, half a win, half a loss and one tie are added first.
    """
    count = len(differences) + 2
    centre = sum(differences) / count
    half = _Z * math.sqrt(((sum(each**2 for each in differences) + 1) / count - centre**2) / count)
    return max(-1.0, centre - half), min(1.0, centre + half)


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
    if not 0 < mixed < 1:
        return 1 if mixed else cap

    def chance(count: int, groups: int) -> float:
        ways = math.lgamma(groups + 1) - math.lgamma(count + 1) - math.lgamma(groups - count + 1)
        return math.exp(ways + count * math.log(mixed) + (groups - count) * math.log1p(-mixed))

    short = (sum(chance(count, taken * size) for count in range(size)) for taken in range(1, cap))
    return 1 + sum(takewhile(lambda each: each > 1e-9, short))
