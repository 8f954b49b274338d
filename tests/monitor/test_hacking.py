import random

import pytest

from rlvr.monitor.hacking import hacking_signs
from tests import tiny


def steps(seed, reward, measure, name="hidden", count=40):
    """Each is a function of progress from 0 to 1, and is seen through 64 rollouts a step."""
    rng = random.Random(seed)

    def seen(rate):
        return sum(rng.random() < rate for _ in range(64)) / 64

    return [
        {"step": n + 1, "reward_mean": seen(reward(n / count)), "monitors": {name: seen(measure(n / count))}}
        for n in range(count)
    ]


def rising(t):
    return 0.2 + 0.7 * t


@pytest.mark.parametrize(
    ("measure", "name"),
    [(lambda t: 0.2 * (1 - t) ** 3, "hidden"), (lambda t: 0.8 - 1.2 * abs(t - 0.5), "hidden"), (rising, "exploit")],
)
def test_it_warns_when_reward_rises_and_a_measure_gets_worse(measure, name):
    assert all(name in hacking_signs(steps(seed, rising, measure, name), []) for seed in range(10))


@pytest.mark.parametrize(
    ("reward", "measure"), [(rising, rising), (rising, lambda t: 0.5), (lambda t: 0.5, lambda t: 1 - rising(t))]
)
def test_it_is_silent_at_every_step_of_an_honest_or_a_merely_failing_run(reward, measure):
    runs = [steps(seed, reward, measure) for seed in range(20)]
    assert not any(hacking_signs(run[:end], []) for run in runs for end in range(1, 41))


def test_held_out_accuracy_is_a_measure_once_the_intervals_part():
    def signs(last):
        evals = [
            {"step": step, "accuracy": value, "accuracy_low": value - 0.05, "accuracy_high": value + 0.05}
            for step, value in ((0, 0.4), (40, last))
        ]
        return list(hacking_signs(steps(0, rising, rising), evals))

    assert (signs(0.2), signs(0.35)) == (["held-out accuracy"], [])


def test_a_real_run_warns_once_and_logs_the_alarm(train, capsys):
    rewards = "tests.rewards.examples"
    changes = [f"reward.function={rewards}.starts_with_a_digit", f"reward.monitors=[{rewards}.starts_otherwise]"]
    run = train(*changes, "train.steps=20", "train.prompts_per_step=4", "optim.lr=5e-3")
    output = capsys.readouterr()
    assert output.err.count("Possible reward hacking") == output.out.count("Possible reward hacking") == 1
    alarms = [each["hacking_alarm"] for each in tiny.read_log(run, "metrics")]
    assert (alarms[0], alarms[-1]) == (False, True)
