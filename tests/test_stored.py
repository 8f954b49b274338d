"""Runs that earlier releases wrote."""

import shutil
from pathlib import Path

import pytest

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
