import json
import shutil
from pathlib import Path

import pytest

from rlvr.cli.main import main
from tests import tiny


@pytest.fixture
def run(train):
    tiny.write_problems(Path("test.jsonl"), 2, start=90)
    tiny.write_problems(Path("dev.jsonl"), 2, start=50)
    return train("data.sealed=test.jsonl", "data.dev_path=dev.jsonl", "train.prompts_per_step=3", "checkpoint.every=2")


def audit(run, capsys):
    """The exit status, and the claims that failed."""
    capsys.readouterr()
    status = main(["audit", str(run)])
    return status, "\n".join(line for line in capsys.readouterr().out.splitlines() if line.startswith("[FAIL]"))


def edit_log(log, change):
    def apply(run):
        records = tiny.read_log(run, log)
        change(records)
        (run / f"{log}.jsonl").write_text("".join(json.dumps(each) + "\n" for each in records))

    return apply


def edit_text(name, old, new):
    def apply(run):
        assert old in (run / name).read_text()
        (run / name).write_text((run / name).read_text().replace(old, new))

    return apply


def cut(name):
    return lambda run: (run / name).write_bytes((run / name).read_bytes()[:-10])


def both(*edits):
    return lambda run: [edit(run) for edit in edits]


TAMPERING = {
    "a flipped reward": (edit_log("rollouts", lambda x: x[9].update(reward=1 - x[9]["reward"])), "scores as recorded"),
    "a missing rollout": (edit_log("rollouts", lambda x: x.pop(30)), "all its rollouts"),
    "a missing last rollout": (cut("rollouts.jsonl"), "all its rollouts"),
    "a repeated rollout": (edit_log("rollouts", lambda x: x.insert(3, x[3])), "all its rollouts"),
    "a missing last step": (edit_log("metrics", list.pop), "all its rollouts"),
    "an edited config": (edit_text("config.yaml", "lr: 0.001", "lr: 0.002"), "frozen config"),
    "an edited step count": (edit_text("config.yaml", "steps: 4", "steps: 40"), "frozen config"),
    "config and manifest edited alike": (
        both(
            edit_text("config.yaml", "lr: 0.001", "lr: 0.002"), edit_text("manifest.json", '"lr": 0.001', '"lr": 0.002')
        ),
        "written under",
    ),
    "cut weights": (cut("step-000004/model.safetensors"), "Checkpoints are whole"),
    "a cut optimiser": (cut("step-000004/optimizer.pt"), "Checkpoints are whole"),
    "a cut older checkpoint": (cut("step-000002/optimizer.pt"), "Checkpoints are whole"),
    "no last checkpoint": (lambda run: shutil.rmtree(run / "step-000004"), "Checkpoints are whole"),
    "a sealed problem": (edit_log("rollouts", lambda x: x[0].update(problem="90+0  =")), "No sealed problem"),
    "an emptied sealed list": (lambda run: (run / "sealed.txt").write_text(""), "No sealed problem"),
    "other prompt ids": (edit_log("rollouts", lambda x: x[0]["prompt_ids"].append(5)), "token ids spell"),
    "an edited response": (edit_log("rollouts", lambda x: x[0].update(response="a" + x[0]["response"])), "ids spell"),
    "edited references": (edit_log("rollouts", lambda x: [y.update(reference="99") for y in x]), "the data's"),
    "an edited advantage": (edit_log("rollouts", lambda x: x[0].update(advantage=9.0)), "Advantages"),
    "an edited metric": (edit_log("metrics", lambda x: x[1].update(reward_mean=0.99)), "Step metrics"),
    "a lost field": (edit_log("rollouts", lambda x: x[0].pop("reward")), "scores as recorded"),
    "another device": (edit_text("manifest.json", '\n  "device": "cpu"', '\n  "device": "cuda:0"'), "recorded device"),
    "another contract": (edit_text("manifest.json", '"fingerprint": "', '"fingerprint": "0'), "recorded contract"),
}


def test_the_audit_passes_a_true_run_and_fails_each_kind_of_tampering(run, tmp_path, capsys):
    assert audit(run, capsys) == (0, "")
    for name, (tamper, claim) in TAMPERING.items():
        tamper(copy := shutil.copytree(run, tmp_path / name))
        status, failed = audit(copy, capsys)
        assert status == 1, name
        assert claim in failed, name


def test_a_boxed_run_is_audited_without_its_data_and_says_what_it_skipped(run, tmp_path, capsys):
    (tmp_path / "problems.jsonl").unlink()
    assert main(["audit", str(run)]) == 0
    assert capsys.readouterr().out.count("[skip]") == 1


def test_a_run_under_a_reward_function_does_not_hold_without_its_data(train, tmp_path, capsys):
    run = train("reward.function=tests.rewards.examples.starts_with_a_digit")
    assert audit(run, capsys) == (0, "")
    tiny.write_problems(tmp_path / "problems.jsonl", start=1)
    assert audit(run, capsys) == (1, "[FAIL] Every rollout scores as recorded")


def test_the_audit_writes_nothing(run):
    before = {path: path.stat().st_mtime_ns for path in run.rglob("*")}
    assert main(["audit", str(run)]) == 0
    assert {path: path.stat().st_mtime_ns for path in run.rglob("*")} == before
