"""Runs contenders in processes of their own, lets them take turns, and sets their timings side by side."""

import multiprocessing
import pkgutil
import sys
import tempfile
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass
from multiprocessing.connection import Connection
from statistics import median
from typing import TextIO

from rich.console import Console
from rich.table import Table
from tqdm import tqdm

from benchmarks.workload import Batch, Timing, Work


@dataclass(frozen=True)
class Line:
    work: str
    ours: str = ""
    theirs: str = ""
    ratio: float | None = None
    share: float | None = None  # of the machine's limit
    target: str = ""
    met: bool | None = None


def at_least(name: str, ours: str, theirs: str, ratio: float, target: float) -> Line:
    return Line(name, ours, theirs, ratio, target=f"at least {target}x", met=ratio >= target)


def at_most(name: str, ours: str, theirs: str, ratio: float, target: float) -> Line:
    return Line(name, ours, theirs, ratio, target=f"at most {target}x", met=ratio <= target)


def seconds_of(timings: Sequence[Timing]) -> float:
    return median(timing.seconds for timing in timings)


def ratios_of(slower: Sequence[Timing], faster: Sequence[Timing]) -> list[float]:
    """Round by round, since the machine's speed differs least between neighbours."""
    return [one.seconds / other.seconds for one, other in zip(slower, faster, strict=True)]


def memory_of(timings: Sequence[Timing]) -> str:
    return f"{timings[-1].peak_bytes / 1e9:.2f} GB"


def show(title: str, lines: Sequence[Line], file: TextIO) -> None:
    table = Table("Work", "rlvr", "Against", "Ratio", "Of the limit", "Target", title=title)
    for line in lines:
        ratio, share = f"{line.ratio:.2f}x" if line.ratio else "", f"{line.share:.0%}" if line.share else ""
        verdict = "" if line.met is None else f"{line.target}: {'met' if line.met else 'MISSED'}"
        table.add_row(line.work, line.ours, line.theirs, ratio, share, verdict)
    Console(file=file, width=None if file.isatty() else 170, markup=False, highlight=False).print(table)


class Contender:
    """It sleeps between its turns, with its model loaded."""

    def __init__(self, name: str, work: Work, batches: Sequence[Batch], connection: Connection) -> None:
        self._name, self._work, self._batches, self._connection = name, work, batches, connection
        self.timings: list[Timing] = []

    def take_turn(self) -> Timing:
        """Its next batch."""
        work, batch = self._work, self._batches[len(self.timings)]
        self._connection.send(None)
        try:
            timing = self._connection.recv()
        except EOFError:
            raise RuntimeError(f"{self._name} failed; its own error is above") from None
        if not work.may_stop and timing.tokens != len(batch) * work.group_size * work.new_tokens * work.turns:
            raise RuntimeError(f"{self._name} sampled {timing.tokens} tokens, so it did other work than the rest")
        self.timings.append(timing)
        return timing


@contextmanager
def contender(name: str, work: Work, batches: Sequence[Batch]) -> Iterator[Contender]:
    """`name` is a function in `contenders/`. It is forked from a server that has done the slow imports and no more."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch._dynamo", "transformers.modeling_utils", "transformers.generation.utils"])
    ours, theirs = context.Pipe()
    with tempfile.TemporaryDirectory() as scratch:
        process = context.Process(target=_contend, args=(name, work, batches, theirs, scratch))
        process.start()
        theirs.close()
        try:
            yield Contender(name, work, batches, ours)
        finally:  # before it can save a model
            process.kill()
            process.join()


def take_turns(contenders: Sequence[Contender]) -> None:
    """One round. Every other one runs backwards, so that a drift of the machine's speed favours none."""
    for own in contenders[:: -1 if len(contenders[0].timings) % 2 else 1]:
        own.take_turn()


def run_alone(name: str, work: Work, batches: Sequence[Batch]) -> list[Timing]:
    with contender(name, work, batches) as own:
        return [own.take_turn() for _ in batches]


def _contend(name: str, work: Work, batches: Sequence[Batch], connection: Connection, scratch: str) -> None:
    def report(timing: Timing) -> None:
        connection.send(timing)
        connection.recv()

    tempfile.tempdir = scratch  # which the parent removes
    tqdm.set_lock(threading.RLock())  # its own would outlive the process
    connection.recv()
    with redirect_stdout(sys.stderr):
        pkgutil.resolve_name(f"benchmarks.contenders.{name}")(work, batches, report)
