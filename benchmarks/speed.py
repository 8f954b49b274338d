"""Times rlvr against llama.cpp, TRL and itself. The contenders of a row take turns, each in a process of its own.

The exit status is 1 if a target is missed. docs/performance.md describes the method.
"""

import argparse
import os
import shutil
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import cached_property
from importlib.metadata import version
from importlib.util import find_spec
from math import sqrt
from pathlib import Path
from statistics import median, stdev

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import torch

from benchmarks.comparison import (
    Contender,
    Line,
    at_least,
    at_most,
    contender,
    memory_of,
    ratios_of,
    seconds_of,
    show,
    take_turns,
)
from benchmarks.steps import ALL_MIXED, ONE_IN_TEN, Steps, time_steps
from benchmarks.workload import Batch, Prompt, Work, batches_of, read_prompts
from rlvr.doctor.limits import Floor, Limits, measure_limits
from rlvr.errors import UserError
from rlvr.hardware import pick_device, pick_dtype
from rlvr.models.folder import open_model

ROWS = "sample-8", "sample-64", "step", "sparse", "drafts", "auto", "episode"
NEAR_LIMIT, AUTO_COST = 0.9, 1.03


class Benchmark:
    """Each public method is one of `ROWS`."""

    def __init__(self, work: Work, prompts: list[Prompt], options: argparse.Namespace, gguf: Path) -> None:
        self._work, self._prompts, self._options, self._gguf = work, prompts, options, gguf
        self.measured: list[Limits] = []

    def sample_8(self) -> Iterator[Line]:
        yield self._against_llama(8, rounds=5, target=1.3, or_limit=False)

    def sample_64(self) -> Iterator[Line]:
        yield self._against_llama(64, rounds=3, target=1.6, or_limit=True)

    def step(self) -> Iterator[Line]:
        yield self._against_trl("Step of 4 x 8, all mixed", ALL_MIXED, 4.5)
        steps, _ = self._steps
        if steps.theirs:
            ratio = steps.ours[-1].peak_bytes / steps.theirs[-1].peak_bytes
            line = at_most("  its peak memory", memory_of(steps.ours), f"TRL: {memory_of(steps.theirs)}", ratio, 0.6)
            # TRL's memory follows its micro-batch, and the target is for one of a whole group.
            yield line if steps.micro_batch >= 8 else replace(line, met=None, target="")

    def sparse(self) -> Iterator[Line]:
        yield self._against_trl("Step of 4 x 8, one in ten mixed", ONE_IN_TEN, 11)

    def drafts(self) -> Iterator[Line]:
        none, three = (sum(timing.passes for timing in self._answers[drafts].timings) for drafts in (0, 3))
        yield at_least("Passes for answers, 3 drafts", f"{three}", f"no drafts: {none}", none / three, 1.4)

    def auto(self) -> Iterator[Line]:
        yield _against_no_drafts("answers", self._answers["auto"], self._answers[0])
        work, tokens = self._work, self._work.new_tokens
        hot = work.having({"rollout.temperature": 3.0, "rollout.top_p": 1.0})
        yield self._where_drafts_lose("random text", replace(hot, new_tokens=tokens // 2), 1)
        yield self._where_drafts_lose("16 rows", replace(work, group_size=16, new_tokens=tokens // 2), 1)
        yield self._where_drafts_lose("64 rows", replace(work, group_size=64, new_tokens=tokens // 4), 1)
        yield self._where_drafts_lose("4 new tokens", replace(work, new_tokens=4), 2)

    def episode(self) -> Iterator[Line]:
        """Observations outweigh actions, as a tool's replies do."""
        tokenizer, tokens = open_model(self._work.model).tokenizer, self._work.new_tokens
        observation = tokenizer.decode(tokenizer.encode_text(self._prompts[-1].text)[-tokens:])
        work = replace(self._work, group_size=4, new_tokens=tokens // 8, observation=observation)
        batches = self._batches(1, 3)
        with (
            contender("ours:sample", replace(work, turns=12), batches) as long,
            contender("ours:sample", replace(work, turns=3), batches) as short,
        ):
            for _ in batches:
                take_turns([long, short])
        ours, theirs = f"{seconds_of(long.timings):.2f} s", f"3 turns: {seconds_of(short.timings):.2f} s"
        yield at_most("Episodes of 12 turns", ours, theirs, median(ratios_of(long.timings, short.timings)), 6.5)

    def _against_llama(self, rows: int, rounds: int, target: float, or_limit: bool) -> Line:
        work, binary = replace(self._work, group_size=rows), self._options.llama
        batches = [self._prompts[:1]] * rounds * self._options.repeat
        with ExitStack() as stack:
            ours = stack.enter_context(contender("ours:sample", work.having({"rollout.speculate": 0}), batches))
            peers = {}
            for flash in ("off", "on") if binary else ():
                own = work.having({"binary": binary, "gguf": self._model_file, "flash": flash})
                peers[flash] = stack.enter_context(contender("llama:sample", own, batches))
            limits, both = [], list(peers.values())
            for _ in batches:
                take_turns([*both[:1], ours, *both[1:]])
                limits.append(self._measure())
        floor = self._floor(work, limits).sampling([self._prompts[0].length])
        tokens, seconds = rows * work.new_tokens, seconds_of(ours.timings)
        line = Line(f"Sampling {rows} rows", f"{tokens / seconds:,.0f} tokens/s", share=floor / seconds)
        if peers:
            ratio, flash = min((median(ratios_of(peer.timings, ours.timings)), flash) for flash, peer in peers.items())
            theirs = f"llama.cpp -fa {flash}: {tokens / seconds_of(peers[flash].timings):,.0f} tokens/s"
            line = _judged(replace(line, theirs=theirs, ratio=ratio), target, or_limit)
        return line

    def _against_trl(self, name: str, mixture: Mapping[int, float], target: float) -> Line:
        steps, floor = self._steps
        floors = [
            floor.sampling([prompt.length for prompt in batch])
            + floor.update([prompt.length for prompt in batch if prompt.mixed])
            for batch in steps.batches
        ]
        seconds = steps.our_seconds(mixture)
        line = Line(name, f"{seconds:.2f} s", share=steps.mean(floors, mixture) / seconds)
        if steps.theirs:
            theirs = f"TRL, micro-batches of {steps.micro_batch}: {steps.their_seconds:.1f} s"
            line = _judged(replace(line, theirs=theirs, ratio=steps.their_seconds / seconds), target, or_limit=True)
        return line

    def _where_drafts_lose(self, name: str, work: Work, groups: int) -> Line:
        """A margin of 3% is within the machine's noise, so rounds go on until the verdict is clear or time is up."""
        batches = self._batches(groups, 20)
        with (
            contender("ours:sample", work.having({"rollout.speculate": "auto"}), batches) as auto,
            contender("ours:sample", work.having({"rollout.speculate": 0}), batches) as none,
        ):
            for done in range(1, len(batches) + 1):
                take_turns([auto, none])
                ratios = ratios_of(auto.timings, none.timings)
                late = sum(timing.seconds for timing in none.timings) > 15 * self._options.repeat
                if done >= 5 and (late or abs(median(ratios) - AUTO_COST) > 3 * stdev(ratios) / sqrt(done)):
                    break
        return _against_no_drafts(name, auto, none)

    @cached_property
    def _steps(self) -> tuple[Steps, Floor]:
        options, before = self._options, self._measure()
        mixed = [*(ALL_MIXED if "step" in options.rows else ()), *(ONE_IN_TEN if "sparse" in options.rows else ())]
        steps = time_steps(self._work, self._prompts, 4, mixed, options.repeat * options.trl, options.trl_micro_batch)
        return steps, self._floor(self._work, [before, self._measure()])

    @cached_property
    def _answers(self) -> dict[int | str, Contender]:
        """By rollout.speculate: the instruct model answers one problem at a time, and stops where it will."""
        options, batches = self._options, self._batches(1, 4)
        work = replace(self._work, model=options.instruct, new_tokens=4 * self._work.new_tokens, may_stop=True)
        wanted = [*["auto"] * ("auto" in options.rows), 0, *[3] * ("drafts" in options.rows)]
        with ExitStack() as stack:
            contenders = [
                stack.enter_context(contender("ours:sample", work.having({"rollout.speculate": drafts}), batches))
                for drafts in wanted
            ]
            for _ in batches:
                take_turns(contenders)
        return dict(zip(wanted, contenders, strict=True))

    @cached_property
    def _model_file(self) -> Path:
        from benchmarks.contenders.llama import write_gguf

        write_gguf(self._work.model, self._gguf)
        return self._gguf

    def _batches(self, groups: int, rounds: int) -> list[Batch]:
        return batches_of(self._prompts, groups, [0] * rounds * self._options.repeat)

    def _measure(self) -> Limits:
        self.measured.append(measure_limits(pick_device(self._work.device), getattr(torch, self._work.dtype)))
        return self.measured[-1]

    def _floor(self, work: Work, limits: Sequence[Limits]) -> Floor:
        spec, dtype = open_model(work.model).spec, getattr(torch, work.dtype)
        return Floor(_typical(limits), spec, dtype, work.group_size, work.new_tokens)


def _typical(limits: Sequence[Limits]) -> Limits:
    return Limits(median(own.flops for own in limits), median(own.bandwidth for own in limits))


def _judged(line: Line, target: float, or_limit: bool) -> Line:
    met = line.ratio >= target or (or_limit and line.share >= NEAR_LIMIT)
    return replace(line, target=f"at least {target}x" + f", or {NEAR_LIMIT:.0%}" * or_limit, met=met)


def _against_no_drafts(name: str, auto: Contender, none: Contender) -> Line:
    ours, theirs = (
        f"{seconds_of(own.timings):.2f} s, {median(timing.passes for timing in own.timings):.0f} passes"
        for own in (auto, none)
    )
    ratios = ratios_of(auto.timings, none.timings)
    return at_most(f"auto on {name}, {len(ratios)} rounds", ours, f"no drafts: {theirs}", median(ratios), AUTO_COST)


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("data", type=Path, help="a file of problems in a `question` column, such as GSM8K's")
    add("--rows", nargs="+", choices=ROWS, default=ROWS)
    add("--llama", metavar="PATH", help="llama.cpp's llama-batched-bench; without it, rlvr samples alone")
    add("--no-trl", dest="trl", action="store_false", help="time rlvr's steps alone")
    add("--trl-micro-batch", type=int, choices=(1, 2, 4, 8, 16, 32), help="in rollouts (default: the fastest)")
    add("--repeat", type=int, default=1, metavar="N", help="take N times as many rounds")
    add("--model", default="HuggingFaceTB/SmolLM2-135M")
    add("--instruct", default="HuggingFaceTB/SmolLM2-135M-Instruct", metavar="MODEL", help="whose answers are drafted")
    add("--device", choices=("cpu", "cuda"), default="cpu")
    add("--prompt-tokens", type=int, default=100)
    add("--new-tokens", type=int, default=64)
    options, began = parser.parse_args(arguments), time.monotonic()
    if options.new_tokens < 8 or min(options.prompt_tokens, options.repeat) < 1:
        parser.error("--new-tokens must be at least 8, and --prompt-tokens and --repeat at least 1.")
    if options.llama and not (shutil.which(options.llama) and find_spec("gguf") and options.device == "cpu"):
        parser.error("--llama needs the path of a program, the gguf package from '.[benchmark]', and --device cpu.")
    if options.trl and {"step", "sparse"} & {*options.rows} and not find_spec("trl"):
        parser.error("TRL is not installed. Install '.[benchmark]', or add --no-trl.")
    os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"  # for the contenders
    try:
        dtype = str(pick_dtype("auto", pick_device(options.device))).removeprefix("torch.")
        work = Work(options.model, options.device, dtype, options.new_tokens)
        if objection := open_model(work.model).objection:
            raise UserError(f"{work.model} {objection}. benchmarks/policies.py times the transformers back end.")
        prompts = read_prompts(options.data, work.model, options.prompt_tokens)
    except UserError as error:
        parser.error(str(error))

    lines: list[Line] = []
    with tempfile.TemporaryDirectory() as scratch:
        benchmark = Benchmark(work, prompts, options, Path(scratch, "model.gguf"))
        for row in options.rows:
            own = list(getattr(benchmark, row.replace("-", "_"))())
            lines += own if work.device == "cpu" else [replace(line, met=None) for line in own]  # the CPU's targets
            show(f"{row}, after {time.monotonic() - began:.0f} s", lines[-len(own) :], sys.stderr)

    show(f"{work.model} in {dtype}, {work.new_tokens} new tokens", lines, sys.stdout)
    threads = f"{torch.get_num_threads()} CPU threads with {torch.backends.cpu.get_cpu_capability()}"
    print(torch.cuda.get_device_name() if work.device == "cuda" else threads, end="")
    print(f", measured at {_typical(benchmark.measured)}" if benchmark.measured else "")
    print(", ".join(f"{name} {version(name)}" for name in ("torch", "transformers", "trl") if find_spec(name)))
    if options.llama:
        print("rlvr's time includes drawing the tokens, and llama.cpp's does not.")
    return int(any(line.met is False for line in lines))


if __name__ == "__main__":
    sys.exit(main())
