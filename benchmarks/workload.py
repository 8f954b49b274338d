"""The work that every contender is given, and how it is timed."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import cycle, islice
from pathlib import Path

import torch

from rlvr.data.files import read_rows
from rlvr.errors import UserError
from rlvr.hardware import peak_memory_gib
from rlvr.models.folder import open_model

GROUP_SIZE, TEMPERATURE, TOP_P, LEARNING_RATE = 8, 0.8, 0.9, 3e-6
STEP_PROMPTS, MIXED_STEPS, SPARSE_STEPS = 4, 2, 5
TEMPLATE = "Solve the problem step by step, and put the final answer in \\boxed{}.\n\nProblem: %s\n\nSolution:"


@dataclass(frozen=True)
class Work:
    model: str
    device: str
    dtype: str
    new_tokens: int  # exactly: no rollout may stop early
    trl_micro_batch: int
    lora_rank: int | None = None  # with alpha 32, on every linear layer but the head
    overrides: tuple[str, ...] = ()  # for rlvr alone


@dataclass(frozen=True)
class Prompt:
    text: str
    ids: tuple[int, ...]
    mixed: bool = True  # if so, every other rollout is rewarded; else none is


Batch = Sequence[Prompt]


@dataclass(frozen=True)
class Timing:
    """Of one batch."""

    seconds: float
    tokens: int  # sampled
    peak_bytes: int  # since the process began
    budget_bytes: int | None = None  # rlvr's own estimate of that


def timed(work: Work, batches: Sequence[Batch], run: Callable[[Work, Batch], int]) -> list[Timing]:
    """`run` returns how many tokens it sampled. It is warmed up with two tokens of one group."""

    def timing(batch: Batch) -> Timing:
        began = clock(work)
        tokens = run(work, batch)
        return Timing(clock(work) - began, tokens, peak_bytes(work))

    run(replace(work, new_tokens=2), batches[0][:1])
    return [timing(batch) for batch in batches]


def clock(work: Work) -> float:
    if work.device == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def peak_bytes(work: Work) -> int:
    return int(peak_memory_gib(torch.device(work.device)) * 2**30)


def reward(mixed: bool, rollout: int) -> float:
    return float(mixed and rollout % 2)


def read_prompts(path: Path, model: str, tokens: int, count: int) -> list[Prompt]:
    """The first problems whose prompts are within a tenth of `tokens`, so that peers lose little to padding."""
    tokenizer = open_model(model).tokenizer.backend
    texts = (TEMPLATE % row.cells["question"] for row in read_rows(path, ["question"], []) if "question" in row.cells)
    prompts = (Prompt(text, tuple(tokenizer.encode(text))) for text in texts)
    suitable = list(islice((each for each in prompts if abs(len(each.ids) - tokens) <= tokens / 10), count))
    if not suitable:
        raise UserError(f"{path} has no question that makes a prompt of about {tokens} tokens. Change --prompt-tokens.")
    return list(islice(cycle(suitable), count))


def step_batches(prompts: Sequence[Prompt]) -> tuple[Batch, ...]:
    """The warm-up, steps whose groups are all mixed, and steps with two mixed groups in twenty."""
    last = (1 + MIXED_STEPS) * STEP_PROMPTS
    mixed = {*range(STEP_PROMPTS - 1, last), last, last + 10}
    return batches_of(prompts, STEP_PROMPTS, 1 + MIXED_STEPS + SPARSE_STEPS, mixed.__contains__)


def batches_of(
    prompts: Sequence[Prompt], size: int, count: int, mixed: Callable[[int], bool] = lambda _: True
) -> tuple[Batch, ...]:
    taken = [replace(each, mixed=mixed(index)) for index, each in enumerate(prompts[: size * count])]
    return tuple(tuple(taken[start : start + size]) for start in range(0, len(taken), size))
