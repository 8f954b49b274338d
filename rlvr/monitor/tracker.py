"""Weights & Biases, as training sees it. The run folder is the record, so a failure is a warning and nothing more.

W&B's client can wait on a server for minutes, also while Python exits, and nothing cancels such a wait. So it runs in a
process of its own, `rlvr.monitor.uploader`, which is fed through a queue and can be killed.
"""

import json
import os
import shlex
import subprocess
import sys
from collections.abc import Iterable, Mapping
from contextlib import suppress
from queue import SimpleQueue
from threading import Thread
from typing import IO, Any

from rlvr.config.trackers import WandbConfig
from rlvr.console import say, warn
from rlvr.errors import first_line
from rlvr.monitor.charts import eval_row, is_sampled, sample_rows, step_row
from rlvr.runs.folder import EVALS, METRICS, RunFolder

# The longest waits, in seconds: for the server to open the run, then in `close`, after the last step or an early stop.
CONNECT_SECONDS, FINISH_SECONDS, STOP_SECONDS = 15.0, 30.0, 5.0


class Tracker:
    """Sends what the run folder already holds, then each new record. Only `close` ever waits."""

    def __init__(self, config: WandbConfig, run_id: str, run: RunFolder, settings: dict[str, Any]) -> None:
        self._run, self._steps = run, settings["train"]["steps"]
        self._outbox: SimpleQueue[dict[str, Any]] = SimpleQueue()
        self._process: subprocess.Popen[bytes] | None = None
        mode = os.environ.get("WANDB_MODE", "auto") if config.mode == "auto" else config.mode
        if mode == "disabled":
            return
        # A killed process loses the rows that W&B had buffered, so a resume cannot assume that any arrived.
        steps = run.records(METRICS)
        earlier = [*map(step_row, steps), *map(eval_row, run.records(EVALS))]
        job = {
            "mode": mode,
            "project": config.project,
            "run_id": run_id,
            "folder": str(run.path),
            "settings": settings,
            "done": steps[-1]["step"] if steps else 0,
            "earlier": sorted(earlier, key=lambda row: row["step"]),
            "connect_seconds": CONNECT_SECONDS,
            "finish_seconds": FINISH_SECONDS,
        }
        self._start()
        self._send(job)

    def step(self, metrics: Mapping[str, Any], rollouts: Iterable[Mapping[str, Any]]) -> None:
        samples = sample_rows(rollouts) if is_sampled(metrics["step"], self._steps) else []
        self._send({"row": step_row(metrics), "samples": samples})

    def evaluation(self, record: Mapping[str, Any]) -> None:
        self._send({"row": eval_row(record)})

    def close(self, failed: bool) -> None:
        """`failed` stands for any early stop, Ctrl-C included, and shortens the wait."""
        if self._process is None:
            return
        self._send({"failed": failed})
        process, self._process = self._process, None
        try:
            with suppress(subprocess.TimeoutExpired):
                process.wait(STOP_SECONDS if failed else FINISH_SECONDS)
        finally:
            process.kill()
            complete = process.wait() == 0
        self._listener.join(1)
        if not complete:
            warn(
                "W&B may lack some steps, and the run folder has them all. "
                f"They are sent again by: rlvr train resume={shlex.quote(str(self._run.path))}"
            )

    def _start(self) -> None:
        try:
            # -P and our own path: the same rlvr as here, and not a folder named wandb in the working directory.
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "rlvr.monitor.uploader"],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
            )
        except OSError as error:
            warn(f"W&B failed ({first_line(error)}). Training goes on.")
            return
        self._listener = Thread(target=_listen, args=(self._process.stdout,), daemon=True)
        self._listener.start()
        Thread(target=_feed, args=(self._outbox, self._process.stdin), daemon=True).start()

    def _send(self, message: dict[str, Any]) -> None:
        if self._process is not None and self._process.poll() is None:
            self._outbox.put(message)


def _feed(outbox: SimpleQueue[dict[str, Any]], pipe: IO[bytes]) -> None:
    with suppress(OSError), pipe:  # the uploader has gone, which `close` reports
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
