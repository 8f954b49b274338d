"""The estimate at the start of a run, `checkpoint.optimizer=last`, and `rlvr clean`."""

import io
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from rlvr import session
from rlvr.cli.main import main
from rlvr.runs.checkpoints import Checkpoints
from rlvr.runs.claim import claim
from tests import tiny

SIGNAL = "reward.function=tests.rewards.examples.starts_with_a_digit"
EVERY_STEP = (SIGNAL, "checkpoint.every=1", "checkpoint.keep=4")


def with_state(run):
    return sorted(int(file.parent.name[5:]) for file in Path(run).glob("step-*/optimizer.pt"))


def files(folder):
    return {file: file.read_bytes() for file in Path(folder).rglob("*") if file.is_file()}


@pytest.mark.parametrize(
    "changes",
    [
        [],
        ["checkpoint.every=1", "checkpoint.keep=3", "checkpoint.optimizer=last"],
        ["checkpoint.every=2", "checkpoint.keep=1", "model.dtype=bfloat16", "optim.master_weights=false"],
    ],
)
def test_the_estimate_is_near_the_most_that_the_checkpoints_take(train, monkeypatch, changes):
    estimates, sizes, save = [], [], Checkpoints.save

    def measured_save(self, *arguments):
        save(self, *arguments)
        sizes.append(sum(file.stat().st_size for file in self.run.path.glob("step-*/*")))

    monkeypatch.setattr(session, "announce_disk", lambda _, needs: estimates.append(needs))
    monkeypatch.setattr(Checkpoints, "save", measured_save)
    run = train(f"model.name={tiny.write_model('wide', hidden_size=128, intermediate_size=512)}", *changes)
    assert estimates[0].checkpoints == pytest.approx(max(sizes), rel=0.02)
    assert 0.7 < estimates[0].logs / (run / "rollouts.jsonl").stat().st_size < 2


def test_a_run_with_no_room_for_a_checkpoint_is_refused_before_its_first_step(refusal, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(total=2**30, free=2**15))
    assert "has 32.0 KiB free" in refusal("run.dir=run")
    assert not Path("run").exists()


def test_a_save_that_a_kill_cut_short_counts_as_free_space(train, monkeypatch):
    run = train("train.steps=1")
    for name in ("first", "second"):
        shutil.copytree(run / "step-000001", run / ".saving" / name)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(total=2**30, free=0))
    assert main(["train", "resume=run", "train.steps=2"]) == 0
    assert not (run / ".saving").exists()


def test_the_state_is_kept_only_where_a_resume_needs_it(train, refusal, overrides):
    unbroken, last = train(*EVERY_STEP, "data.shuffle=false", name="unbroken"), "checkpoint.optimizer=last"
    Path("ends.py").write_text(
        "import pathlib\nfrom tests.rewards.examples import starts_with_a_digit\ndef reward(response, task):\n"
        "    assert task['problem'][0] != '3' or pathlib.Path('repaired').exists()\n"
        "    return starts_with_a_digit(response, task)\n"
    )
    refusal(*EVERY_STEP, last, "data.shuffle=false", "reward.function=ends.reward", "run.dir=run")
    run = Path("run")
    assert (tiny.saved_steps(run), with_state(run)) == ([1, 2, 3], [2, 3])
    Path("repaired").touch()
    (run / "step-000003/model.safetensors").write_text("damaged")
    assert main(["train", "resume=run"]) == main(["audit", "run"]) == 0
    tiny.assert_same_run(run, unbroken)
    assert (tiny.saved_steps(run), with_state(run)) == ([1, 2, 3, 4], [4])
    assert main(["export", "run:1", "out"]) == 0


