"""The real libraries, writing to local folders."""

import getpass
import json
import os
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec

import pytest

import rlvr
from rlvr.config.schema import build_config
from rlvr.monitor.trackers import client
from rlvr.runs.folder import EVALS, METRICS, ROLLOUTS, RunFolder
from tests import tiny
from tests.monitor.trackers import readers
from tests.wandb_server import history, offline_files, records

TRACKERS = [
    pytest.param(name, marks=[pytest.mark.skipif(not find_spec(name), reason=f"needs the extra {name}"), *marks])
    for name, marks in (("tensorboard", []), ("mlflow", [pytest.mark.slow]), ("trackio", [pytest.mark.slow]))
]
needs_tensorboard = pytest.mark.skipif(not find_spec("tensorboard"), reason="needs the extra tensorboard")
TEXTS = ("the-problem", "the-response", "the-reference", "the-example", "the-template", "expected 4711")


@pytest.fixture(autouse=True)
def home(monkeypatch, tmp_path):
    """An empty home, no address of a server, and patience with a slow machine."""
    for name in ("FINISH_SECONDS", "STOP_SECONDS"):
        monkeypatch.setattr(client, name, 300.0)
    for name in [*os.environ]:
        if name.startswith(("MLFLOW_", "TRACKIO_", "XDG_", "HF_HOME")) or (name[:6], name[-4:]) == ("WANDB_", "_DIR"):
            monkeypatch.delenv(name)
    (tmp_path / "user").mkdir()
    monkeypatch.setenv("HOME", str(tmp_path / "user"))
    return tmp_path / "user"


@pytest.fixture
def run(tmp_path):
    (tmp_path / "a run?").mkdir()
    for log in (METRICS, EVALS, ROLLOUTS):
        (tmp_path / "a run?" / log).touch()
    return RunFolder(tmp_path / "a run?")


def start(run, name, steps, reward=0.5, **changes):
    """One start of a run that has text and paths everywhere. It evaluates at every second step."""
    settings = {
        **({"wandb.mode": "offline"} if name == "wandb" else {"wandb.mode": "disabled", "log.to": [name]}),
        "model.name": str(run.path.parent / "private-folder/model"),
        "data.sealed": [str(run.path.parent / "private-folder/test.jsonl")],
        "run.dir": str(run.path),
        "train.steps": steps[-1],
        "prompt.chat": True,
        "prompt.template": "the-template {problem}",
        "prompt.examples": [{"problem": "the-example", "response": "the-example"}],
    }
    config = build_config(settings | changes)
    trackers = client.Trackers(config, "abc", run, steps[0] - 1, len(run.records(EVALS)))
    for step in steps:
        metrics = {"step": step, "reward_mean": reward, "reasons": {"wrong": 1, "expected 4711?": 1}}
        texts = {key: f"the-{key} \ud800" for key in ("problem", "response", "reference")}
        rollouts = [{"step": step, "group": 0, "reward": 0, "reason": "wrong", **texts}]
        run.append(ROLLOUTS, rollouts)
        run.append(METRICS, [metrics])
        trackers.step(metrics, rollouts)
        if step % 2 == 0:
            run.append(EVALS, [{"step": step, "accuracy": reward}])
            trackers.evaluation({"step": step, "accuracy": reward})
    trackers.close(failed=False)


def stored(folder):
    """Every name and byte, but for W&B's own debug logs, which it does not upload."""
    files = [path for path in folder.rglob("*") if path.is_file() and path.suffix != ".log"]
    return b"\n".join(str(path.relative_to(folder)).encode() + path.read_bytes() for path in files)


@pytest.mark.parametrize("name", TRACKERS)
def test_a_resume_neither_drops_nor_doubles_a_step(run, name, capsys):
    start(run, name, [1, 2, 3, 4], reward=0.25)
    for log in (METRICS, EVALS, ROLLOUTS):  # the newest checkpoint is that of step 2
        run.replace(log, "".join(json.dumps(record) + "\n" for record in run.records(log) if record["step"] <= 2))
    start(run, name, [3, 4], reward=0.5)
    run.append(METRICS, [{"step": 5, "reward_mean": 0.75}])  # lost on its way
    start(run, name, [6], reward=1.0)
    found = getattr(readers, name)(run.path)
    assert found["reward/reward_mean"] == [(1, 0.25), (2, 0.25), (3, 0.5), (4, 0.5), (5, 0.75), (6, 1.0)]
    assert found["eval/accuracy"] == [(2, 0.25), (4, 0.5), (6, 1.0)]
    assert not capsys.readouterr().err


