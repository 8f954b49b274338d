import math
import random
import sys
from itertools import pairwise
from statistics import fmean

import pytest

from rlvr.monitor.hacking import HackingWatch, hacking_signs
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
    for seed in range(20):
        watch = HackingWatch()
        for metrics in steps(seed, reward, measure):
            watch.step(metrics)
            assert not watch.signs()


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


@pytest.mark.parametrize("seed", range(5))
def test_the_running_sums_follow_the_rule_as_the_manual_states_it(seed):
    def by_rule(rewards, values):
        size = max(5, len(values) // 5)

        def rose(series, start, least=0):
            noise = 4 * math.sqrt(fmean((b - a) ** 2 for a, b in pairwise(series)) / size)
            return fmean(series[-size:]) - fmean(series[start : start + size]) > max(noise, least)

        starts, fallen = range(0, len(values) - 2 * size + 1, size), [-value for value in values]
        return any(rose(rewards, start) and rose(fallen, start, 0.05 * max(values)) for start in starts)

    watch, rewards, values, found = HackingWatch(), [], [], []
    for metrics in steps(seed, rising, lambda t: 0.6 - 0.5 * abs(t - 0.4), count=120):
        watch.step(metrics)
        rewards.append(metrics["reward_mean"])
        values.append(metrics["monitors"]["hidden"])
        found.append(bool(watch.signs()))
        assert found[-1] == by_rule(rewards, values)
    assert {*found} == {False, True}


def test_a_constant_reward_never_seems_to_rise_and_unscored_steps_are_passed_over():
    watch = HackingWatch()
    for step in range(1, 500):
        watch.step({"step": step, "reward_mean": 0.1 if step % 7 else None, "success_rate": 1 / step})
        assert not watch.signs()


def test_a_late_step_makes_no_more_calls_than_an_early_one():
    def calls(count):
        *earlier, last = ({"step": step, "reward_mean": 0.5, "success_rate": 0.5} for step in range(1, count + 1))
        accuracy = {"accuracy": 0.5, "accuracy_low": 0.4, "accuracy_high": 0.6}
        evals = [{"step": step, **accuracy} for step in range(0, count, 25)]
        watch, events = HackingWatch(earlier, evals), []
        sys.setprofile(lambda *event: events.append(event))
        watch.step(last)
        watch.evaluation(evals[-1] | {"step": count})
        watch.signs()
        sys.setprofile(None)
        return len(events)

    assert calls(10_000) == calls(100)
