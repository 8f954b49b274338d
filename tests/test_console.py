import io
import os
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from rlvr.cli.main import main
from rlvr.console import RolloutProgress, StepProgress, say, warn

ROOT = Path(__file__).parents[1]
CELL = """
import time
from rlvr.console import RolloutProgress, StepProgress, warn

with StepProgress(0, 3) as progress:
    for step in (1, 2, 3):
        time.sleep(0.2)
        progress.show(step, "reward 0.5")
warn("careful")
rollouts = RolloutProgress(8)
for done in (4, 8):
    time.sleep(0.2)
    rollouts.show(done)
"""


class Screen(io.TextIOWrapper):
    def __init__(self, encoding, watched=False):
        super().__init__(io.BytesIO(), encoding, newline="")
        self.isatty = lambda: watched

    def text(self):
        self.flush()
        return self.buffer.getvalue().decode(self.encoding)


def outputs_in_a_kernel(source):
    nbclient, nbformat = pytest.importorskip("nbclient"), pytest.importorskip("nbformat")
    cells = [nbformat.v4.new_code_cell(f"import sys; sys.path.insert(0, {str(ROOT)!r})\n{source}")]
    nbclient.execute(nbformat.v4.new_notebook(cells=cells), kernel_name="python3", timeout=600)
    outputs = cells[0].outputs
    assert {output.output_type for output in outputs} == {"stream"}
    return ["".join(output.text for output in outputs if output.name == name) for name in ("stdout", "stderr")]


@pytest.mark.parametrize(("encoding", "shown"), [("cp1252", r"é \u8bd5"), ("ascii", r"\xe9 \u8bd5"), ("utf-8", "é 试")])
def test_what_a_terminal_cannot_show_is_spelt_out(encoding, shown, monkeypatch):
    monkeypatch.setattr(sys, "stdout", screen := Screen(encoding, watched=True))
    monkeypatch.setattr(sys, "stderr", errors := Screen(encoding))
    with StepProgress(0, 2) as progress:
        progress.show(1, "é 试 \ud800")
        warn("é 试")
    assert rf"step 1/2 | {shown} \ud800 | " in screen.text()
    assert f"warning: {shown}" in errors.text()


def test_every_command_runs_in_a_folder_that_the_terminal_cannot_spell(overrides, monkeypatch):
    commands = [["train", *overrides, "run.dir=试验"], ["eval", *overrides, "run.dir=评估", "eval.split=train"]]
    commands += [["audit", "试验"], ["report", "试验"], ["rollouts", "试验"], ["rollouts", "试验", "--json"]]
    for command in commands:
        monkeypatch.setattr(sys, "stdout", screen := Screen("cp1252"))
        assert main(command) == 0
        assert screen.text()


@pytest.mark.parametrize("encoding", ["cp1252", "utf-8"])
def test_a_printed_config_reads_back_in_any_encoding(encoding):
    command = [sys.executable, "-m", "rlvr", "train", "run.dir=试验é", "--cfg", "job"]
    printed = subprocess.check_output(command, env=os.environ | {"PYTHONIOENCODING": encoding, "PYTHONPATH": str(ROOT)})
    assert Path(yaml.safe_load(printed)["run"]["dir"]).name == "试验é"


def test_a_terminal_gets_a_bar_that_gives_way_to_lines_and_is_gone_at_the_end(monkeypatch):
    monkeypatch.setattr(sys, "stdout", screen := Screen("utf-8", watched=True))
    with StepProgress(4, 10) as progress:
        progress.show(5, "reward 0.5")
        say("a line")
    assert "| 5/10 [" in screen.text()
    step, *rest = [line.rstrip("\r").rpartition("\r")[2].strip() for line in screen.text().split("\n")]
    assert (step[:25], rest) == ("step 5/10 | reward 0.5 | ", ["a line", ""])


def test_a_pipe_gets_no_bar_and_the_time_left_counts_from_the_resume(monkeypatch, capsys):
    monkeypatch.setattr("time.monotonic", lambda: now)
    now = 0.0
    steps, rollouts = StepProgress(90, 100), RolloutProgress(8)
    now = 30.0
    steps.show(92, "reward 0.5")
    rollouts.show(4)
    assert capsys.readouterr().out == "step 92/100 | reward 0.5 | 02:00 left\n4/8 rollouts | 00:30 left\n"


def test_a_notebook_shows_bars_with_no_widget():
    shown, errors = outputs_in_a_kernel(CELL)
    assert all(part in shown for part in ("step 3/3 | reward 0.5", "| 2/3 [", "| 4/8 ["))
    assert errors.count("\n") == 1
    assert "warning: careful" in errors


@pytest.mark.slow
def test_a_notebook_trains_twice_with_progress_and_trackers(model_folder):
    pytest.importorskip("tensorboard")
    settings = {"log.to": ["tensorboard"], "prompt": "plain", "train.steps": 3, "rollout.max_new_tokens": 4}
    call = f"rlvr.train(model={str(model_folder)!r}, data=[{{'problem': '1 + 1', 'answer': 2}}], settings={settings})"
    shown, errors = outputs_in_a_kernel(f"import rlvr\nfor _ in range(2):\n    run = {call}")
    assert [shown.count(part) for part in ("step 3/3 |", "W&B: offline", "TensorBoard: ")] == [2, 2, 2]
    assert "| 0/3 [" in shown
    assert "rlvr" not in errors
    assert "warning: " not in errors
    assert len(list(Path().glob("checkpoints/*/tensorboard/events.*"))) == 2
