import json
import shutil
import signal
import sys
from pathlib import Path

import pytest

import rlvr
from rlvr import commands
from rlvr.cli.compose import compose_jobs
from rlvr.cli.main import main
from tests import chats, tiny

SIGNAL = "reward.function=tests.rewards.examples.starts_with_a_digit"


@pytest.fixture
def sweep(overrides):
    """The arguments of a sweep of one step a job."""
    tiny.write_problems(Path("dev.jsonl"), 2, start=50)
    return ["--multirun", *overrides, "data.dev_path=dev.jsonl", "train.steps=1", "run.dir=sweep", "resume=auto"]


def by_settings(home):
    configs = {run: json.loads((run / "manifest.json").read_text())["config"] for run in Path(home).iterdir()}
    return {(config["optim"]["lr"], config["seed"]): run for run, config in configs.items()}


def folders(sweep, *changes):
    return [Path(job.run.dir).name for job in compose_jobs([*sweep[1:], *changes], multirun=True)]


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
def test_a_sweep_that_is_killed_and_given_one_more_seed_ends_on_the_bits_of_a_whole_one(sweep):
    from tests import killable

    sweep = [*sweep, SIGNAL, "train.steps=2", "checkpoint.every=1", "optim.lr=1e-2,1e-3"]
    assert main(["train", *sweep, "seed=0,1,2", "run.dir=whole"]) == 0
    # Session._count_updates runs once as a job begins and once a step, so this is step 2 of the third job.
    assert killable.exit_code([*sweep, "seed=0,1"], {("Session._count_updates", 9): signal.SIGKILL}) == -signal.SIGKILL
    assert [tiny.saved_steps(run) for run in sorted(Path("sweep").iterdir())] == [[1, 2], [1, 2], [1]]
    assert main(["train", *sweep, "seed=0,1,2"]) == 0
    whole, resumed = by_settings("whole"), by_settings("sweep")
    assert len(list(Path("sweep").iterdir())) == len(whole) == 6
    for job, run in whole.items():
        tiny.assert_same_run(resumed[job], run)


def test_a_job_is_known_by_its_settings_and_only_what_is_new_is_run(sweep, capsys, model_folder):
    assert main(["train", *sweep, "seed=0,1"]) == 0
    before = {file: file.read_bytes() for file in Path("sweep").rglob("*") if file.is_file()}
    capsys.readouterr()
    assert main(["train", *sweep, "optim.lr=0.5,1e-3", "seed=1"]) == 0
    output = capsys.readouterr().out
    assert "Job 1 of 2: optim.lr=0.5\nModel" in output
    assert "Job 2 of 2: optim.lr=0.001\nIt has finished already" in output
    table = output.partition("development problems:")[2]
    assert "{0,1}" in table  # the comparison has the runs of the earlier command too
    assert all(file.read_bytes() == content for file, content in before.items())

    assert folders(sweep, "seed=7") == ["3"]
    assert folders(sweep, "seed=1,0", "train.steps=5", "eval.every=2") == ["1", "0"]
    assert folders(sweep, "train.steps=5,1") == ["3", "0"]
    assert folders(sweep, "seed=0,0") == ["0", "3"]
    assert folders(sweep, "seed=0,1", "train.prompts_per_step=2") == ["3", "4"]
    assert folders(sweep, "seed=0,1", f"model.name={shutil.copytree(model_folder, 'copy')}") == ["0", "1"]
    assert folders(sweep, "seed=0,1", f"data.path={tiny.write_problems(Path('other.jsonl'), 5)}") == ["3", "4"]

    assert main(["train", "resume=sweep/0", "train.steps=2", "optim.lr=0.25"]) == 0
    assert folders(sweep, "optim.lr=1e-3,0.25") == ["3", "4"]
    rates = [group["settings"]["optim.lr"] for group in rlvr.compare("sweep")["groups"]]
    assert "0.001, then 0.25 from step 2" in rates

    assert main(["train", *sweep, "resume=null", "seed=1,9"]) == 1
    assert "add resume=auto" in capsys.readouterr().err
    assert not Path("sweep/3").exists()


