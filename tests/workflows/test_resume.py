import shutil

import pytest
import torch
from safetensors.torch import load_file

from rlvr.cli.main import main
from tests import tiny

SIGNAL = "reward.function=tests.rewards.examples.starts_with_a_digit"


def untimed(run, log):
    timed = ("_seconds", "_per_second", "_gib")
    return [{key: value for key, value in each.items() if not key.endswith(timed)} for each in tiny.read_log(run, log)]


def assert_same_run(run, other, checkpoint):
    for log in ("metrics", "rollouts", "evals"):
        assert untimed(run, log) == untimed(other, log)
    weights = (load_file(each / checkpoint / "model.safetensors") for each in (run, other))
    torch.testing.assert_close(*weights, atol=0, rtol=0)


@pytest.mark.parametrize(
    "precision", [[], ["model.dtype=bfloat16"], ["model.dtype=bfloat16", "optim.master_weights=false"]]
)
def test_a_resumed_run_equals_an_unbroken_one(train, tmp_path, monkeypatch, precision):
    """Also traps 8 and 15: the masters come back whole, and the sampler runs on them."""
    tiny.write_problems(tmp_path / "dev.jsonl", 3, start=50)
    changes = [SIGNAL, "data.dev_path=dev.jsonl", "eval.every=2", "train.prompts_per_step=5", *precision]
    unbroken, broken = train(*changes, name="unbroken"), train(*changes, "train.steps=2")
    monkeypatch.chdir(unbroken)
    assert main(["train", f"resume={broken}", "train.steps=4"]) == 0
    assert_same_run(broken, unbroken, "step-000004")
    assert not any(each["logprob_gap_alarm"] for each in tiny.read_log(broken, "metrics"))


@pytest.mark.parametrize("lost", [["step-000004"], ["step-000004", "step-000002"]])
def test_steps_after_the_last_checkpoint_are_taken_again_and_logged_once(train, tmp_path, lost):
    unbroken = train(SIGNAL, "checkpoint.every=2", name="unbroken")
    broken = shutil.copytree(unbroken, tmp_path / "run")
    (broken / lost[0]).rename(broken / "step-partial")
    for name in lost[1:]:
        shutil.rmtree(broken / name)
    with (broken / "rollouts.jsonl").open("a") as file:
        file.write('{"step": 5, "gro')
    train(SIGNAL, "checkpoint.every=2", "resume=auto")
    assert_same_run(broken, unbroken, "step-000004")


def test_resume_auto_starts_a_run_and_leaves_a_finished_one_as_it_is(train):
    metrics = (train("resume=auto") / "metrics.jsonl").read_text()
    assert (train("resume=auto") / "metrics.jsonl").read_text() == metrics


def test_a_resume_needs_neither_the_first_model_nor_the_first_location(train, model_folder, tmp_path):
    shutil.copytree(model_folder, tmp_path / "base")
    moved = train("model.name=base").rename(tmp_path / "moved")
    shutil.rmtree(tmp_path / "base")
    assert main(["train", "resume=moved", "train.steps=5"]) == 0
    assert (moved / "step-000005").is_dir()


def test_an_existing_run_is_never_overwritten(train, refusal):
    run = train()
    before = (run / "metrics.jsonl").read_text()
    assert "already holds a run" in refusal(f"run.dir={run}")
    assert "not an empty folder" in refusal(f"run.dir={run / 'step-000004'}", "resume=auto")
    assert (run / "metrics.jsonl").read_text() == before


def test_a_resume_refuses_what_would_make_it_another_run(train, refusal, tmp_path):
    resume = f"resume={train()}"
    assert "optim.lr was 0.001, and is now 3e-06" in refusal(resume, "optim.lr=3e-6", base=[])
    assert "Raise train.steps" in refusal(resume, "train.steps=2", base=[])
    assert "not a run folder" in refusal(f"{resume}/step-000004", base=[])
    tiny.write_problems(tmp_path / "problems.jsonl", start=1)
    assert "its data was" in refusal(resume, base=[])


def test_a_damaged_checkpoint_is_named_and_the_logs_are_kept(train, refusal):
    run = train("checkpoint.every=2")
    (run / "step-000004/optimizer.pt").write_bytes(b"cut")
    assert "optimizer.pt cannot be read" in refusal(f"resume={run}", base=[])
    assert len(tiny.read_log(run, "metrics")) == 4


def test_a_failed_save_keeps_the_older_checkpoint(train, refusal, monkeypatch):
    run = train("train.steps=2", "checkpoint.keep=1")

    def full_disk(*_):
        raise OSError("No space left on device")

    monkeypatch.setattr(torch, "save", full_disk)
    assert "No space left" in refusal(f"resume={run}", "train.steps=4", base=[])
    assert [each.name for each in run.glob("step-*")] == ["step-000002"]


def test_a_failing_reward_stops_the_run_with_its_progress_saved(refusal, tmp_path):
    message = refusal(
        "reward.function=tests.rewards.examples.fails_on_the_third_problem", "data.shuffle=false", "run.dir=run"
    )
    assert "ZeroDivisionError" in message
    assert "problems.jsonl, row 3" in message
    assert len(tiny.read_log(tmp_path / "run", "metrics")) == 2
    assert (tmp_path / "run/step-000002").is_dir()
