"""The process that feeds one tracker.

It reads JSON lines from standard input: the job, then rows, then whether the run failed. It writes lines for the user
to standard output, and exits with 0 only if the tracker took everything.
"""

import json
import os
import signal
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from heapq import merge
from itertools import islice
from queue import SimpleQueue
from threading import Thread
from typing import IO, Any

from rlvr.errors import first_line
from rlvr.monitor.rollouts import read_steps
from rlvr.monitor.trackers.charts import Row, eval_row, is_sampled, sample_rows, step_row
from rlvr.monitor.trackers.writers import Job, MLflow, Tell, TensorBoard, Trackio, Wandb, Writer
from rlvr.runs.folder import EVALS, METRICS, RunFolder

TITLES = {"wandb": "W&B", "tensorboard": "TensorBoard", "mlflow": "MLflow", "trackio": "Trackio"}
_WRITERS: dict[str, type[Writer]] = {"wandb": Wandb, "tensorboard": TensorBoard, "mlflow": MLflow, "trackio": Trackio}
_ROWS_AT_ONCE = 200


def _upload(name: str, job: Job, inbox: SimpleQueue[dict[str, Any]], tell: Tell) -> None:
    writer, run, samples = _WRITERS[name](job, tell), RunFolder(job.path), list[list[Any]]()
    with_text = job.with_text

    def write(rows: list[Row]) -> None:
        writer.write([row for row in rows if all(row.get(key, last + 1) > last for key, last in writer.held.items())])

    def write_samples(new: list[list[Any]]) -> None:
        nonlocal with_text
        samples.extend(new)
        try:
            if new and with_text:
                writer.write_samples(samples[-1][0], samples)
        except Exception as error:
            tell(f"{TITLES[name]} did not take the sample rollouts ({first_line(error)}).", True)
            with_text = False

    # A killed process loses what its tracker had buffered, so a resume cannot assume that any row arrived.
    earlier = _earlier_rows(run, job)
    while rows := list(islice(earlier, _ROWS_AT_ONCE)):
        write(rows)
    if with_text:
        sampled = (step for step in range(1, job.done + 1) if is_sampled(step, job.steps))
        write_samples([row for step in sampled for row in sample_rows(read_steps(run, step, step))])
    while True:
        # All that has piled up goes at once, so a slow tracker catches up with a quick run.
        messages = [inbox.get(), *(inbox.get() for _ in range(inbox.qsize()))]
        write([message["row"] for message in messages if "row" in message])
        write_samples([row for message in messages for row in message.get("samples", ())])
        if ends := [message["failed"] for message in messages if "failed" in message]:
            return writer.close(failed=ends[0])


def _earlier_rows(run: RunFolder, job: Job) -> Iterator[Row]:
    """Training is adding to the logs meanwhile, and sends those rows itself."""
    steps = (step_row(metrics, job.with_text) for metrics in islice(run.stream(METRICS), job.done))
    evals = (eval_row(record, job.with_text) for record in islice(run.stream(EVALS), job.evaluated))
    return merge(steps, evals, key=lambda row: row["step"])


def _receive(pipe: IO[bytes], inbox: SimpleQueue[dict[str, Any]], patience: float) -> None:
    for line in pipe:
        if line.endswith(b"\n"):
            inbox.put(json.loads(line))
    # If training was killed, nobody else will finish the run or end this process.
    inbox.put({"failed": True})
    time.sleep(patience)
    os._exit(1)


def main(name: str) -> None:
    def tell(text: str, is_warning: bool) -> None:
        with suppress(OSError):  # training was killed, and what it sent is still worth saving
            print(json.dumps([is_warning, text]), file=terminal, flush=True)

    # These reach the whole process group. Training saves first, and then says when to stop.
    for number in (signal.SIGINT, signal.SIGTERM, getattr(signal, "SIGHUP", signal.SIGTERM)):
        signal.signal(number, signal.SIG_IGN)
    terminal = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # whatever a library prints stays out of our channel
    sys.stdout = sys.stderr  # which can spell any character
    pipe = os.fdopen(os.dup(0), "rb")  # Python aborts if it exits while a thread reads sys.stdin itself
    job = Job(**json.loads(pipe.readline()))
    inbox: SimpleQueue[dict[str, Any]] = SimpleQueue()
    Thread(target=_receive, args=(pipe, inbox, job.finish_seconds), daemon=True).start()
    try:
        _upload(name, job, inbox, tell)
    except Exception as error:
        tell(f"{TITLES[name]} failed ({first_line(error)}). Training is not affected.", True)
        sys.exit(1)


if __name__ == "__main__":
    main(sys.argv[1])