def test_a_sweep_of_sft_on_chats_is_extended_and_a_resume_follows_its_held_out_loss(tmp_path):
    rows = [{"prompt": f"q{n}", "completion": f"reply {n}"} for n in range(8)]
    Path("chats.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    base = [f"model.name={chats.write_chat_model(tmp_path / 'chat', 'qwen2_5', max_position_embeddings=2048)}"]
    base += ["data.path=chats.jsonl", "data.dev_size=3", "train.steps=1", "train.prompts_per_step=2", "eval.every=1"]
    base += ["wandb.mode=disabled", "run.dir=sweep", "resume=auto", "seed=0,1"]
    assert main(["sft", "--multirun", *base, "rollout.max_new_tokens=4"]) == 0
    for cap, expected in ((["rollout.max_new_tokens=4"], ["0", "1"]), ([], ["2", "3"])):
        assert [Path(job.run.dir).name for job in compose_jobs([*base, *cap], True, command="sft")] == expected

    assert main(["sft", "resume=sweep/0", "train.steps=9", "optim.lr=0", "eval.limit=2", "eval.patience=2"]) == 0
    assert [record["problems"] for record in tiny.read_log("sweep/0", "evals")] == [3, 3, 2, 2, 2]
    assert main(["audit", "sweep"]) == 0


def test_a_sweep_that_began_with_one_job_is_extended(sweep, capsys):
    assert main(["train", *sweep, "seed=0"]) == main(["train", *sweep, "seed=7"]) == 0
    assert "{sweep,sweep/0}" in capsys.readouterr().out.replace("{sweep/0,sweep}", "{sweep,sweep/0}")
    assert folders(sweep, "seed=0") + folders(sweep, "seed=7,0") == ["sweep", "0", "sweep"]
    shutil.rmtree("sweep/0")
    assert folders(sweep, "optim.lr=0.5", "train.steps=2") == ["0"]


def test_a_job_that_its_time_budget_stopped_goes_on(sweep, capsys):
    sweep = [*sweep, "train.steps=2", "train.max_minutes=1e-9"]
    assert main(["train", *sweep, "seed=0"]) == main(["train", *sweep, "seed=0,1"]) == 0
    assert [tiny.saved_steps(Path(run)) for run in ("sweep", "sweep/0")] == [[1, 2], [1]]
    assert "sweep/0 is left out: train.max_minutes stopped it at step 1 of 2." in capsys.readouterr().out


def test_a_finished_job_whose_data_was_edited_is_not_passed_over(sweep, capsys):
    assert main(["train", *sweep, "seed=0,1"]) == 0
    tiny.write_problems(Path("problems.jsonl"), start=1)
    assert main(["train", *sweep, "seed=0,1"]) == 1
    assert "2 of 2 jobs failed.\n  Job 1 of 2: seed=0. " in capsys.readouterr().err


def test_failing_jobs_do_not_stop_the_others_and_are_listed_after_the_comparison(sweep, capsys, monkeypatch):
    def train(command, config, objects, real=commands.train):
        return 1 / 0 if config.seed == 1 else real(command, config, objects)

    monkeypatch.setattr(commands, "train", train)
    assert main(["train", *sweep, "data.path=missing.jsonl,problems.jsonl", "seed=1,2"]) == 1
    output, errors = capsys.readouterr()
    assert "sweep/3" in output.partition("development problems:")[2]
    listed = errors.rpartition("error: 3 of 4 jobs failed.\n")[2].splitlines()
    assert ["ZeroDivisionError" in line for line in listed] == [True, False, True]
    assert listed[1].startswith("  Job 2 of 4: data.path='missing.jsonl' seed=2. ")


def test_an_interrupt_ends_the_whole_sweep(sweep, monkeypatch, capsys):
    def train(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(commands, "train", train)
    assert main(["train", *sweep, "seed=0,1"]) == 130
    assert "Job 2" not in capsys.readouterr().out


def test_the_audit_takes_a_sweep_and_names_the_runs_that_fail(sweep, capsys):
    assert main(["train", *sweep, "seed=0,1,2"]) == main(["audit", "sweep"]) == 0
    assert "All 3 runs hold." in capsys.readouterr().out
    Path("sweep/0/manifest.json").write_text("{")
    Path("sweep/2/rollouts.jsonl").write_text("")
    assert main(["audit", "sweep"]) == 1
    assert f"2 of 3 runs failed: {Path.cwd() / 'sweep/0'}, {Path.cwd() / 'sweep/2'}" in capsys.readouterr().out
    assert folders(sweep, "seed=0,1") == ["3", "1"]
