"""Times rlvr and its peers on the same work, one after another, each in a process of its own.

The exit status is 1 if a target is missed. docs/performance.md describes the method.
"""

import argparse
import os
import sys
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from statistics import fmean

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import torch
from rich.console import Console

from benchmarks import limits
from benchmarks.comparison import Line, against, at_most, isolated, memory_of, run_contender, speed_of, table_of
from benchmarks.workload import (
    GROUP_SIZE,
    MIXED_STEPS,
    Batch,
    Prompt,
    Timing,
    Work,
    batches_of,
    read_prompts,
    step_batches,
)
from rlvr.errors import UserError
from rlvr.hardware import pick_device, pick_dtype
from rlvr.models.folder import open_model

PEERS = ("generate", "book", "trl", "vllm")


class Benchmark:
    """Each public method is a row of the table. Peers warm themselves up; rlvr's first batch is its warm-up."""

    def __init__(self, work: Work, prompts: list[Prompt], peers: Sequence[str]) -> None:
        self._work, self._prompts, self._peers = work, prompts, peers
        self._spec, self._run = open_model(work.model).spec, cache(run_contender)
        self.limits = isolated(limits.measure, work)

    def step(self) -> Iterator[Line]:
        name, batches, ours = "Step, 4 x 8, all mixed", step_batches(self._prompts), self._our_steps()[:MIXED_STEPS]
        yield self._ours(name, ours, batches[1 : 1 + MIXED_STEPS], trains=True)
        if "trl" in self._peers:
            theirs = self._trl_step()
            yield against(name, "trl", theirs, ours, trains=True, target=2.6)
            yield at_most("  memory", ours[-1].peak_bytes / theirs[-1].peak_bytes, 0.6, "trl")
        if "book" in self._peers:  # it takes one rollout at a time, so one group shows its rate
            yield against(name, "book", self._run("book:train", self._work, (batches[1][:1],)), ours, trains=True)

    def sparse(self) -> Iterator[Line]:
        name, ours = "Step, 4 x 8, one in ten mixed", self._our_steps()[MIXED_STEPS:]
        yield self._ours(name, ours, step_batches(self._prompts)[1 + MIXED_STEPS :], trains=True)
        if "trl" in self._peers:
            yield against(name, "trl", self._trl_step(), ours, trains=True, target=6)

    def sample_8(self) -> Iterator[Line]:
        return self._sampling(1, 3, {"generate": 2, "book": 5, "vllm": None})

    def sample_64(self) -> Iterator[Line]:
        return self._sampling(8, 1, {"generate": 3, "vllm": None})

    def prompts(self) -> Iterator[Line]:
        """With short rollouts, to save time. The larger step is its run's first, and pays for the warm-up."""
        work = replace(self._work, new_tokens=16)
        few = self._run("ours:train", work, batches_of(self._prompts, 2, 3))[1:]
        (many,) = self._run("ours:train", work, batches_of(self._prompts, 20, 1))
        ratio = many.seconds / fmean(each.seconds for each in few)
        yield at_most("20 prompts a step against 2: time", ratio, 11, speed=speed_of([many], trains=True))
        yield at_most("  memory against its budget", many.peak_bytes / many.budget_bytes, 1, memory=memory_of([many]))

    def steps(self) -> Iterator[Line]:
        """The same prompt every time, since a longer one would rightly take more."""
        timings = self._run("ours:train", replace(self._work, new_tokens=8), batches_of(self._prompts, 1, 1) * 20)
        ratio = timings[19].peak_bytes / timings[1].peak_bytes
        yield at_most("20 steps against 2: memory", ratio, 1.03, memory=memory_of(timings))

    def _sampling(self, prompts: int, repeats: int, targets: dict[str, float | None]) -> Iterator[Line]:
        name, batches = f"Sampling, {prompts * GROUP_SIZE} rows", batches_of(self._prompts, prompts, 1 + repeats)
        ours = self._run("ours:sample", self._work, batches)[1:]
        yield self._ours(name, ours, batches[1:], trains=False)
        for peer in (each for each in targets if each in self._peers):
            theirs = self._run(f"{peer}:sample", self._work, batches[1:2])
            yield against(name, peer, theirs, ours, trains=False, target=targets[peer])

    def _ours(self, name: str, timings: Sequence[Timing], batches: Sequence[Batch], trains: bool) -> Line:
        floor = sum(self.limits.floor(self._spec, self._work, batch, trains) for batch in batches)
        share = floor / sum(each.seconds for each in timings)
        return Line(name, "rlvr", speed_of(timings, trains), memory_of(timings), f"{share:.0%}")

    def _our_steps(self) -> list[Timing]:
        return self._run("ours:train", self._work, step_batches(self._prompts))[1:]

    def _trl_step(self) -> list[Timing]:
        """It does the same arithmetic whichever groups are mixed, so one step serves both rows."""
        return self._run("trl:train", self._work, step_batches(self._prompts)[1:2])


def main() -> int:
    rows = ("step", "sparse", "sample-8", "sample-64", "prompts", "steps")
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a file of problems in a `question` column, such as GSM8K's")
    parser.add_argument("--rows", nargs="+", choices=rows, default=rows)
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=PEERS, help="give none to time rlvr alone")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--prompt-tokens", type=int, default=100)
    parser.add_argument("--new-tokens", type=int, default=64)
    parser.add_argument("--trl-micro-batch", type=int, choices=(1, 2, 4, 8, 16, 32), default=8, help="in rollouts")
    arguments = parser.parse_args()
    if min(arguments.prompt_tokens, arguments.new_tokens) < 2:
        parser.error("--prompt-tokens and --new-tokens must be at least 2.")
    os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"  # for the contenders
    absent = [each for each in ("trl", "vllm") if each in arguments.peers and find_spec(each) is None]
    try:
        dtype = str(pick_dtype("auto", pick_device(arguments.device))).removeprefix("torch.")
        work = Work(arguments.model, arguments.device, dtype, arguments.new_tokens, arguments.trl_micro_batch)
        prompts = read_prompts(arguments.data, work.model, arguments.prompt_tokens, 32)
    except UserError as error:
        parser.error(str(error))
    benchmark = Benchmark(work, prompts, [each for each in arguments.peers if each not in absent])
    lines = [line for row in arguments.rows for line in getattr(benchmark, row.replace("-", "_"))()]
    if work.device == "cuda":  # the targets are the CPU's
        lines = [replace(line, met=None) for line in lines]

    console = Console(width=None if sys.stdout.isatty() else 140, markup=False, highlight=False)
    console.print(table_of(f"{work.model} in {dtype}, {work.new_tokens} new tokens", lines))
    machine = torch.cuda.get_device_name() if work.device == "cuda" else f"{torch.get_num_threads()} CPU threads"
    ceilings = benchmark.limits
    console.print(f"{machine}: {ceilings.flops / 1e9:,.0f} GFLOP/s, {ceilings.bandwidth / 1e9:,.0f} GB/s")
    console.print(", ".join(f"{name} {version(name)}" for name in ("torch", "transformers", "trl") if find_spec(name)))
    if absent:
        console.print(f"Not installed, so not timed: {', '.join(absent)}")
    return int(any(line.met is False for line in lines))


if __name__ == "__main__":
    sys.exit(main())
