"""How each tracker's library is called. These run in an uploader's process, whose environment is theirs to change.

Left to themselves, the libraries also record the host, the user, the command line and the git remote.
"""

import hashlib
import json
import os
import re
import shlex
import shutil
import sys
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from textwrap import indent
from typing import Any, Literal

from rlvr.config import flatten
from rlvr.errors import first_line
from rlvr.monitor.trackers.charts import COLUMNS, EVAL_STEP, TABLE, TRAIN_STEP, Row

PROJECT = "rlvr"
Tell = Callable[[str, bool], None]  # a line for the user, and whether it is a warning


@dataclass(frozen=True)
class Job:
    folder: str
    run_id: str
    project: str | None
    settings: dict[str, Any]
    with_text: bool
    steps: int  # that the run is to take
    done: int  # how many steps its folder holds
    evaluated: int  # and how many evaluations
    wandb_mode: str
    connect_seconds: float
    finish_seconds: float

    @property
    def path(self) -> Path:
        return Path(self.folder)


class Writer(ABC):
    held: Mapping[str, float] = {}  # the last TRAIN_STEP and EVAL_STEP that the tracker has from an earlier start

    @abstractmethod
    def __init__(self, job: Job, tell: Tell) -> None: ...

    @abstractmethod
    def write(self, rows: Sequence[Row]) -> None: ...

    @abstractmethod
    def write_samples(self, step: int, samples: list[list[Any]]) -> None:
        """The whole table so far."""

    @abstractmethod
    def close(self, failed: bool) -> None: ...


class Wandb(Writer):
    """Online, a resume goes on from what the server has. Offline, each start writes a whole copy."""

    def __init__(self, job: Job, tell: Tell) -> None:
        os.environ.pop("WANDB_MODE", None)  # the job has the last word
        os.environ.pop("WANDB_SERVICE", None)  # that of a script which uses W&B itself
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")  # or an offline run would still use the network
        for kind in ("CACHE", "DATA", "ARTIFACT"):
            os.environ[f"WANDB_{kind}_DIR"] = str(job.path / "wandb" / kind.lower())
        import wandb

        self._job, self._wandb = job, wandb
        self._run = self._online(tell) or self._offline(tell)
        # Our own axis: W&B drops a row whose built-in step goes backwards, as it would after a resume.
        self._run.define_metric("*", step_metric="step")
        if self._run.resumed:
            summary = self._run.summary
            self.held = {  # a run of an earlier release has only the axis
                key: summary.get(key, summary.get("step", -1) if summary.get(metric) is not None else -1)
                for key, metric in ((TRAIN_STEP, "update/trained_tokens"), (EVAL_STEP, "eval/accuracy"))
            }

    def write(self, rows: Sequence[Row]) -> None:
        for row in rows:
            self._run.log(row)

    def write_samples(self, step: int, samples: list[list[Any]]) -> None:
        # A new table each time: one that is changed and logged again keeps its old rows.
        self._run.log({"step": step, TABLE: self._wandb.Table(columns=list(COLUMNS), data=samples)})

    def close(self, failed: bool) -> None:
        self._run.finish(exit_code=int(failed))

    def _online(self, tell: Tell) -> Any:
        mode = self._job.wandb_mode
        # The commands `wandb offline` and `wandb disabled` leave their wish in a settings file.
        wish = self._wandb.setup().settings.mode if mode == "auto" else mode
        if wish == "disabled":
            sys.exit(0)
        if wish in ("offline", "dryrun"):
            return None
        try:
            self._wandb.setup().settings.mode = "online"
            # Asked first, because going online with no key would wait for one at a prompt.
            if self._wandb.login(prompt=False, verify=False):
                run = self._open("online")
                tell(f"W&B: {run.url}", False)
                return run
            if mode == "online":
                tell("W&B has no API key, so it logs offline. To go online, run `wandb login`.", True)
        except Exception as error:
            tell(f"W&B cannot go online ({first_line(error)}), so it logs offline.", True)
            self._wandb.teardown()  # or the run's id stays in use
        return None

    def _offline(self, tell: Tell) -> Any:
        run = self._open("offline")
        tell(f"W&B: offline, in {Path(run.dir).parent}", False)
        return run

    def _open(self, mode: Literal["online", "offline"]) -> Any:
        job = self._job
        return self._wandb.init(
            project=job.project or os.environ.get("WANDB_PROJECT") or PROJECT,
            id=job.run_id,
            name=os.environ.get("WANDB_NAME") or job.path.name,
            dir=job.path,
            mode=mode,
            resume="allow" if mode == "online" else None,
            config=job.settings,
            settings=self._wandb.Settings(
                program="rlvr",
                host="",
                silent=True,
                console="off",
                save_code=False,
                disable_code=True,
                disable_git=True,
                x_disable_meta=True,
                x_disable_machine_info=True,
                x_disable_stats=True,
                x_save_requirements=False,
                init_timeout=job.connect_seconds if mode == "online" else 90,
                # W&B gives up before it is killed, and so closes its own file properly.
                finish_timeout=job.finish_seconds * 0.8,
                finish_timeout_raises=True,
            ),
        )


