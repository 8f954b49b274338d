"""Resumes that change the rate, the batch or the evaluation, and runs that end before their last step."""

import json
import random
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import rlvr
from rlvr import session
from rlvr.cli.main import main
from rlvr.runs.evals import has_stalled
from rlvr.runtime import Runtime
from tests import tiny

SIGNAL = "reward.function=tests.rewards.examples.starts_with_a_digit"


@pytest.fixture
def dev(tmp_path):
    return f"data.dev_path={tiny.write_problems(tmp_path / 'dev.jsonl', 4, start=50)}"


@pytest.fixture
def accuracies(monkeypatch):
    """Sets what the evaluation of each step finds."""

    def script(*values):
        def evaluate(self, real=Runtime.evaluate):
            return real(self) | {"accuracy": values[self.state.step], "reward_mean": 0.0}

        monkeypatch.setattr(Runtime, "evaluate", evaluate)

    return script


def manifest(run):
    return json.loads((run / "manifest.json").read_text())


def audit_passes(run, capsys):
    capsys.readouterr()
    return main(["audit", str(run)]) == 0 and "[skip]" not in capsys.readouterr().out


def test_a_new_rate_applies_from_the_resume_on_and_the_audit_follows_it(train, capsys):
    run = train(SIGNAL, "train.steps=2")
    assert main(["train", f"resume={run}", "train.steps=4", "optim.lr=0"]) == 0
    assert "optim.lr was 0.001, and is now 0.0" in capsys.readouterr().out
    assert [record["learning_rate"] for record in tiny.read_log(run, "metrics")] == [1e-3, 1e-3, 0, 0]
    before, after = (tiny.load(run / f"step-00000{step}").state_dict() for step in (2, 4))
    torch.testing.assert_close(before, after, atol=0, rtol=0)
    assert manifest(run)["resumes"][0]["changed"] == {"train.steps": 4, "optim.lr": 0}
    assert audit_passes(run, capsys)

    log = run / "metrics.jsonl"
    log.write_text(log.read_text().replace('"learning_rate": 0.0,', '"learning_rate": 0.001,'))
    assert main(["audit", str(run)]) == 1
    assert "step 3 had the rate 0.001, and its settings give 0\n" in capsys.readouterr().out


def test_another_batch_goes_on_from_the_same_place_in_the_data(train, capsys):
    run = train(SIGNAL, "data.shuffle=false", "train.prompts_per_step=3", "train.steps=1")
    assert main(["train", f"resume={run}", "train.steps=3", "train.prompts_per_step=2", "rollout.group_size=3"]) == 0
    assert main(["train", f"resume={run}", "train.steps=4", "train.prompts_per_step=7"]) == 0
    rows = [int(rollout["problem"].split()[0]) for rollout in tiny.read_log(run, "rollouts")]
    assert rows == [row % 12 for row in range(14) for _ in range(8 if row < 3 else 3)]
    assert audit_passes(run, capsys)


def test_a_changed_run_resumes_exactly_and_passes_the_audit_under_a_curriculum(train, tmp_path, capsys):
    run = train(SIGNAL, "train.curriculum=true", "train.max_rounds=2", "loss=grpo", "train.steps=2")
    broken = shutil.copytree(run, tmp_path / "broken")
    changes = ["optim.lr=3e-3", "optim.warmup_steps=4", "train.prompts_per_step=3", "rollout.group_size=2"]
    assert main(["train", f"resume={run}", "train.steps=5", *changes]) == 0
    assert main(["train", f"resume={broken}", "train.steps=3", *changes]) == 0
    assert main(["train", f"resume={broken}", "train.steps=5"]) == 0
    tiny.assert_same_run(broken, run)
    assert audit_passes(broken, capsys)


def test_a_checkpoint_of_the_first_release_keeps_its_place_under_another_batch(tmp_path):
    for name, batch in (("same", []), ("larger", ["train.prompts_per_step=5"])):
        shutil.copytree(Path(__file__).parents[1] / "stored/format-1", name)
        moved = [f"data.path={name}/train.jsonl", f"data.dev_path={name}/dev.jsonl", f"data.sealed={name}/sealed.jsonl"]
        assert main(["train", f"resume={name}/run", "train.steps=3", *moved, *batch]) == 0
    same, larger = (
        [rollout["problem"] for rollout in tiny.read_log(f"{name}/run", "rollouts")] for name in ("same", "larger")
    )
    assert same == larger[: len(same)] != larger
    assert main(["audit", "larger/run"]) == 0


def test_a_setting_that_is_newer_than_the_run_is_frozen_at_its_default(refusal):
    shutil.copytree(Path(__file__).parents[1] / "stored/format-1", "old")
    assert "optim.eps was 1e-08" in refusal("resume=old/run", "train.steps=3", "optim.eps=0.1", base=[])


