"""Trackers, as training sees them. The run folder is the record, so a failure is a warning and nothing more.

A tracker's library can wait on a server for minutes, also while Python exits, and it keeps global state: a current run,
threads, signal handlers and environment variables. So each runs in a process of its own, the uploader, which is fed
through a queue and can be killed.
"""

import json
import os
import subprocess
import sys
import time
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from dataclasses import asdict
from importlib.util import find_spec
from queue import SimpleQueue
from threading import Thread
from typing import IO, Any

from rlvr.config import Config
from rlvr.config.schema import as_settings
from rlvr.config.trackers import LogConfig, WandbConfig
from rlvr.console import say, warn
from rlvr.errors import UserError, first_line
from rlvr.monitor.privacy import tracked_settings
from rlvr.monitor.trackers.charts import eval_row, is_sampled, sample_rows, step_row
from rlvr.monitor.trackers.uploader import TITLES
from rlvr.monitor.trackers.writers import Job
from rlvr.runs.folder import RunFolder
from rlvr.types import Record

# The longest waits, in seconds: for W&B's server to open the run; in `close`, after the last step or an early stop.
CONNECT_SECONDS, FINISH_SECONDS, STOP_SECONDS = 15.0, 30.0, 5.0
_SECONDS_AN_EARLIER_STEP = 0.01  # a resume may end before the uploader has caught up


def check_installed(config: LogConfig) -> None:
    """Imports nothing. A folder that only has a library's name, such as an earlier run's, has no origin."""
    for name in config.to:
        local_database = name == "mlflow" and not os.environ.get("MLFLOW_TRACKING_URI")
        for module in (name, "sqlalchemy", "alembic") if local_database else (name,):
            if not ((spec := find_spec(module)) and spec.origin):
                raise UserError(
                    f"log.to names {name}, and {module} is not installed. In rlvr's checkout, run "
                    f"pip install '.[{name}]', or take {name} out of log.to."
                )


def wandb_mode(config: WandbConfig) -> str:
    """Of the values of WANDB_MODE, only those that ask for the server may reach it."""
    if config.mode != "auto":
        return config.mode
    asked = os.environ.get("WANDB_MODE", "").strip().lower()
    if asked == "disabled" or os.environ.get("WANDB_DISABLED", "").lower() in ("1", "true", "yes", "on"):
        return "disabled"
    return "online" if asked in ("online", "run", "shared") else "offline" if asked else "auto"


class Trackers:
    """Each gets what the run folder holds, which is `done` steps and `evaluated` evaluations, then each new record.

    The uploaders read the folder themselves, so opening costs the same at any step. Only `close` ever waits.
    """

    def __init__(self, config: Config, run_id: str, run: RunFolder, done: int, evaluated: int) -> None:
        self._job = Job(
            folder=str(run.path),
            run_id=run_id,
            project=config.wandb.project,
            settings=tracked_settings(as_settings(config), config.wandb.samples),
            with_text=config.wandb.samples,
            steps=config.train.steps,
            done=done,
            evaluated=evaluated,
            wandb_mode=wandb_mode(config.wandb),
            connect_seconds=CONNECT_SECONDS,
            finish_seconds=FINISH_SECONDS + _SECONDS_AN_EARLIER_STEP * done,
        )
        names = ["wandb"] * (self._job.wandb_mode != "disabled") + [*dict.fromkeys(config.log.to)]
        self._uploaders: list[_Uploader] = []
        for name in names:
            try:
                self._uploaders.append(_Uploader(name))
            except OSError as error:
                warn(f"{TITLES[name]} failed ({first_line(error)}). Training is not affected.")
        self._send(asdict(self._job))

    def step(self, metrics: Record, rollouts: Iterable[Record]) -> None:
        sampled = self._job.with_text and is_sampled(metrics["step"], self._job.steps)
        self._send({"row": step_row(metrics, self._job.with_text), "samples": sample_rows(rollouts) if sampled else []})

    def evaluation(self, record: Record) -> None:
        self._send({"row": eval_row(record, self._job.with_text)})

    def close(self, failed: bool) -> None:
        """`failed` stands for any early stop, Ctrl-C included, and shortens the wait."""
        self._send({"failed": failed})
        uploaders, self._uploaders = self._uploaders, []
        deadline = time.monotonic() + (STOP_SECONDS if failed else self._job.finish_seconds)
        with ExitStack() as stack:  # so that Ctrl-C during one wait leaves no process behind
            for uploader in uploaders:
                stack.callback(uploader.end)
            for uploader in uploaders:
                with suppress(subprocess.TimeoutExpired):
                    uploader.process.wait(max(0.0, deadline - time.monotonic()))

    def _send(self, message: dict[str, Any]) -> None:
        for uploader in self._uploaders:
            if uploader.process.poll() is None:
                uploader.outbox.put(message)


class _Uploader:
    """One tracker's process, with a thread that writes to it and one that passes on what it says."""

    def __init__(self, name: str) -> None:
        self._title = TITLES[name]
        self.outbox: SimpleQueue[dict[str, Any]] = SimpleQueue()
        # -P and our own path: the same rlvr and libraries as here.
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-m", "rlvr.monitor.trackers.uploader", name],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
        )
        self._threads = [
            Thread(target=_feed, args=(self.outbox, self.process.stdin), daemon=True),
            Thread(target=_listen, args=(self.process.stdout,), daemon=True),
        ]
        for thread in self._threads:
            thread.start()

    def end(self) -> None:
        self.process.kill()
        complete = self.process.wait() == 0
        self.outbox.put({"failed": True})  # if the process died early, its feeder is still waiting
        for thread in self._threads:
            thread.join(1)
        if not complete:
            warn(f"{self._title} may lack some steps. The run folder has them all, and resuming the run sends them.")


def _feed(outbox: SimpleQueue[dict[str, Any]], pipe: IO[bytes]) -> None:
    with suppress(OSError), pipe:  # the uploader has gone, which `end` reports
        while True:
            message = outbox.get()
            pipe.write(json.dumps(message).encode() + b"\n")
            pipe.flush()
            if "failed" in message:
                return


def _listen(pipe: IO[bytes]) -> None:
    with suppress(OSError, ValueError), pipe:
        for line in pipe:
            is_warning, text = json.loads(line)
            (warn if is_warning else say)(text)
