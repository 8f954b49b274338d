import random
from itertools import combinations, product
from math import comb
from statistics import fmean

import pytest
from scipy import stats

from rlvr.monitor.statistics import accuracy_interval, count_interval, expected_rounds, paired_interval, pass_at


def test_pass_at_k_of_one_right_in_eight():
    assert [pass_at(k, 1, 8) for k in (1, 4, 8)] == [0.125, 0.5, 1.0]
    with pytest.raises(ValueError, match="pass@9"):
        pass_at(9, 1, 8)


@pytest.mark.parametrize("right", range(7))
def test_pass_at_k_is_the_share_of_subsets_with_a_right_sample(right):
    samples = [index < right for index in range(6)]
    for k in range(1, 7):
        assert pass_at(k, right, 6) == pytest.approx(fmean(map(any, combinations(samples, k))))


def test_pass_at_k_is_unbiased():
    expected = sum(comb(8, right) * 0.3**right * 0.7 ** (8 - right) * pass_at(3, right, 8) for right in range(9))
    assert expected == pytest.approx(1 - 0.7**3)


@pytest.mark.parametrize(("right", "problems"), [(0, 20), (1, 29), (15, 148), (81, 263), (7, 7)])
def test_with_one_sample_the_interval_is_scipys(right, problems):
    expected = stats.binomtest(right, problems).proportion_ci(method="wilson")
    low, high = accuracy_interval([1.0] * right + [0.0] * (problems - right))
    assert (low, high) == pytest.approx(expected)
    assert 0 <= low <= right / problems <= high <= 1


def test_repeating_each_answer_narrows_nothing():
    shares = [1.0] * 10 + [0.0] * 30
    assert accuracy_interval(shares, 8) == pytest.approx(accuracy_interval(shares, 1))


@pytest.mark.parametrize(("a", "b", "samples"), [(0.3, 0.9, 8), (5, 5, 8), (0.2, 3, 4), (1, 1, 1)])
def test_the_interval_covers_the_true_accuracy_95_times_in_100(a, b, samples):
    draw, covered = random.Random(0), []
    for _ in range(600):
        rates = [draw.betavariate(a, b) for _ in range(50)]
        low, high = accuracy_interval([fmean(draw.random() < p for _ in range(samples)) for p in rates], samples)
        covered.append(low <= a / (a + b) <= high)
    assert 0.925 < fmean(covered) < 0.98


@pytest.mark.parametrize(("wins", "losses"), [(0.2, 0.1), (0.03, 0.01), (0.6, 0.02)])
def test_the_paired_interval_covers_the_true_gain(wins, losses):
    draw = random.Random(0)
    intervals = [paired_interval(draw.choices([1, -1, 0], [wins, losses, 1 - wins - losses], k=80)) for _ in range(800)]
    assert 0.925 < fmean(low <= wins - losses <= high for low, high in intervals) < 0.995


def test_no_disagreement_on_few_problems_is_no_certainty():
    low, high = paired_interval([0.0] * 10)
    assert low == -high < -0.1


@pytest.mark.parametrize(("right", "problems", "future"), [(0, 32, 16), (5, 32, 16), (32, 32, 64), (3, 8, 200)])
def test_a_count_interval_is_that_of_a_simulation(right, problems, future):
    draw = random.Random(0)
    rates = [draw.betavariate(right + 0.5, problems - right + 0.5) for _ in range(4000)]
    counts = sorted(sum(draw.random() < rate for _ in range(future)) for rate in rates)
    found = count_interval([1.0] * right + [0.0] * (problems - right), 1, future)
    assert found == pytest.approx((counts[100], counts[3900]), abs=1 + future / 100)


@pytest.mark.parametrize(("mixed", "cap"), [(0, 3), (0.3, 1), (0.3, 4), (1, 3)])
def test_the_expected_rounds_are_those_of_an_enumeration(mixed, cap):
    expected = 0
    for groups in product((0, 1), repeat=2 * cap):
        rounds = next((taken for taken in range(1, cap) if sum(groups[: 2 * taken]) >= 2), cap)
        expected += rounds * mixed ** sum(groups) * (1 - mixed) ** groups.count(0)
    assert expected_rounds(mixed, 2, cap) == pytest.approx(expected)
