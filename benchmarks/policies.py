"""Times the transformers back end and LoRA against TRL on the CPU, and sets the memory plan beside what is measured.

The exit status is 1 if a target is missed. docs/models.md describes the method.
"""

import argparse
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from benchmarks.comparison import Line, at_least, at_most, memory_of, run_alone, seconds_of, show
from benchmarks.steps import ALL_MIXED, ONE_IN_TEN, Steps, time_steps
from benchmarks.workload import Timing, Work, batches_of, read_prompts

GPT2 = Work("openai-community/gpt2", "cpu", "float32", new_tokens=64)
LARGER = replace(GPT2, model="HuggingFaceTB/SmolLM2-360M-Instruct")
SMALL = replace(GPT2, model="HuggingFaceTB/SmolLM2-135M-Instruct", new_tokens=8)


def transformers(data: Path) -> Iterator[Line]:
    steps = time_steps(GPT2, read_prompts(data, GPT2.model, 100), 4, [*ALL_MIXED, *ONE_IN_TEN], rounds=1)
    yield _against_trl("GPT-2, 4 x 8, all mixed", steps, ALL_MIXED, 1.5)
    yield _against_trl("GPT-2, 4 x 8, one in ten mixed", steps, ONE_IN_TEN, 3)
    yield _plan("  plan", steps.ours)


def lora(data: Path) -> Iterator[Line]:
    """One group a step, which is the default. A step after the first has the optimiser's moments."""
    prompts = read_prompts(data, LARGER.model, 100)
    full = run_alone("ours:train", LARGER, batches_of(prompts, 1, [1, 1]))[1:]
    yield Line("SmolLM2-360M, 1 x 8, in full", f"{seconds_of(full):.1f} s")
    yield _plan("  plan", full)
    steps = time_steps(replace(LARGER, lora_rank=16), prompts, 1, [1], rounds=1)
    yield _against_trl("SmolLM2-360M, 1 x 8, LoRA", steps, {1: 1.0}, 3)
    ratio = steps.ours[-1].peak_bytes / full[-1].peak_bytes
    yield at_most("  its peak memory", memory_of(steps.ours), f"in full: {memory_of(full)}", ratio, 0.6)
    yield _plan("  plan", steps.ours)


def small_cards(data: Path) -> Iterator[Line]:
    """With short rollouts, since a CPU is slow at these."""
    settings = {
        "nf4": replace(SMALL, lora_rank=16).having({"model.quantize": "nf4"}),
        "8bit": SMALL.having({"optim.state": "8bit"}),
        "float16": replace(SMALL, dtype="float16"),
    }
    batches = batches_of(read_prompts(data, SMALL.model, 60), 1, [1, 1])
    for name, work in settings.items():
        yield _plan(f"SmolLM2-135M, {name}: plan", run_alone("ours:train", work, batches))


def scaling(data: Path) -> Iterator[Line]:
    """The larger step is its run's first, and pays for the warm-up. The 20 steps have one prompt between them."""
    prompts, work = read_prompts(data, SMALL.model, 100), replace(SMALL, new_tokens=16)
    few = seconds_of(run_alone("ours:train", work, batches_of(prompts, 2, [2] * 3))[1:])
    (many,) = run_alone("ours:train", work, batches_of(prompts, 20, [20]))
    yield at_most("20 prompts a step", f"{many.seconds:.1f} s", f"2 prompts: {few:.1f} s", many.seconds / few, 11)
    planned = f"planned: {many.budget_bytes / 1e9:.2f} GB"
    yield at_most("  its peak memory", memory_of([many]), planned, many.peak_bytes / many.budget_bytes, 1)
    steps = run_alone("ours:train", SMALL, batches_of(prompts[:1], 1, [1] * 20))
    ratio = steps[-1].peak_bytes / steps[1].peak_bytes
    yield at_most("Peak memory after 20 steps", memory_of(steps), f"after 2: {memory_of(steps[:2])}", ratio, 1.03)


def _against_trl(name: str, steps: Steps, mixture: Mapping[int, float], target: float) -> Line:
    ours, theirs = steps.our_seconds(mixture), steps.their_seconds
    peer = f"TRL, micro-batches of {steps.micro_batch}: {theirs:.1f} s"
    return at_least(name, f"{ours:.1f} s", peer, theirs / ours, target)


def _plan(name: str, timings: Sequence[Timing]) -> Line:
    planned, ratio = timings[-1].budget_bytes, timings[-1].budget_bytes / timings[-1].peak_bytes
    line = Line(name, f"{planned / 1e9:.2f} GB", f"measured: {memory_of(timings)}", ratio)
    return replace(line, target="within 15%", met=abs(ratio - 1) <= 0.15)


def main() -> int:
    rows = {"transformers": transformers, "lora": lora, "small-cards": small_cards, "scaling": scaling}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a file of problems in a `question` column, such as GSM8K's")
    parser.add_argument("--rows", nargs="+", choices=rows, default=rows)
    arguments, lines = parser.parse_args(), []
    for row in arguments.rows:
        own = list(rows[row](arguments.data))
        show(row, own, sys.stdout)
        lines += own
    return int(any(line.met is False for line in lines))


if __name__ == "__main__":
    sys.exit(main())
