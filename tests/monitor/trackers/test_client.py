import json
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from rlvr.config.schema import build_config
from rlvr.config.trackers import WandbConfig
from rlvr.monitor.trackers import client
from rlvr.runs.folder import EVALS, METRICS, ROLLOUTS, RunFolder
from tests import tiny
from tests.wandb_server import history, offline_files, records, serving

ROOT = Path(__file__).parents[3]
# Dies with its uploader after step 7, once W&B has a file whose tail can be lost.
DIE_AT_STEP_7 = """
import os, signal, sys, time
from pathlib import Path
from rlvr.cli.main import main
from rlvr.monitor.trackers.client import Trackers

def step(self, metrics, rollouts, real=Trackers.step):
    real(self, metrics, rollouts)
    if metrics["step"] == 7:
        while not any(Path("run").glob("wandb/offline-run-*/*.wandb")):
            time.sleep(0.05)
        os.killpg(0, signal.SIGKILL)

Trackers.step = step
main(sys.argv[1:])
"""
TRACK_THEN_WAIT = """
from pathlib import Path
from rlvr.config import Config
from rlvr.runs.folder import RunFolder
from rlvr.monitor.trackers.client import Trackers

tracker = Trackers(Config(), "abc", RunFolder(Path("run").absolute()), 0, 0)
tracker.step({"step": 1, "reward_mean": 0.5}, [])
input()
"""


@pytest.fixture(autouse=True)
def patient(monkeypatch):
    """A slow machine is not a W&B failure. Tests of the waits shorten them."""
    for name in ("CONNECT_SECONDS", "FINISH_SECONDS", "STOP_SECONDS"):
        monkeypatch.setattr(client, name, 120.0)
    monkeypatch.setenv("PYTHONPATH", str(ROOT))


@pytest.fixture
def server(monkeypatch):
    with serving(monkeypatch) as server:
        yield server


@pytest.fixture
def run(tmp_path):
    (tmp_path / "run").mkdir()
    for log in (METRICS, EVALS, ROLLOUTS):
        (tmp_path / "run" / log).touch()
    return RunFolder(tmp_path / "run")


def track(run, steps, mode="online", project=None):
    config = build_config({"wandb.mode": mode, "wandb.project": project, "train.steps": 5})
    opened = client.Trackers(config, "abc", run, len(run.records(METRICS)), len(run.records(EVALS)))
    for step in steps:
        metrics = {"step": step, "reward_mean": step / 10}
        run.append(METRICS, [metrics])
        opened.step(metrics, [{"step": step, "group": 0, "reward": 1, "response": "\ud800", "extracted": None}])
    return opened


def offline_steps(run):
    return [row["step"] for row in history(offline_files(run.path)[-1]) if "reward/reward_mean" in row]


def eventually(holds):
    deadline = time.monotonic() + 120
    while not holds():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.skipif(os.name != "posix", reason="kills a process group")
@pytest.mark.slow
def test_a_killed_and_resumed_run_has_every_step_in_one_wandb_run(train, overrides, tmp_path, monkeypatch):
    monkeypatch.delenv("WANDB_MODE")
    dev = tiny.write_problems(tmp_path / "dev.jsonl", 3, 50)
    changes = [
        "wandb.mode=auto",
        "wandb.samples=true",
        "resume=auto",
        "train.steps=10",
        "checkpoint.every=5",
        "eval.every=5",
    ]
    changes += [f"data.dev_path={dev}", f"run.dir={tmp_path / 'run'}"]
    killed = subprocess.run([sys.executable, "-c", DIE_AT_STEP_7, "train", *overrides, *changes], process_group=0)
    assert killed.returncode == -signal.SIGKILL
    assert len(tiny.read_log(tmp_path / "run", "metrics")) == 7
    (first,) = offline_files(tmp_path / "run")
    run = train(*changes)

    (file,) = set(offline_files(run)) - {first}
    assert file.name == first.name == f"run-{RunFolder(run).read_manifest()['run_id']}.wandb"
    rows, logged = history(file), tiny.read_log(run, "metrics")
    steps = [row for row in rows if "reward/reward_mean" in row]
    assert [row["step"] for row in steps] == [metrics["step"] for metrics in logged] == list(range(1, 11))
    for row, metrics in zip(steps, logged, strict=True):
        expected = metrics.pop("reasons") | {
            key: value for key, value in metrics.items() if isinstance(value, int | float)
        }
        assert {name.split("/")[-1]: value for name, value in row.items() if name[0] != "_"} == expected
    accuracies = [(each["step"], each["accuracy"]) for each in tiny.read_log(run, "evals")]
    assert [(row["step"], row["eval/accuracy"]) for row in rows if "eval/accuracy" in row] == accuracies
    assert [step for step, _ in accuracies] == [0, 5, 10]

    opening = next(record.run for record in records(file) if record.HasField("run"))
    assert {item.key: json.loads(item.value_json) for item in opening.config.update}["train"]["steps"] == 10
    axes = [record.metric for record in records(file) if record.HasField("metric")]
    assert ("*", "step") in [(axis.glob_name, axis.step_metric) for axis in axes]
    newest = [row["samples/rollouts.path"] for row in rows if "samples/rollouts.path" in row][-1]
    table = json.loads((file.parent / "files" / newest).read_text())
    samples = [dict(zip(table["columns"], row, strict=True)) for row in table["data"]]
    written = {(each["step"], each["response"], each["reward"]) for each in tiny.read_log(run, "rollouts")}
    assert {(each["step"], each["response"], each["reward"]) for each in samples} <= written
    assert [each["step"] for each in samples] == [step for step in range(1, 11) for _ in range(8)]


