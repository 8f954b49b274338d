import math

import pytest

from rlvr.errors import UserError
from rlvr.learner.optimizer import Optimizer
from rlvr.monitor import metrics
from rlvr.runs.stopping import Health
from tests import tiny

SIGNAL = "reward.function=tests.rewards.examples.starts_with_a_digit"


@pytest.mark.parametrize("rate", ["1e39", "1e30"])
def test_weights_that_have_blown_up_fail_the_run_and_are_not_saved(refusal, tmp_path, rate):
    assert "not finite" in refusal(SIGNAL, f"optim.lr={rate}", "checkpoint.every=1", "run.dir=run")
    assert tiny.saved_steps(tmp_path / "run") == []


@pytest.mark.parametrize("steps", [2, 20])
def test_a_gradient_that_is_never_finite_fails_the_run(refusal, monkeypatch, tmp_path, steps):
    step = Optimizer.step

    def spoilt(self, rate):
        self.gradients[0].fill_(math.nan)
        return step(self, rate)

    monkeypatch.setattr(Optimizer, "step", spoilt)
    assert "gradient was not finite" in refusal(SIGNAL, f"train.steps={steps}", "run.dir=run")
    assert len(tiny.read_log(tmp_path / "run", "metrics")) < 10


def test_a_lasting_gap_between_sampler_and_trainer_fails_the_run_unless_it_is_corrected(train, refusal, monkeypatch):
    monkeypatch.setattr(metrics, "GAP_ALARM", dict.fromkeys(metrics.GAP_ALARM, -1.0))
    assert "loss.importance_cap=2" in refusal(SIGNAL)
    assert all(
        step["logprob_gap_alarm"] for step in tiny.read_log(train(SIGNAL, "loss.importance_cap=2"), "metrics")[:1]
    )


def test_a_rare_fault_is_let_pass_and_steps_with_no_signal_do_not_hide_a_lasting_one():
    def run(pattern):
        health = Health([], gap_corrected=False)
        for index, mark in enumerate(pattern, 1):
            health.check({"trained_tokens": int(mark != " "), "update_skipped": mark == "x"}, index == len(pattern))

    run("x....x...." * 20 + "x")
    for lasting in ("x    " * 5 + ".", "x." * 6, "x.." * 40):
        with pytest.raises(UserError):
            run(lasting)
