"""Runs from before a correction in how data is read. Each is made by writing into a new run what that release wrote."""

import json
import shutil
from pathlib import Path

import pytest

from rlvr.cli.compose import compose_jobs
from rlvr.cli.main import main
from rlvr.runs import settings
from rlvr.runs.checkpoints import provenance
from tests import tiny
from tests.data.loading import write

STORED = Path(__file__).parents[1] / "stored/format-1"
ROWS = [{"problem": f"{n} + 1 =", "answer": str(n % 7)} for n in range(6)]


def age(run):
    """Leaves out of the manifest all that the first release did not record."""
    manifest = json.loads((run / "manifest.json").read_text())
    manifest = {key: value for key, value in manifest.items() if key not in ("reading", "prompts", "ancestors")}
    for source in manifest["data_sources"]:
        del source["sha256"]
    (run / "manifest.json").write_text(json.dumps(manifest))
    for file in run.glob("step-*/checkpoint.json"):
        file.write_text(json.dumps(json.loads(file.read_text()) | provenance(manifest)))
    return run


def audit(run, capsys):
    capsys.readouterr()
    status = main(["audit", str(run)])
    return status, [line[7:] for line in capsys.readouterr().out.splitlines() if line.startswith("[skip]")]


def test_a_run_whose_rows_are_now_read_otherwise_says_so_records_it_and_goes_on(train, refusal, capsys):
    """The first release trained on the row whose answer is now a bad one."""
    write("problems.jsonl", ROWS)
    run = age(train("train.curriculum=true", "train.prompts_per_step=2"))
    write("problems.jsonl", [*ROWS[:2], {**ROWS[2], "answer": "N/A"}, *ROWS[3:]])
    order = ["Problems and references are the data's, in the seed's order"]
    assert audit(run, capsys) == (0, order)
    assert main(["train", f"resume={run}", "train.steps=6"]) == 0
    assert "reads the run's rows differently" in capsys.readouterr().err
    assert json.loads((run / "manifest.json").read_text())["resumes"][0]["reread"] == ["rows"]
    assert main(["train", f"resume={run}", "train.steps=8"]) == 0
    assert "differently" not in capsys.readouterr().err
    assert audit(run, capsys) == (0, order)
    write("problems.jsonl", ROWS)
    assert "data.train" in refusal(f"resume={run}", base=[])


def test_a_run_whose_prompts_are_now_built_otherwise_goes_on_and_its_audit_names_that(train, capsys):
    """The first release left out a BOS, or wrote it twice."""
    run = age(train())
    rollouts = [record | {"prompt_ids": [tiny.BOS, *record["prompt_ids"]]} for record in tiny.read_log(run, "rollouts")]
    (run / "rollouts.jsonl").write_text("".join(json.dumps(record) + "\n" for record in rollouts))
    assert main(["train", f"resume={run}", "train.steps=5"]) == 0
    assert "reads the run's prompts differently" in capsys.readouterr().err
    assert audit(run, capsys) == (0, ["Prompts and responses are what their token ids spell"])


@pytest.mark.parametrize(
    "edit",
    [
        lambda rows: [rows[0] | {"answer": "5"}, *rows[1:]],
        lambda rows: [*rows[:-1], rows[-1] | {"problem": "9 + 9 ="}],
        lambda rows: rows[:-1],
        lambda rows: [*rows, {"problem": "9 + 9 =", "answer": r"So \boxed{4}."}],
    ],
)
@pytest.mark.parametrize("file", ["train.jsonl", "dev.jsonl"])
def test_an_edited_file_of_a_run_with_no_file_hashes_is_still_refused(tmp_path, refusal, file, edit):
    shutil.copytree(STORED, tmp_path, dirs_exist_ok=True)
    write(file, edit(tiny.read_log(".", file.removesuffix(".jsonl"))))
    assert f"data.{file.removesuffix('.jsonl')}." in refusal("resume=run", "train.steps=3", base=[])


def test_an_edit_to_a_column_that_only_the_prompt_shows_is_refused(train, refusal):
    write("problems.jsonl", [row | {"hint": "a"} for row in ROWS])
    run = train("prompt.template='{problem} {hint}'")
    write("problems.jsonl", [row | {"hint": "a", "note": "harmless"} for row in ROWS])
    assert main(["train", f"resume={run}"]) == 0
    write("problems.jsonl", [row | {"hint": "b"} for row in ROWS])
    assert "prompts was" in refusal(f"resume={run}", base=[])


def test_a_stored_run_keeps_its_own_settings_where_a_default_has_changed(tmp_path):
    shutil.copytree(STORED, tmp_path, dirs_exist_ok=True)
    shutil.copytree("run", "sweep/1")

    def kept(config):
        return {
            "deterministic": config.deterministic,
            "prompt.chat": config.prompt.chat,
            "reward.version": config.reward.version,
        }

    assert kept(compose_jobs(["run.dir=run", "resume=auto", "prompt=boxed"])[0]) == settings.FORMER_DEFAULTS
    new, stored = compose_jobs(["run.dir=sweep", "resume=auto", "seed=0,1"], multirun=True)
    assert kept(stored) == settings.FORMER_DEFAULTS == kept(new)  # so that its seeds stay repeats
    assert compose_jobs(["run.dir=run", "resume=auto", "deterministic=true"])[0].deterministic
