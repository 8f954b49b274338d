import json
import random
from collections import Counter
from statistics import fmean

import pytest

from rlvr.algo.curriculum import PromptSampler, chance_of_signal
from rlvr.cli.compose import compose_jobs


@pytest.fixture(scope="module")
def config():
    return compose_jobs(["train.curriculum=true", "train.prompts_per_step=4"])[0]


@pytest.mark.parametrize(("right", "wrong"), [(0, 0), (0, 8), (3, 5), (15, 1)])
def test_the_chance_of_signal_is_the_posterior_mean(right, wrong):
    rng = random.Random(0)
    rates = [rng.betavariate(right + 0.1, wrong + 0.1) for _ in range(20_000)]
    assert chance_of_signal(right, wrong, 8) == pytest.approx(fmean(1 - p**8 - (1 - p) ** 8 for p in rates), abs=0.01)


def test_the_curriculum_favours_middling_problems_and_revisits_the_rest(config):
    rng, dealer, seen = random.Random(0), PromptSampler(config, 60), Counter()
    rates = [0.5] * 6 + [0] * 27 + [1] * 27
    for step in range(600):
        indices = next(dealer.rounds())
        assert len(set(indices)) == 4
        dealer = dealer.after(indices, [[float(rng.random() < rates[index]) for _ in range(8)] for index in indices])
        seen.update(indices if step >= 100 else ())
    assert sum(seen[index] for index in range(6)) > 0.5 * seen.total()
    assert len(seen) == 60
    restored = PromptSampler(config, 60).restored(json.loads(json.dumps(dealer.state())))
    assert next(restored.rounds()) == next(dealer.rounds())