def test_a_cleaned_run_opens_and_says_why_it_cannot_be_extended(train, refusal, capsys):
    run = train(*EVERY_STEP)
    before = files(run)
    assert main(["clean", "run", "--dry-run"]) == 0
    assert capsys.readouterr().out.count("optimizer.pt") == 4
    assert files(run) == before
    assert (main(["clean", "run:2"]), with_state(run)) == (0, [1, 3, 4])
    assert (main(["clean", "run"]), with_state(run)) == (0, [])
    changed = {file.name for file, content in before.items() if not file.exists() or file.read_bytes() != content}
    assert changed == {"optimizer.pt", "checkpoint.json"}

    assert main(["audit", "run"]) == main(["export", "run", "out"]) == main(["clean", "run"]) == 0
    assert main(["eval", "eval.run=run", "eval.split=train"]) == main(["train", "resume=run"]) == 0
    message = refusal("resume=run", "train.steps=5", base=[])
    assert "was deleted, by rlvr clean" in message
    assert f"model.name={run / 'step-000004'}" in message
    assert tiny.saved_steps(run) == [1, 2, 3, 4]


def test_clean_leaves_live_unfinished_and_damaged_runs_alone(train, capsys):
    done = train(*EVERY_STEP, "train.steps=2", name="sweep/0")
    live, unfinished, damaged = (shutil.copytree(done, f"sweep/{number}") for number in (1, 2, 3))
    shutil.rmtree(f"{unfinished}/step-000002")
    Path(damaged, "step-000002/model.safetensors").write_text("damaged")
    with claim(live, resume=True):
        assert main(["clean", "sweep"]) == 1
    assert list(map(with_state, (done, live, unfinished, damaged))) == [[], [1, 2], [1], [1, 2]]
    assert capsys.readouterr().err.count("is left alone") == 3


def test_a_run_that_its_time_budget_stopped_is_cleaned_only_once_it_is_ended(train, capsys):
    run = train("train.max_minutes=1e-9")
    assert (main(["clean", "run"]), with_state(run)) == (1, [1])
    assert "adding train.steps=1" in capsys.readouterr().err
    assert main(["train", "resume=run", "train.steps=1"]) == 0
    assert (main(["clean", "run"]), with_state(run)) == (0, [])


def test_clean_deletes_nothing_that_the_run_did_not_write(train, tmp_path):
    run = train(*EVERY_STEP)
    (run / "optimizer.pt").write_text("mine")
    (run / "step-000001/optimizer.pt").write_text("mine")
    (run / "step-000002").rename(tmp_path / "archived")
    (run / "step-000002").symlink_to(tmp_path / "archived")
    (run / "step-000003/optimizer.pt").rename(tmp_path / "kept.pt")
    (run / "step-000003/optimizer.pt").symlink_to(tmp_path / "kept.pt")
    shutil.copytree(run / "step-000004", run / "my copy")
    twin = shutil.copytree(
        run / "step-000004", tmp_path / "twin", copy_function=lambda old, new: Path(new).hardlink_to(old)
    )
    linked = files(twin)
    assert main(["clean", "run"]) == 0
    assert with_state(run) == [1, 2, 3]
    assert files(twin) == linked
    assert all((run / folder / "optimizer.pt").is_file() for folder in (".", "my copy"))


def test_clean_follows_no_link_out_of_the_named_folders_and_goes_on_past_what_is_no_run(train, capsys):
    inside = train("train.steps=1", name="sweep/0")
    outside = shutil.copytree(inside, "kept/run")
    Path("sweep/link").symlink_to(Path("kept").absolute())
    Path("report.html").touch()
    assert (main(["clean", "report.html", "sweep"]), with_state(inside), with_state(outside)) == (1, [], [1])
    errors = capsys.readouterr().err
    assert "report.html is not a run" in errors
    assert "link/run is left alone" in errors
    assert (main(["clean", "sweep/link"]), with_state(outside)) == (0, [])


@pytest.mark.parametrize(("answer", "left"), [("\n", [1]), ("y\n", [])])
def test_clean_asks_first_at_a_terminal(train, monkeypatch, answer, left):
    run, terminal = train("train.steps=1"), io.StringIO(answer)
    terminal.isatty = lambda: True
    monkeypatch.setattr(sys, "stdin", terminal)
    assert (main(["clean", "run"]), with_state(run)) == (0, left)
