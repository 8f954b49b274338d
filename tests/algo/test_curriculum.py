import json
import random
from collections import Counter
from statistics import fmean

import pytest

from rlvr.algo.curriculum import PromptSampler, batch_at, chance_of_signal
from rlvr.config.training import TrainConfig


def new_sampler():
    return PromptSampler(60, TrainConfig(prompts_per_step=4, curriculum=True), 8, seed=0, shuffle=True)


@pytest.mark.parametrize(("right", "wrong"), [(0, 0), (0, 8), (3, 5), (15, 1)])
def test_the_chance_of_signal_is_the_posterior_mean(right, wrong):
    rng = random.Random(0)
    rates = [rng.betavariate(right + 0.1, wrong + 0.1) for _ in range(20_000)]
    assert chance_of_signal(right, wrong, 8) == pytest.approx(fmean(1 - p**8 - (1 - p) ** 8 for p in rates), abs=0.01)


def test_the_curriculum_favours_middling_problems_and_revisits_the_rest():
    rng, sampler, seen = random.Random(0), new_sampler(), Counter()
    rates = [0.5] * 6 + [0] * 27 + [1] * 27
    for step in range(600):
        indices = next(sampler.rounds())
        assert len(set(indices)) == 4
        sampler = sampler.after(indices, [[float(rng.random() < rates[index]) for _ in range(8)] for index in indices])
        seen.update(indices if step >= 100 else ())
    assert sum(seen[index] for index in range(6)) > 0.5 * seen.total()
    assert len(seen) == 60
    restored = new_sampler().restored(json.loads(json.dumps(sampler.state())))
    assert next(restored.rounds()) == next(sampler.rounds())


@pytest.mark.parametrize(
    ("rewards", "successes", "tally"),
    [
        ([1.0] * 8, 0, (0, 8)),
        ([0.5] * 8, 8, (8, 0)),
        ([1.0, *[float("nan")] * 7], 1, (1, 0)),
        ([0.0, 1.0] * 4, 0, (4, 4)),
    ],
)
def test_a_group_with_no_signal_is_tallied_by_its_success(rewards, successes, tally):
    assert new_sampler().after([7], [rewards], [successes]).tallies == {7: tally}


def test_every_epoch_meets_each_problem_once():
    rng = random.Random(0)
    for seed in range(20):
        items, size = list(range(rng.randint(10, 30))), rng.randint(2, 40)
        met = [each for step in range(1, 31) for each in batch_at(items, (step - 1) * size, size, seed)]
        first, second = met[: len(items)], met[len(items) : 2 * len(items)]
        assert sorted(first) == sorted(second) == items
        assert items != first != second


def test_without_shuffling_problems_come_in_file_order():
    assert [batch_at("abc", start, 2, None) for start in (0, 2, 4)] == [["a", "b"], ["c", "a"], ["b", "c"]]