def test_an_uploader_whose_training_is_killed_saves_what_it_has_and_ends(run):
    training = subprocess.Popen([sys.executable, "-c", TRACK_THEN_WAIT], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    with training:
        eventually(lambda: offline_files(run.path))
        helpers = psutil.Process(training.pid).children(recursive=True)
        training.kill()
    eventually(lambda: all(map(has_ended, helpers)))
    assert offline_steps(run) == [1]


def test_an_online_resume_fills_in_what_the_server_lacks(run, server, capsys):
    track(run, [1, 2]).close(failed=True)
    run.append(METRICS, [{"step": step, "reward_mean": step / 10} for step in (3, 4)])  # lost on their way
    track(run, [5]).close(failed=False)
    assert server.steps("reward/reward_mean") == [1, 2, 3, 4, 5]
    assert (server.run_ids, server.exit_codes) == ({"abc"}, [1, 0])
    output = capsys.readouterr()
    assert f"{server.url}/team/rlvr/runs/abc" in output.out
    assert not output.err


def test_an_online_resume_doubles_no_step_that_is_taken_again_and_drops_no_evaluation(run, server):
    track(run, [1, 2, 3]).close(failed=True)
    run.replace(METRICS, json.dumps(run.records(METRICS)[0]) + "\n")
    run.append(EVALS, [{"step": 1, "accuracy": 0.5}])
    track(run, [2, 3, 4]).close(failed=False)
    assert (server.steps("reward/reward_mean"), server.steps("eval/accuracy")) == ([1, 2, 3, 4], [1])


@pytest.mark.parametrize("wish", ["variable", "settings file"])
def test_a_wish_to_stay_offline_holds_though_there_is_a_key(run, server, wish, monkeypatch):
    monkeypatch.setenv("WANDB_PROJECT", "theirs")
    if wish == "variable":
        monkeypatch.setenv("WANDB_MODE", "dryrun")
    else:  # as `wandb offline` writes it
        Path("wandb").mkdir()
        Path("wandb/settings").write_text("[default]\nmode = offline\n")
    server.faults["init"] = 401
    track(run, [1], mode="auto", project=None if wish == "variable" else "ours").close(failed=False)
    assert not server.struck.is_set()
    opening = next(record.run for record in records(offline_files(run.path)[0]) if record.HasField("run"))
    assert opening.project == ("theirs" if wish == "variable" else "ours")


@pytest.mark.parametrize(
    ("variable", "value", "mode"),
    [
        ("WANDB_MODE", " Offline", "offline"),
        ("WANDB_MODE", "ofline", "offline"),
        ("WANDB_MODE", "run", "online"),
        ("WANDB_MODE", "", "auto"),
        ("WANDB_DISABLED", "true", "disabled"),
    ],
)
def test_only_a_variable_that_asks_for_the_server_reaches_it(variable, value, mode, monkeypatch):
    monkeypatch.setenv(variable, value)
    assert (client.wandb_mode(WandbConfig()), client.wandb_mode(WandbConfig("offline"))) == (mode, "offline")


def test_online_with_no_key_warns_and_logs_offline(run, server, monkeypatch, capsys):
    monkeypatch.delenv("WANDB_API_KEY")
    track(run, [1, 2]).close(failed=False)
    assert "wandb login" in capsys.readouterr().err
    assert offline_steps(run) == [1, 2]


@pytest.mark.parametrize("fault", ["hang", 401, "no server"])
def test_a_run_that_cannot_be_opened_online_is_logged_offline(run, server, fault, monkeypatch, capsys):
    monkeypatch.setattr(client, "CONNECT_SECONDS", 0.5)
    monkeypatch.setenv("WANDB_HTTP_TIMEOUT", "0.5")
    server.faults["init"] = fault
    if fault == "no server":
        server.shutdown()
        server.server_close()
    track(run, [1, 2]).close(failed=False)
    assert "cannot go online" in capsys.readouterr().err
    assert offline_steps(run) == [1, 2]


@pytest.mark.parametrize("stage", ["init", "log", "finish"])
def test_a_server_that_hangs_holds_up_neither_steps_nor_closing(run, server, stage, monkeypatch, capsys):
    """The server never answers, and W&B's own time limits are far off, so only ours can end the wait."""
    monkeypatch.setattr(client, "CONNECT_SECONDS", 3600.0)
    monkeypatch.setattr(client, "FINISH_SECONDS", 3600.0)
    server.faults[stage] = "hang"
    others = set(psutil.Process().children(recursive=True))
    opened = track(run, [1])
    if stage == "finish":
        opened._send({"failed": True})  # the first half of closing, so that the wait below begins in the hang
    eventually(server.struck.is_set)
    helpers = set(psutil.Process().children(recursive=True)) - others
    for step in range(2, 200):  # more than a pipe holds
        opened.evaluation({"step": step, **{f"metric_{index}": index for index in range(50)}})
    monkeypatch.setattr(client, "STOP_SECONDS", 0.2)
    opened.close(failed=True)
    assert "resuming the run sends them" in capsys.readouterr().err
    assert len(helpers) == 2  # the uploader, and W&B's own service
    eventually(lambda: all(map(has_ended, helpers)))


@pytest.mark.parametrize("stage", ["log", "finish"])
def test_what_a_server_refused_is_sent_again_by_a_resume(run, server, stage):
    server.faults[stage] = 403
    track(run, [1, 2]).close(failed=False)
    assert server.struck.is_set()
    server.faults.clear()
    track(run, []).close(failed=False)
    assert set(server.steps("reward/reward_mean")) == {1, 2}


@pytest.mark.skipif(os.name != "posix", reason="sends POSIX signals")
def test_the_signals_that_stop_training_leave_the_uploader_to_finish(run, capsys):
    others = set(psutil.Process().children())
    opened = track(run, [1], mode="offline")
    (uploader,) = set(psutil.Process().children()) - others
    eventually(lambda: offline_files(run.path))
    uploader.send_signal(signal.SIGINT)
    uploader.send_signal(signal.SIGTERM)
    opened.step({"step": 2, "reward_mean": 0.0}, [])
    opened.close(failed=True)
    assert offline_steps(run) == [1, 2]
    assert not capsys.readouterr().err


def test_a_wandb_failure_does_not_stop_training(train, capsys):
    run = train("wandb.mode=offline", "wandb.project=not/allowed")
    assert "W&B failed" in capsys.readouterr().err
    assert len(tiny.read_log(run, "metrics")) == 4


def test_disabled_starts_nothing(run, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "disabled")
    track(run, [1], mode="auto").close(failed=False)
    assert not (run.path / "wandb").exists()


def test_the_dashboard_charts_only_what_a_run_logs(train, tmp_path, monkeypatch):
    changes = ["env.name=tests.environments.Echo", "env.max_turns=2", "env.max_tokens=20", "loss=grpo", "loss.kl=0.1"]
    changes += ["wandb.samples=true"]
    run = train("wandb.mode=offline", f"data.dev_path={tiny.write_problems(tmp_path / 'dev.jsonl', 3, 50)}", *changes)
    logged = {name.split(".")[0] for row in history(offline_files(run)[0]) for name in row}
    with serving(monkeypatch) as server:
        saved = subprocess.run([sys.executable, ROOT / "scripts/wandb_dashboard.py", "team"], capture_output=True)
    assert saved.stdout.decode().startswith(f"{server.url}/team/rlvr?"), saved.stderr
    (view,) = server.views
    *charts, table = json.loads(view["spec"])["section"]["panelBankConfig"]["sections"]
    plots = [panel["config"] for section in charts for panel in section["panels"]]
    assert {plot["xAxis"] for plot in plots} == {"step"}
    assert (
        {"eval/accuracy", "signal/mixed_groups"}
        <= {name for plot in plots for name in plot.get("metrics", ())}
        <= logged
    )
    pattern = next(plot["metricRegex"] for plot in plots if plot.get("useMetricRegex"))
    assert set(filter(re.compile(pattern).match, logged)) == {"reward/reward_mean", "monitors/exploit"}
    assert "samples/rollouts" in logged
    assert "samples/rollouts" in json.dumps(table)