@pytest.mark.parametrize("change", ["optim.lr=0.5", "eval.samples=2"])
def test_a_change_that_would_apply_to_no_step_is_refused(train, refusal, change):
    run = train("train.steps=1")
    assert "would apply to no step" in refusal(f"resume={run}", change, base=[])
    assert manifest(run)["resumes"] == []


@pytest.mark.parametrize("change", ["eval.limit=3", "eval.samples=2", "eval.temperature=0.5"])
def test_evaluations_that_are_taken_in_another_way_are_not_compared(train, dev, accuracies, capsys, change):
    accuracies(0.0, 1.0, 0.0, 0.5, 0.25, 0.25)
    run = train(dev, "eval.limit=2", "eval.every=1", "checkpoint.keep=1", "train.steps=2")
    assert main(["train", f"resume={run}", "train.steps=5", change]) == 0
    assert "from 50.0% at step 3 to 25.0% at step 5" in capsys.readouterr().out
    assert (rlvr.load_run(run).best.name, tiny.saved_steps(run)) == ("step-000003", [1, 2, 3, 5])
    assert audit_passes(run, capsys)


def test_a_new_limit_does_not_hide_an_edit_of_the_development_set(train, dev, refusal, tmp_path):
    run = train(dev, "eval.limit=2", "train.steps=1")
    tiny.write_problems(tmp_path / "dev.jsonl", 4, start=60)
    assert "data.dev.sha256 was" in refusal(f"resume={run}", "train.steps=2", "eval.limit=3", base=[])


def test_a_run_ends_when_evaluation_no_longer_improves_and_stays_ended(train, dev, accuracies, capsys):
    accuracies(0.0, 0.25, 0.0, 0.5, 0.5, 0.25, 0.25, 0.75)
    run = train(dev, "eval.every=1", "eval.patience=2", "train.steps=9")
    assert "The run ends after step 5 of 9" in capsys.readouterr().out
    assert main(["train", f"resume={run}"]) == 0
    assert (len(tiny.read_log(run, "metrics")), manifest(run)["ended_by"]) == (5, "eval.patience")
    assert main(["train", f"resume={run}", "eval.patience=4", "train.steps=7"]) == 0
    assert (len(tiny.read_log(run, "metrics")), "ended_by" in manifest(run)) == (7, False)
    assert audit_passes(run, capsys)


def test_the_evaluations_that_a_time_budget_adds_use_up_no_patience(train, dev, accuracies):
    accuracies(0.5, 0.25, 0.25, 0.25)
    for _ in range(3):
        run = train(dev, "eval.every=4", "eval.patience=1", "train.max_minutes=1e-6", "resume=auto")
    assert [(record["step"], "unscheduled" in record) for record in tiny.read_log(run, "evals")] == [
        (step, step > 0) for step in range(4)
    ]


def test_patience_needs_evaluations(refusal):
    assert "this run has none" in refusal("eval.patience=2")


def test_stalling_agrees_with_counting_since_the_last_improvement():
    draw = random.Random(0)
    for _ in range(300):
        keys = draw.choice([["accuracy"], ["loss"]])
        patience, best, stale, evals = draw.randint(1, 4), -9, 0, []
        for step in range(8):
            evals.append({"step": step, **{key: draw.randint(1, 5) for key in keys}})
            score = evals[-1].get("accuracy") or -evals[-1]["loss"]
            best, stale = max(best, score), 0 if score > best else stale + 1
            assert has_stalled(evals, patience) == (stale >= patience)


def test_a_falling_loss_is_an_improvement_though_accuracy_falls():
    evals = [{"step": step, "accuracy": 1 / (step + 1), "loss": 9 - step} for step in range(4)]
    assert not has_stalled(evals, 2)


def test_a_time_budget_ends_the_run_in_order_and_a_resume_goes_on_exactly(train, dev, monkeypatch, capsys):
    unbroken, steps, record = train(SIGNAL, dev, "train.steps=5", name="unbroken"), [], session.Session.record
    monkeypatch.setattr(session.Session, "record", lambda *arguments: (steps.append(1), record(*arguments)))
    monkeypatch.setattr(session, "time", SimpleNamespace(monotonic=lambda: 600 * len(steps)))  # ten minutes a step
    run = train(SIGNAL, dev, "train.steps=5", "train.max_minutes=25")
    assert (tiny.saved_steps(run), manifest(run)["ended_by"]) == ([3], "train.max_minutes")
    assert [record["step"] for record in tiny.read_log(run, "evals")] == [0, 3]
    assert audit_passes(run, capsys)
    assert main(["train", f"resume={run}"]) == 0
    weights = "step-000005/model.safetensors"
    assert (run / weights).read_bytes() == (unbroken / weights).read_bytes()
