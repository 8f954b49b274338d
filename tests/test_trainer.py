import os
from itertools import groupby

import pytest
import torch

from rlvr import trainer
from rlvr.cli.main import main
from tests import tiny

REWARDS = "reward.function=tests.rewards.examples"


def test_dynamic_sampling_that_never_fills_stops_at_its_cap(train, capsys):
    metrics = tiny.read_log(train(f"{REWARDS}.always_wrong", "train.max_rounds=3"), "metrics")
    keys = ("rounds", "groups", "short_batch", "reward_mean", "gradient_norm")
    assert {tuple(each[key] for key in keys) for each in metrics} == {(3, 3, True, 0, 0)}
    assert "the batch is short" in capsys.readouterr().out


def test_dynamic_sampling_trains_on_mixed_groups_and_reports_reward_before_filtering(train, model_folder):
    run = train("train.max_rounds=20", "train.prompts_per_step=2", "train.steps=3", "optim.lr=0", "data.shuffle=false")
    reference, origins = tiny.load_reference(model_folder), []
    steps = [list(each) for _, each in groupby(tiny.read_log(run, "rollouts"), lambda each: each["step"])]
    for metrics, rollouts in zip(tiny.read_log(run, "metrics"), steps, strict=True):
        mixed = {each["group"] for each in rollouts if each["advantage"]}
        assert len(mixed) >= 2 > sum(group < metrics["groups"] - 2 for group in mixed)  # it stops once it is full
        assert metrics["reward_mean"] == sum(each["reward"] for each in rollouts) / len(rollouts)
        loss = sum(
            -each["advantage"]
            * tiny.reference_logprobs(reference, each["prompt_ids"], each["completion_ids"], 0.8).sum()
            for each in rollouts
            if each["group"] in mixed
        )
        assert metrics["policy_loss"] == pytest.approx(loss.item() / (8 * len(mixed)), abs=1e-5)
        origins += [each["origin"] for each in rollouts[::8]]
    assert [int(each.split()[-1]) for each in origins] == [1 + index % 12 for index in range(len(origins))]
    assert len(origins) > 6
    assert main(["audit", str(run)]) == 0


def test_the_kl_reference_stays_the_first_model_after_a_resume(train):
    changes = ["loss=grpo", "loss.kl=0.1", "optim.lr=1e-2", f"{REWARDS}.starts_with_a_digit"]
    train(*changes, "train.steps=2")
    run = train(*changes, "resume=auto")
    tiny.assert_same_run(run, train(*changes, name="unbroken"))
    first, *later = (each["kl"] for each in tiny.read_log(run, "metrics"))
    assert first == 0 < min(later)


def test_evaluation_leaves_training_unchanged(train, tmp_path):
    dev = f"data.dev_path={tiny.write_problems(tmp_path / 'dev.jsonl', 4, start=50)}"
    on, off = train(dev, "eval.every=1", "eval.samples=4", name="on"), train(dev, "eval.every=0", name="off")
    assert tiny.read_log(on, "rollouts") == tiny.read_log(off, "rollouts")
    torch.testing.assert_close(*(tiny.load(each / "step-000004").state_dict() for each in (on, off)), atol=0, rtol=0)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (["train.updates_per_batch=2"], "such as loss=grpo"),
        (["loss.clip=surrogate"], "no ratio to clip"),
        (["loss.nucleus=true", "loss.tempered=false"], "needs loss.tempered=true"),
        (["loss.name=grpo"], "write loss=grpo"),
        (["env.shaping=1"], "need an environment"),
        (["reward.name=Boxed"], "Did you mean boxed?"),
        (["reward.name=boxed", "reward.function=a.b"], "each say what to train on"),
        (["reward.components=[{reward:boxed,wieght:1}]"], "no setting called reward.components.0.wieght"),
        (["reward.components=[{reward:boxed},{reward:boxed}]"], "name of its own"),
        (["reward.monitors=[environment]"], "Set env.name"),
    ],
)
def test_settings_that_contradict_each_other_are_refused(refusal, changes, message):
    assert message in refusal(*changes)


def test_a_closed_pipe_does_not_end_a_run(train, monkeypatch):
    reader, writer = os.pipe()
    os.close(reader)
    with os.fdopen(writer, "w") as pipe:
        monkeypatch.setattr("sys.stdout", pipe)
        assert tiny.saved_steps(train()) == [4]


def test_running_out_of_memory_while_sampling_saves_the_run(refusal, monkeypatch, tmp_path):
    roll_out = trainer.roll_out
    monkeypatch.setattr(
        trainer, "roll_out", lambda runtime, step: roll_out(runtime, step) if step < 3 else bytes(2**60)
    )
    assert "ran out of memory" in refusal("run.dir=run")
    assert tiny.saved_steps(tmp_path / "run") == [2]


@pytest.mark.parametrize(
    ("changes", "limit"),
    [
        (["rollout.group_size=4097"], "4,096"),
        (["train.prompts_per_step=65537"], "65,536"),
        (["rollout.group_size=4096", "train.prompts_per_step=65536"], "524,288"),
    ],
)
def test_a_step_past_the_limits_is_refused(refusal, changes, limit):
    assert limit.replace(",", "") in refusal(*changes).replace(",", "")


def test_the_books_recipe_takes_its_problems_in_file_order(train):
    origins = [each["origin"] for each in tiny.read_log(train("experiment=book"), "rollouts")[::8]]
    assert [int(origin.split()[-1]) for origin in origins] == [1, 2, 3, 4]
