"""Runs a contender in a process of its own, and sets its timings beside another's."""

import multiprocessing
import pkgutil
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stdout
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any

from rich.table import Table

from benchmarks.workload import GROUP_SIZE, Batch, Timing, Work


@dataclass(frozen=True)
class Line:
    work: str
    contender: str
    speed: str = ""
    memory: str = ""
    share: str = ""  # of the machine's limit
    ratio: str = ""
    target: str = ""
    met: bool | None = None


def against(
    name: str, peer: str, theirs: Sequence[Timing], ours: Sequence[Timing], trains: bool, target: float | None = None
) -> Line:
    ratio = _rate(ours) / _rate(theirs)
    speed = f"{ours[0].tokens / _rate(theirs):.1f} s" if trains else speed_of(theirs, trains)
    line = Line(name, peer, speed, memory_of(theirs), ratio=f"{ratio:.2f}x")
    return replace(line, target=f"at least {target}x", met=ratio >= target) if target else line


def at_most(name: str, ratio: float, target: float, contender: str = "rlvr", **figures: str) -> Line:
    return Line(name, contender, **figures, ratio=f"{ratio:.2f}x", target=f"at most {target}x", met=ratio <= target)


def _rate(timings: Sequence[Timing]) -> float:
    return sum(each.tokens for each in timings) / sum(each.seconds for each in timings)


def speed_of(timings: Sequence[Timing], trains: bool) -> str:
    return f"{fmean(each.seconds for each in timings):.1f} s" if trains else f"{_rate(timings):,.0f} tokens/s"


def memory_of(timings: Sequence[Timing]) -> str:
    return f"{timings[-1].peak_bytes / 1e9:.2f} GB"


def run_contender(contender: str, work: Work, batches: tuple[Batch, ...]) -> list[Timing]:
    print(f"Running {contender}, {len(batches)} x {len(batches[0])} prompts", file=sys.stderr, flush=True)
    timings = isolated(_contend, contender, work, batches)
    for timing, batch in zip(timings, batches, strict=True):
        if timing.tokens != len(batch) * GROUP_SIZE * work.new_tokens:
            raise RuntimeError(f"{contender} sampled {timing.tokens} tokens, so it did other work than the rest")
    return timings


def _contend(contender: str, work: Work, batches: tuple[Batch, ...]) -> list[Timing]:
    with redirect_stdout(sys.stderr):
        return pkgutil.resolve_name(f"benchmarks.contenders.{contender}")(work, batches)


def isolated(function: Callable[..., Any], *arguments: object) -> Any:
    """Forked from a server that has done the slow imports, and nothing else."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch._dynamo", "transformers.modeling_utils", "transformers.generation.utils"])
    with ProcessPoolExecutor(1, context) as pool:
        return pool.submit(function, *arguments).result()


def table_of(title: str, lines: Sequence[Line]) -> Table:
    table = Table("Work", "Contender", "Speed", "Peak memory", "Of the limit", "rlvr's ratio", "Target", title=title)
    for line in lines:
        verdict = "" if line.met is None else f"{line.target}: {'met' if line.met else 'MISSED'}"
        table.add_row(line.work, line.contender, line.speed, line.memory, line.share, line.ratio, verdict)
    return table
