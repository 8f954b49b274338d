"""The process that talks to W&B for a `Tracker`.

It reads JSON lines from standard input: the job, then rows, then whether the run failed. It writes lines for the user
to standard output, and exits with 0 only if W&B took everything.
"""

import json
import os
import signal
import sys
import time
from contextlib import suppress
from itertools import groupby, takewhile
from pathlib import Path
from queue import SimpleQueue
from threading import Thread
from typing import IO, Any, Literal

from rlvr.errors import first_line
from rlvr.monitor.charts import COLUMNS, TABLE, is_sampled, sample_rows
from rlvr.runs.folder import ROLLOUTS, RunFolder


class _Uploader:
    def __init__(self, job: dict[str, Any], terminal: IO[str]) -> None:
        self._job, self._terminal = job, terminal
        self._folder = RunFolder(Path(job["folder"]))
        self._samples: list[list[Any]] = []
        self._table_failed = False

    def send(self, inbox: SimpleQueue[dict[str, Any]]) -> None:
        run = self._online() or self._offline()
        # Our own axis: W&B drops a row whose built-in step goes backwards, as it would after a resume.
        run.define_metric("*", step_metric="step")
        # Every start fills in from the server's last step, so the server has all that came before it.
        arrived = run.summary.get("step", 0) if run.resumed else 0
        for row in self._job["earlier"]:
            if row["step"] >= arrived:
                run.log(row)
        self._log_samples(run, self._earlier_samples())
        while "failed" not in (message := inbox.get()):
            run.log(message["row"])
            self._log_samples(run, message.get("samples", []))
        run.finish(exit_code=int(message["failed"]))

    def tell(self, text: str, warning: bool = False) -> None:
        with suppress(OSError):  # training was killed, and what it sent is still worth saving
            print(json.dumps([warning, text]), file=self._terminal, flush=True)

    def _online(self) -> Any:
        import wandb

        if self._job["mode"] == "offline":
            return None
        try:
            # Asked first, because going online with no key would wait for one at a prompt.
            if wandb.login(prompt=False, verify=False):
                run = self._open("online")
                self.tell(f"W&B: {run.url}")
                return run
            if self._job["mode"] == "online":
                self.tell("W&B has no API key, so it logs offline. To go online, run `wandb login`.", warning=True)
        except Exception as error:
            self.tell(f"W&B cannot go online ({first_line(error)}), so it logs offline.", warning=True)
            wandb.teardown()  # or the run's id stays in use
        return None

    def _offline(self) -> Any:
        run = self._open("offline")
        self.tell(f"W&B: offline, in {Path(run.dir).parent}")
        return run

    def _open(self, mode: Literal["online", "offline"]) -> Any:
        import wandb

        return wandb.init(
            project=self._job["project"],
            id=self._job["run_id"],
            name=self._folder.path.name,
            dir=self._folder.path,
            mode=mode,
            resume="allow" if mode == "online" else None,
            config=self._job["settings"],
            settings=wandb.Settings(
                program="rlvr",
                silent=True,
                console="off",
                init_timeout=self._job["connect_seconds"] if mode == "online" else 90,
                # W&B gives up before it is killed, and so closes its own file properly.
                finish_timeout=self._job["finish_seconds"] * 0.8,
                finish_timeout_raises=True,
            ),
        )

    def _earlier_samples(self) -> list[list[Any]]:
        done, steps = self._job["done"], self._job["settings"]["train"]["steps"]
        earlier = takewhile(lambda rollout: rollout["step"] <= done, self._folder.stream(ROLLOUTS))
        by_step = groupby(earlier, key=lambda rollout: rollout["step"])
        return [row for step, rollouts in by_step if is_sampled(step, steps) for row in sample_rows(rollouts)]

    def _log_samples(self, run: Any, rows: list[list[Any]]) -> None:
        import wandb

        if not rows:
            return
        self._samples += rows
        try:
            # A new table each time: one that is changed and logged again keeps its old rows.
            run.log({"step": rows[-1][0], TABLE: wandb.Table(columns=list(COLUMNS), data=self._samples)})
        except Exception as error:  # tables are staged in the home folder, which may be read-only
            if not self._table_failed:
                self.tell(f"W&B did not take the sample rollouts ({first_line(error)}).", warning=True)
            self._table_failed = True


def _receive(pipe: IO[bytes], inbox: SimpleQueue[dict[str, Any]], patience: float) -> None:
    for line in pipe:
        if line.endswith(b"\n"):
            inbox.put(json.loads(line))
    # If training was killed, nobody else will finish the run or end this process.
    inbox.put({"failed": True})
    time.sleep(patience)
    os._exit(1)


def main() -> None:
    # These reach the whole process group. Training saves first, and then says when to stop.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    terminal = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # whatever W&B prints stays out of our channel
    os.environ.pop("WANDB_MODE", None)  # the job has the last word
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")  # or an offline run would still use the network
    pipe = os.fdopen(os.dup(0), "rb")  # Python aborts if it exits while a thread reads sys.stdin itself
    job = json.loads(pipe.readline())
    inbox: SimpleQueue[dict[str, Any]] = SimpleQueue()
    Thread(target=_receive, args=(pipe, inbox, job["finish_seconds"]), daemon=True).start()
    uploader = _Uploader(job, terminal)
    try:
        uploader.send(inbox)
    except Exception as error:
        uploader.tell(f"W&B failed ({first_line(error)}). Training is not affected.", warning=True)
        sys.exit(1)


if __name__ == "__main__":
    main()
