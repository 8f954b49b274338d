"""Simulated studies, in which the truth is known."""

from pathlib import Path

import numpy as np
import pytest
from scipy import stats

from rlvr.monitor.comparison.intervals import beaten, difference_interval
from rlvr.monitor.comparison.ranking import rank
from rlvr.monitor.comparison.reading import Entry, Problems, Score

PROBLEMS, SEED_NOISE = 200, 0.04
slow = pytest.mark.slow


def entry(rate, seed, shares):
    score = Score(Problems(len(shares), {"plain": "same"}, "dev"), "judge", shares.mean(), shares)
    folder = Path(f"{rate}/{seed}")
    return Entry(folder, {"command": "train", "optim.lr": rate}, {}, score, seed, folder)


def studies(gaps, seeds, count=1000, noise=SEED_NOISE, taste=0.0, first_noise=None):
    """Each study's table. `gaps` are each group's, in standard errors of a difference.

    All groups answer the same problems, which differ in difficulty. With `taste`, each finds its own of them easy.
    `first_noise` is the first group's, in place of `noise`.
    """
    random = np.random.default_rng(0)
    error = np.sqrt(2 * (noise**2 + 0.23 / PROBLEMS) / seeds + 2 * taste**2 / PROBLEMS)
    for _ in range(count):
        ease, entries = random.uniform(0.25, 0.65, PROBLEMS), []
        for rate, gap in enumerate(gaps):
            spread = first_noise if first_noise and rate == 0 else noise
            chances = ease + gap * error + random.choice([-taste, taste], PROBLEMS)
            chances = chances + random.normal(0, spread, (seeds, 1))
            entries += [entry(rate, *own) for own in enumerate(1.0 * (random.random(chances.shape) < chances))]
        yield rank(entries).tables[0]


def winners(*design, **options):
    return [table.groups[0].settings["optim.lr"] for table in studies(*design, **options) if table.outcome == "winner"]


@pytest.mark.parametrize(
    ("groups", "seeds", "options"),
    [
        (2, 3, {}),
        *(pytest.param(*design, {}, marks=slow) for design in [(2, 2), (2, 5), (3, 3), (4, 2), (4, 3), (4, 5), (8, 3)]),
        pytest.param(2, 3, {"noise": 0.1}, marks=slow),
        pytest.param(2, 3, {"noise": 0.0}, marks=slow),
        *(pytest.param(*design, {"noise": 0.0, "first_noise": 0.17}, marks=slow) for design in [(4, 3), (8, 3)]),
        pytest.param(2, 5, {"noise": 0.0, "taste": 0.2}, marks=slow),
    ],
)
def test_equal_settings_have_a_winner_in_at_most_6_percent_of_studies(groups, seeds, options):
    assert len(winners([0] * groups, seeds, **options)) <= 60


@slow
@pytest.mark.parametrize("seeds", [2, 3])
def test_groups_that_learn_nothing_do_not_make_a_tie_look_decided(seeds):
    assert len(winners([0, 0, *[-50] * 4], seeds)) <= 60


@slow
@pytest.mark.parametrize("gap", [1, 2, 3])
def test_groups_that_are_a_little_worse_do_not_make_a_tie_look_decided(gap):
    assert len(winners([0, 0, -gap, -gap], 3)) <= 60


@pytest.mark.parametrize(
    ("groups", "seeds"),
    [(2, 3), *(pytest.param(*design, marks=slow) for design in [(2, 5), (3, 3), (4, 2), (4, 3), (4, 5), (8, 3)])],
)
def test_a_gap_of_three_standard_errors_is_found_in_most_studies(groups, seeds):
    named = winners([3] + [0] * (groups - 1), seeds)
    assert named.count(0) > 500
    assert len(named) - named.count(0) <= 1


def test_a_smaller_lead_is_enough_over_several_rivals_that_are_level():
    for means, wins in (
        ([-1.02], False),
        ([-1.1], True),
        ([-0.9, -1.0], True),
        ([-0.9, -3.0], False),
        ([-0.8, -0.8], False),
    ):
        assert beaten(np.array(means), np.array(means) + 1).all() == wins


def test_single_seeds_never_have_a_winner_however_far_apart():
    assert {table.outcome for table in studies([8, 0], seeds=1, count=20)} == {"one seed"}


def test_with_noisy_seeds_the_interval_is_students():
    own, leader = (
        np.repeat(np.array(accuracies)[:, None], 100_000, 1) for accuracies in ([0.3, 0.4, 0.5], [0.6, 0.7, 0.8])
    )
    expected = stats.ttest_ind(own[:, 0], leader[:, 0]).confidence_interval()
    assert difference_interval(own, leader) == pytest.approx(expected)
    expected = stats.ttest_ind(own[:1, 0], leader[:, 0]).confidence_interval()
    assert difference_interval(own[:1], leader) == pytest.approx(expected)
    expected = stats.ttest_1samp(0.3 - leader[:, 0], 0).confidence_interval()
    assert difference_interval(own[:1], leader, fixed=True) == pytest.approx(expected)


def test_steady_rivals_do_not_make_the_leader_look_steadier_than_it_is():
    own, leader = (np.repeat(np.array(seeds)[:, None], 100_000, 1) for seeds in ([0.4, 0.41, 0.42], [0.44, 0.46, 0.48]))
    low, high = difference_interval(own, leader, [own[:, 0]] * 4)
    assert (high - low) / 2 > stats.t.ppf(0.975, 4) * stats.sem(leader[:, 0])


@pytest.mark.filterwarnings("error")
def test_seeds_that_agree_exactly_leave_the_doubt_about_problems():
    entries = [
        entry(rate, seed, np.array([1.0] * (5 + rate) + [0.0] * (5 - rate))) for rate in range(3) for seed in range(4)
    ]
    assert rank(entries).tables[0].outcome == "close"


@pytest.mark.filterwarnings("error")
def test_problems_that_no_reward_applied_to_are_left_out_of_the_difference():
    first, second = np.array([1, 1, 0, np.nan]), np.array([np.nan, 0, 0, 1])
    scores = [Score(Problems(4, {"plain": ""}, "dev"), "", np.nanmean(shares), shares) for shares in (first, second)]
    entries = [
        Entry(Path(), {"command": "eval", "eval.samples": index}, {}, score) for index, score in enumerate(scores)
    ]
    assert rank(entries).tables[0].rows[1].difference.mean == -0.5