class TensorBoard(Writer):
    """Each start replaces the event file. TensorBoard's own writers would put the host in its name."""

    def __init__(self, job: Job, tell: Tell) -> None:
        from tensorboard.compat.proto.event_pb2 import SessionLog
        from tensorboard.summary.writer.record_writer import RecordWriter

        (home := job.path / "tensorboard").mkdir(exist_ok=True)
        for earlier in home.glob("events.out.tfevents.*.rlvr"):
            earlier.unlink()
        self._file = RecordWriter((home / f"events.out.tfevents.{time.time_ns()}.rlvr").open("wb"))
        self._event(0, file_version="brain.Event:2")
        self._event(0, session_log=SessionLog(status=SessionLog.START))  # an open TensorBoard forgets the earlier file
        self._text(0, "settings", job.settings)
        tell(f"TensorBoard: tensorboard --logdir {shlex.quote(str(home))}", False)

    def write(self, rows: Sequence[Row]) -> None:
        for row in rows:
            values = [{"tag": name, "simple_value": value} for name, value in row.items() if name != "step"]
            self._event(int(row["step"]), summary={"value": values})
        self._file.flush()

    def write_samples(self, step: int, samples: list[list[Any]]) -> None:
        self._text(step, TABLE, [dict(zip(COLUMNS, sample, strict=True)) for sample in samples])

    def close(self, failed: bool) -> None:
        self._file.close()

    def _text(self, step: int, tag: str, content: Any) -> None:
        from tensorboard.plugins.text.summary_v2 import text_pb

        # TensorBoard renders Markdown, in which an indented block stays text.
        self._event(step, summary=text_pb(tag, indent(json.dumps(content, indent=2, ensure_ascii=False), "    ")))

    def _event(self, step: int, **content: Any) -> None:
        from tensorboard.compat.proto.event_pb2 import Event

        self._file.write(Event(wall_time=time.time(), step=step, **content).SerializeToString())


