"""Times the transformers back end and LoRA against TRL on the CPU, and sets the memory plan beside what is measured.

The exit status is 1 if a target is missed. docs/models.md describes the method.
"""

import argparse
import sys
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from rich.console import Console

from benchmarks.comparison import Line, against, at_most, memory_of, run_contender, speed_of, table_of
from benchmarks.workload import MIXED_STEPS, Prompt, Timing, Work, batches_of, read_prompts, step_batches

GPT2 = Work("openai-community/gpt2", "cpu", "float32", new_tokens=64, trl_micro_batch=8)
LARGER = replace(GPT2, model="HuggingFaceTB/SmolLM2-360M-Instruct")
SMALL = replace(GPT2, model="HuggingFaceTB/SmolLM2-135M-Instruct", new_tokens=8)


def transformers(data: Path) -> Iterator[Line]:
    batches = step_batches(_prompts(data, GPT2))
    ours, theirs = run_contender("ours:train", GPT2, batches)[1:], run_contender("trl:train", GPT2, batches[1:2])
    for name, own, target in (("all mixed", ours[:MIXED_STEPS], 1.5), ("one in ten mixed", ours[MIXED_STEPS:], 3)):
        yield Line(f"GPT-2, 4 x 8, {name}", "rlvr", speed_of(own, trains=True), memory_of(own))
        yield against("", "trl", theirs, own, trains=True, target=target)
    yield _plan("  plan", ours)


def lora(data: Path) -> Iterator[Line]:
    """One group a step, which is the default. A step after the first has the optimiser's moments."""
    batches, adapted = batches_of(_prompts(data, LARGER), 1, 2), replace(LARGER, lora_rank=16)
    full, ours = (run_contender("ours:train", work, batches)[1:] for work in (LARGER, adapted))
    yield Line("SmolLM2-360M, 1 x 8, in full", "rlvr", speed_of(full, trains=True), memory_of(full))
    yield _plan("  plan", full)
    yield Line("SmolLM2-360M, 1 x 8, LoRA", "rlvr", speed_of(ours, trains=True), memory_of(ours))
    yield against("", "trl", run_contender("trl:train", adapted, batches[1:]), ours, trains=True, target=3)
    yield at_most("  memory against training in full", ours[-1].peak_bytes / full[-1].peak_bytes, 0.6)
    yield _plan("  plan", ours)


def small_cards(data: Path) -> Iterator[Line]:
    """With short rollouts, since a CPU is slow at these."""
    settings = {
        "nf4": replace(SMALL, lora_rank=16, overrides=("model.quantize=nf4",)),
        "8bit": replace(SMALL, overrides=("optim.state=8bit",)),
        "float16": replace(SMALL, dtype="float16"),
    }
    batches = batches_of(read_prompts(data, SMALL.model, 60, 2), 1, 2)
    for name, work in settings.items():
        yield _plan(f"SmolLM2-135M, {name}: plan", run_contender("ours:train", work, batches))


def _prompts(data: Path, work: Work) -> list[Prompt]:
    return read_prompts(data, work.model, 100, 32)


def _plan(name: str, timings: Sequence[Timing]) -> Line:
    ratio = timings[-1].budget_bytes / timings[-1].peak_bytes
    return Line(name, "rlvr", "", memory_of(timings), "", f"{ratio:.2f}x", "within 15%", abs(ratio - 1) <= 0.15)


def main() -> int:
    rows = {"transformers": transformers, "lora": lora, "small-cards": small_cards}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a file of problems in a `question` column, such as GSM8K's")
    parser.add_argument("--rows", nargs="+", choices=rows, default=rows)
    arguments, lines = parser.parse_args(), []
    for row in arguments.rows:
        own = list(rows[row](arguments.data))
        Console(width=140, markup=False, highlight=False).print(table_of(row, own))
        lines += own
    return int(any(line.met is False for line in lines))


if __name__ == "__main__":
    sys.exit(main())