@pytest.mark.parametrize("name", ["wandb", *TRACKERS])
def test_a_tracker_gets_metrics_and_settings_alone_and_writes_only_in_the_run(run, name, home, tmp_path, monkeypatch):
    monkeypatch.delenv("WANDB__DISABLE_MACHINE_INFO")  # the tests' own setting must not be what hides the machine
    for command in ("init -q", "remote add origin file:///private-remote", "commit -q --allow-empty -m first"):
        subprocess.run(["git", "-c", "user.name=n", "-c", "user.email=private-mail", *command.split()], check=True)
    start(run, name, [1, 2])
    content = stored(run.path / name)
    assert all(wanted in content for wanted in (b"reasons/wrong", b"test.jsonl", b"max_new_tokens"))
    private = [*TEXTS, "private-folder", "private-remote", "private-mail", "trackers.uploader", "trackers/uploader"]
    private += [sys.executable, *(word for word in (socket.gethostname(), getpass.getuser()) if len(word) > 7)]
    private += [] if name == "mlflow" else [str(tmp_path)]  # MLflow's database knows where it lies itself
    assert [word for word in private if word.encode() in content] == []
    assert {path.name for path in tmp_path.iterdir()} == {".git", run.path.name, home.name}
    assert not list(home.rglob("*"))
    if name == "wandb":
        (file,) = offline_files(run.path)
        assert {record.run.host for record in records(file)} == {""}
        assert not any(record.HasField("stats") or record.HasField("files") for record in records(file))


@pytest.mark.parametrize("name", ["wandb", *TRACKERS])
def test_text_is_sent_when_asked_for_also_of_the_steps_before(run, name, home, capsys):
    run.append(METRICS, [{"step": 1, "reward_mean": 0.5}])
    run.append(ROLLOUTS, [{"step": 1, "group": 0, "reward": 0, "reason": "wrong", "response": "an-earlier-response"}])
    start(run, name, [2], **{"wandb.samples": True})
    content = stored(run.path / name)
    assert [text for text in (*TEXTS, "an-earlier-response") if text.encode() not in content] == []
    assert b"private-folder" not in content
    assert not list(home.rglob("*"))
    assert not capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.skipif(not find_spec("mlflow"), reason="needs the extra mlflow")
def test_mlflow_takes_the_users_own_store_and_experiment(run, tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "sqlite:///own.db")
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", "sums")
    start(run, "mlflow", [1])
    start(run, "mlflow", [2])
    query = "SELECT experiments.name, status FROM runs JOIN experiments USING (experiment_id)"
    assert readers.rows(tmp_path / "own.db", query) == [("sums", "FINISHED")]
    assert readers.rows(tmp_path / "own.db", "SELECT value FROM tags WHERE key = 'resumed.train.steps'") == [("2",)]
    assert not (run.path / "mlflow").exists()


@pytest.mark.slow
@pytest.mark.skipif(not find_spec("mlflow"), reason="needs the extra mlflow")
def test_a_named_project_goes_before_mlflows_variable(run, tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "sqlite:///own.db")
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", "sums")
    start(run, "mlflow", [1], **{"wandb.project": "named"})
    query = "SELECT experiments.name FROM runs JOIN experiments USING (experiment_id)"
    assert readers.rows(tmp_path / "own.db", query) == [("named",)]


@needs_tensorboard
def test_one_trackers_failure_stops_neither_training_nor_the_others(train, tmp_path, capsys):
    run = train("train.steps=1")
    (run / "tensorboard").write_text("in the way")
    train("resume=auto", "log.to=[tensorboard]", "wandb.mode=offline")
    assert "TensorBoard failed" in capsys.readouterr().err
    assert [row["step"] for row in history(offline_files(run)[0])] == [1, 2, 3, 4]


@pytest.mark.parametrize("name", ["tensorboard", "mlflow", "trackio"])
def test_a_missing_extra_is_refused_with_its_cure_and_leaves_no_folder(name, refusal, monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, name, None)
    assert f"pip install '.[{name}]'" in refusal(f"log.to=[{name}]", "run.dir=new/run")
    assert not (tmp_path / "new").exists()


@needs_tensorboard
def test_two_runs_in_one_process_and_from_a_thread_leave_it_as_it_was(model_folder, tmp_path):
    def train(folder, trackers):
        settings = {"run.dir": folder, "log.to": trackers, "wandb.mode": "disabled", "device": "cpu", "prompt": "plain"}
        data = tiny.write_problems(tmp_path / "problems.jsonl")
        return rlvr.train(
            model=model_folder, data=data, settings=settings | {"train.steps": 2, "rollout.max_new_tokens": 4}
        )

    def state():
        handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
        return dict(os.environ), set(threading.enumerate()), handlers, sys.stdout, sys.stderr

    train("plain", [])
    before = state()
    runs = [train("first", ["tensorboard"])]
    with ThreadPoolExecutor() as pool:
        runs.append(pool.submit(train, "second", ["tensorboard"]).result())
    assert state() == before
    for run in runs:
        logged = [(metrics["step"], pytest.approx(metrics["entropy"])) for metrics in run.metrics]
        assert readers.tensorboard(run.path)["responses/entropy"] == logged
