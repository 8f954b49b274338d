"""Runs that earlier releases wrote."""

import shutil
from pathlib import Path

import pytest

import rlvr
from rlvr.cli.main import main
from rlvr.runs.folder import FORMAT_VERSION
from tests import tiny


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_a_stored_run_is_audited_reported_on_evaluated_and_resumed(tmp_path, capsys, version):
    shutil.copytree(Path(__file__).parent / f"stored/format-{version}", tmp_path, dirs_exist_ok=True)
    before = {log: tiny.read_log("run", log) for log in ("metrics", "rollouts", "evals")}
    assert main(["audit", "run"]) == main(["report", "run"]) == main(["rollouts", "run"]) == 0
    assert "sealed data once" in Path("run/report.html").read_text(encoding="utf-8")
    assert tiny.load_reference("run/step-000002").config.model_type == "qwen3"

    moved = ["data.path=train.jsonl", "data.dev_path=dev.jsonl", "data.sealed=[sealed.jsonl]"]
    assert main(["train", "resume=run", *moved, "train.steps=4"]) == 0
    assert "Resuming after step 2" in capsys.readouterr().out
    assert all(tiny.read_log("run", log)[: len(old)] == old for log, old in before.items())
    assert main(["audit", "run"]) == main(["eval", "eval.run=run"]) == 0
    skipped = [line for line in capsys.readouterr().out.splitlines() if line.startswith("[skip]")]
    assert skipped == ["[skip] Prompts and responses are what their token ids spell"]  # it left out special tokens


def test_a_sweep_of_the_first_release_is_compared_and_extended(tmp_path, capsys):
    shutil.copytree(Path(__file__).parent / "stored/sweep-1", tmp_path, dirs_exist_ok=True)
    before = {file: file.read_bytes() for file in Path("sweep").rglob("*") if file.is_file()}

    def seeds_by_rate():
        return {group["settings"]["optim.lr"]: len(group["runs"]) for group in rlvr.compare("sweep")["groups"]}

    assert seeds_by_rate() == {0.01: 2, 0.001: 2}
    sweep = ["train", "--multirun", "model.name=base", "data.path=train.jsonl", "data.dev_path=dev.jsonl", "device=cpu"]
    sweep += ["prompt=plain", "rollout.max_new_tokens=6", "wandb.mode=disabled", "run.dir=sweep", "resume=auto"]
    sweep += ["optim.lr=0.01,0.001", "seed=0,1,2"]
    assert main([*sweep, "train.steps=2"]) == 0
    assert "keep deterministic=false reward.version=1" in capsys.readouterr().err
    assert all(file.read_bytes() == content for file, content in before.items())
    assert seeds_by_rate() == {0.01: 3, 0.001: 3}
    assert main([*sweep, "train.steps=3"]) == main(["audit", "sweep"]) == 0
    assert [len(tiny.read_log(run, "metrics")) for run in Path("sweep").iterdir()] == [3] * 6
