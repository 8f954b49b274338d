import json
import shutil
from pathlib import Path

import pytest
import torch

import rlvr
from rlvr.cli.main import main
from rlvr.runtime import Runtime
from tests import tiny

SIGNAL = "reward.function=tests.rewards.examples.starts_with_a_digit"


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[-100] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize(
    ("file", "damage"),
    [
        ("optimizer.pt", lambda path: path.write_bytes(path.read_bytes()[:1000])),
        ("model.safetensors", flip_a_bit),
        ("tokenizer.json", Path.unlink),
        ("checkpoint.json", lambda path: path.write_text("[]")),
    ],
)
def test_a_damaged_newest_checkpoint_is_set_aside_for_the_one_before(train, tmp_path, capsys, file, damage):
    unbroken = train(SIGNAL, "checkpoint.every=2", name="unbroken")
    run = shutil.copytree(unbroken, tmp_path / "run")
    damage(run / "step-000004" / file)
    assert main(["train", f"resume={run}"]) == 0
    tiny.assert_same_run(run, unbroken)
    assert file in capsys.readouterr().err
    assert (run / "unusable-step-000004-1/config.json").is_file()


def test_with_no_sound_checkpoint_the_resume_is_refused_and_nothing_is_changed(train, refusal):
    run = train()
    flip_a_bit(run / "step-000004/optimizer.pt")
    assert "optimizer.pt is cut or altered" in refusal(f"resume={run}", base=[])
    assert (len(tiny.read_log(run, "metrics")), tiny.saved_steps(run)) == (4, [4])


def test_a_save_that_fails_halfway_keeps_the_older_checkpoint(train, refusal, monkeypatch):
    run = train(SIGNAL, "train.steps=2", "checkpoint.keep=1")

    def full_disk(_, path):
        path.write_bytes(b"half")
        raise OSError("No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(torch, "save", full_disk)
        assert "No space left" in refusal(f"resume={run}", "train.steps=4", base=[])
    assert [each.name for each in run.iterdir() if each.is_dir()] == ["step-000002"]
    assert main(["train", f"resume={run}"]) == 0
    tiny.assert_same_run(run, train(SIGNAL, name="unbroken"))


def test_the_newest_and_the_best_on_the_development_set_are_kept(train, tmp_path, monkeypatch, capsys):
    accuracy, evaluate = [0.9, 0.1, 0.2, 0.6, 0.3, 0.5, 0.1, 0.1, 0.2, 0.0], Runtime.evaluate
    monkeypatch.setattr(Runtime, "evaluate", lambda self: evaluate(self) | {"accuracy": accuracy[self.state.step]})
    tiny.write_problems(tmp_path / "dev.jsonl", 2, start=50)
    run = train("data.dev_path=dev.jsonl", "eval.every=1", "checkpoint.every=2", "checkpoint.keep=2", "train.steps=5")
    assert tiny.saved_steps(run) == [3, 4, 5]
    assert main(["train", f"resume={run}", "train.steps=9"]) == 0
    assert tiny.saved_steps(run) == [3, 5, 8, 9]  # the run had ended at 5
    assert f"development set is {run / 'step-000003'}" in capsys.readouterr().out


def test_pruning_deletes_only_what_the_run_wrote_and_follows_no_link(train, tmp_path):
    other = train("checkpoint.every=1", "checkpoint.keep=4", name="other")
    run = train("checkpoint.every=1", "checkpoint.keep=5", "train.steps=5")
    shutil.rmtree(run / "step-000001")
    shutil.copytree(other / "step-000001", run / "step-000001")
    (run / "step-000002/notes.txt").write_text("mine")
    (run / "step-000003").rename(tmp_path / "archived")
    (run / "step-000003").symlink_to(tmp_path / "archived")
    record = json.loads((run / "step-000004/checkpoint.json").read_text())
    record["files"] |= {"../config.yaml": {}, str(tmp_path / "problems.jsonl"): {}, "linked/config.json": {}}
    (run / "step-000004/checkpoint.json").write_text(json.dumps(record))
    (run / "step-000004/linked").symlink_to(tmp_path / "archived")
    archived = sorted((tmp_path / "archived").iterdir())

    assert main(["train", f"resume={run}", "train.steps=6", "checkpoint.keep=1"]) == 0
    assert tiny.saved_steps(run) == [1, 3, 5, 6]
    assert [each.name for each in (run / "step-000002").iterdir()] == ["notes.txt"]
    assert sorted((tmp_path / "archived").iterdir()) == archived
    assert (run / "config.yaml").is_file()
    assert (tmp_path / "problems.jsonl").is_file()


def test_a_checkpoint_that_was_moved_and_linked_back_is_resumed_from(train, tmp_path, capsys):
    run = train()
    (run / "step-000004").rename(tmp_path / "elsewhere")
    (run / "step-000004").symlink_to(tmp_path / "elsewhere")
    assert main(["train", f"resume={run}", "train.steps=5"]) == 0
    assert "Resuming after step 4" in capsys.readouterr().out


def test_a_dangling_link_in_place_of_the_checkpoints_folder_is_named(refusal, tmp_path):
    (tmp_path / "checkpoints").symlink_to(tmp_path / "unmounted")
    assert "checkpoints cannot be used" in refusal()


def test_the_model_of_a_finished_run_is_never_pruned(train, model_folder):
    train("train.steps=2", "checkpoint.keep=1", "checkpoint.every=1")
    for steps in (4, 6):
        assert main(["train", "resume=run", f"train.steps={steps}"]) == 0
    assert tiny.saved_steps(Path("run")) == [2, 4, 6]

    settings = {"prompt": "plain", "rollout.max_new_tokens": 2, "wandb.mode": "disabled", "checkpoint.keep": 1}
    run = rlvr.train(model=model_folder, data="problems.jsonl", callbacks=[lambda _: True], settings=settings)
    assert main(["train", f"resume={run.path}", "train.steps=3"]) == 0
    assert tiny.saved_steps(run.path) == [1, 3]
    assert main(["audit", str(run.path)]) == 0


def test_a_checkpoint_that_another_run_needs_is_never_pruned(train):
    parent = train("checkpoint.every=1", "checkpoint.keep=4", name="parent")
    for step, needs in ((1, ["lora.rank=2"]), (2, ["loss.kl=0.1"]), (3, [])):
        train(f"model.name=parent:{step}", "train.steps=1", *needs, name=f"child{step}")
    assert main(["train", "resume=parent", "train.steps=5", "checkpoint.keep=1"]) == 0
    assert tiny.saved_steps(parent) == [1, 2, 4, 5]
    assert [main(["train", f"resume=child{step}", "train.steps=2"]) for step in (1, 2, 3)] == [0, 0, 0]
    assert [line["step"] for line in tiny.read_log(parent, "dependents")] == [1, 2]


def test_a_resume_keeps_fewer_checkpoints_only_if_its_command_says_so(train):
    train("checkpoint.every=1", "checkpoint.keep=9")
    assert tiny.saved_steps(train("resume=auto")) == [1, 2, 3, 4]
    assert tiny.saved_steps(train("resume=auto", "checkpoint.keep=2")) == [3, 4]