class MLflow(Writer):
    """A resume goes on in the same MLflow run. One that has steps which are about to be taken again is replaced."""

    def __init__(self, job: Job, tell: Tell) -> None:
        os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
        from mlflow.entities import Param, RunTag

        self._client = self._connect(job.path / "mlflow", tell)
        name = job.project or os.environ.get("MLFLOW_EXPERIMENT_NAME") or PROJECT
        known = self._client.get_experiment_by_name(name)
        experiment = known.experiment_id if known else self._client.create_experiment(name)
        run = next(iter(self._client.search_runs([experiment], f"tags.rlvr_run_id = '{job.run_id}'")), None)
        if run and run.data.metrics.get(TRAIN_STEP, 0) > job.done:
            self._client.delete_run(run.info.run_id)  # MLflow cannot take a single value back
            run = None
        run = run or self._client.create_run(experiment, tags={"rlvr_run_id": job.run_id}, run_name=job.path.name)
        self._id, first = run.info.run_id, run.data.params
        self.held = {key: run.data.metrics.get(key, -1) for key in (TRAIN_STEP, EVAL_STEP)}
        self._client.update_run(self._id, status="RUNNING")
        settings = {key: str(value) for key, value in flatten(job.settings).items()}
        # A parameter cannot change either, so what a resume has changed becomes a tag.
        self._client.log_batch(
            self._id,
            params=[Param(key, value) for key, value in settings.items() if key not in first],
            tags=[RunTag(f"resumed.{key}", value) for key, value in settings.items() if first.get(key, value) != value],
        )

    def write(self, rows: Sequence[Row]) -> None:
        from mlflow.entities import Metric

        now = time.time_ns() // 10**6
        metrics = [
            Metric(re.sub(r"[^\w/ -]|/(?=/|$)", "_", name)[:250], value, now, int(row["step"]))
            for row in rows
            for name, value in row.items()
            if name != "step"
        ]
        self._client.log_batch(self._id, metrics)

    def write_samples(self, step: int, samples: list[list[Any]]) -> None:
        self._client.log_dict(self._id, {"columns": COLUMNS, "data": samples}, f"{TABLE}.json")

    def close(self, failed: bool) -> None:
        self._client.set_terminated(self._id, "FAILED" if failed else "FINISHED")

    @staticmethod
    def _connect(home: Path, tell: Tell) -> Any:
        from mlflow import MlflowClient

        if os.environ.get("MLFLOW_TRACKING_URI"):
            tell("MLflow: at MLFLOW_TRACKING_URI", False)  # which may hold a password
            return MlflowClient()
        # The database is of no use if a kill cut its making short, or if it has moved: it knows its artifacts' folder.
        ready, place = home / "ready", hashlib.sha256(bytes(home)).digest()
        if not (ready.exists() and ready.read_bytes() == place):
            shutil.rmtree(home, ignore_errors=True)
            home.mkdir()
        os.chdir(home)  # so that the artifacts go there too, and no path has to be spelt as a URL
        client = MlflowClient("sqlite:///mlflow.db")
        ready.write_bytes(place)
        tell(f"MLflow: mlflow ui --backend-store-uri {shlex.quote(f'sqlite:///{home}/mlflow.db')}", False)
        return client


class Trackio(Writer):
    """Each start replaces Trackio's copy, which stays on this machine until `trackio sync` publishes it."""

    def __init__(self, job: Job, tell: Tell) -> None:
        home = os.environ.setdefault("TRACKIO_DIR", str(job.path / "trackio"))
        os.environ.update(TRACKIO_RECORD_PROVENANCE="0", TRACKIO_STORAGE_MODE="sqlite", HF_HUB_OFFLINE="1")
        for remote in ("TRACKIO_SPACE_ID", "TRACKIO_SERVER_URL"):
            os.environ.pop(remote, None)
        import trackio
        from trackio.sqlite_storage import SQLiteStorage

        project, name = job.project or PROJECT, f"{job.path.name}-{job.run_id}"
        SQLiteStorage.delete_run(project, name)
        self._run = trackio.init(
            project, name, config=job.settings, auto_log_gpu=False, auto_log_cpu=False, capture_console=False
        )
        for key in ("_Command", "_Username"):
            self._run.config.pop(key, None)
        tell(f"Trackio: TRACKIO_DIR={shlex.quote(home)} trackio show", False)

    def write(self, rows: Sequence[Row]) -> None:
        for row in rows:
            self._run.log({name: value for name, value in row.items() if name != "step"}, step=int(row["step"]))

    def write_samples(self, step: int, samples: list[list[Any]]) -> None:
        from trackio import Table

        self._run.log({TABLE: Table(columns=list(COLUMNS), data=samples)}, step=step)

    def close(self, failed: bool) -> None:
        self._run.finish()
