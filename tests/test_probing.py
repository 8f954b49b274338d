import json
import random
from itertools import accumulate, count
from statistics import fmean
from types import SimpleNamespace

import pytest

from rlvr.cli.compose import compose_jobs
from rlvr.cli.main import main
from rlvr.monitor.forecast import forecast, remedy
from rlvr.monitor.statistics import expected_rounds
from tests import tiny


@pytest.fixture(scope="module")
def config():
    return compose_jobs(["train.prompts_per_step=4"])[0]


def groups_at(rates, rng, samples=16):
    return [tiny.make_group([3], [[0]] * samples, [float(rng.random() < p) for _ in range(samples)]) for p in rates]


def test_the_forecast_covers_the_share_in_a_runs_first_steps(train, overrides, tmp_path, capsys):
    changes = ["train.prompts_per_step=4", "train.steps=4", "optim.lr=3e-6"]
    assert main(["probe", *overrides, *changes]) == 0
    assert [each.name for each in tmp_path.iterdir()] == ["problems.jsonl"]
    found = json.loads(capsys.readouterr().out.splitlines()[-1])
    seen = fmean(each["mixed_groups"] / 4 for each in tiny.read_log(train(*changes), "metrics"))
    low, high = found["first_steps"]["mixed_low"], found["first_steps"]["mixed_high"]
    assert low <= seen <= high < low + 0.65
    assert (found["problems"], list(found["group_sizes"])) == (12, ["2", "4", "8", "16"])


def test_the_forecast_time_counts_each_copy_of_a_development_problem(overrides, tmp_path, monkeypatch, capsys):
    """Steps take no time here, and the probe's 32 rollouts a second each."""
    monkeypatch.setattr("rlvr.probing._step_seconds", lambda *_: 0)
    monkeypatch.setattr("rlvr.probing.time", SimpleNamespace(perf_counter=count(step=32).__next__))
    dev = tiny.write_problems(tmp_path / "dev.jsonl", 3, start=50)
    dev.write_text(dev.read_text() * 4)
    assert main(["probe", *overrides, "probe.problems=2", f"data.dev_path={dev}"]) == 0
    assert json.loads(capsys.readouterr().out.splitlines()[-1])["run_seconds"] == 2 * 3 * 4  # at the start and the end


def test_the_estimates_are_unbiased_and_their_intervals_cover(config):
    rng = random.Random(0)
    rates = [0] * 5 + [0.02, 0.1, 0.5, 0.9, 1]
    truth = {"all_wrong": fmean((1 - p) ** 8 for p in rates), "all_right": fmean(p**8 for p in rates)}
    truth["mixed"] = 1 - sum(truth.values())
    found = [forecast(groups_at(rng.choices(rates, k=32), rng), config) for _ in range(150)]
    for kind, share in truth.items():
        own = [each["group_sizes"]["8"] for each in found]
        assert fmean(each[kind] for each in own) == pytest.approx(share, abs=0.015)
        assert fmean(each[f"{kind}_low"] <= share <= each[f"{kind}_high"] for each in own) > 0.9
    seen = [fmean(rng.random() < truth["mixed"] for _ in range(16)) for _ in found]
    ranges = [(each["first_steps"]["mixed_low"], each["first_steps"]["mixed_high"]) for each in found]
    assert fmean(low <= share <= high for (low, high), share in zip(ranges, seen, strict=True)) > 0.9


@pytest.mark.parametrize(
    ("rates", "words"),
    [([0.5] * 9, "enough signal"), ([1] * 9, "harder"), ([0] * 9, "easier"), ([0] * 9 + [0.5], "train.curriculum")],
)
def test_the_remedy_fits(config, rates, words):
    assert words in remedy(forecast(groups_at(rates, random.Random(0)), config))


@pytest.mark.parametrize(("mixed", "size", "cap"), [(0.9, 32, 4), (0.1, 1, 5), (0.3, 4, 10), (0, 2, 3), (1, 2, 3)])
def test_the_expected_rounds_are_those_of_a_simulation(mixed, size, cap):
    rng = random.Random(0)

    def rounds():
        found = accumulate(sum(rng.random() < mixed for _ in range(size)) for _ in range(cap))
        return next((taken for taken, groups in enumerate(found, 1) if groups >= size), cap)

    assert expected_rounds(mixed, size, cap) == pytest.approx(fmean(rounds() for _ in range(3000)), rel=0.03)
