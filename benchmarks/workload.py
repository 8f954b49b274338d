"""The work that every contender is given, and what it reports."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import cycle, islice
from pathlib import Path

import torch

from rlvr.data.files import read_rows
from rlvr.errors import UserError
from rlvr.hardware import peak_memory_gib
from rlvr.models.folder import open_model

TEMPERATURE, TOP_P, LEARNING_RATE = 0.8, 0.9, 3e-6
TEMPLATE = "Solve the problem step by step, and put the final answer in \\boxed{}.\n\nProblem: %s\n\nSolution:"


@dataclass(frozen=True)
class Work:
    model: str
    device: str
    dtype: str
    new_tokens: int  # of each turn
    group_size: int = 8
    may_stop: bool = False  # if not, the model loses its stop tokens, and every rollout has exactly `new_tokens`
    turns: int = 1
    observation: str = ""  # what the model reads between two turns
    lora_rank: int | None = None  # with alpha 32, on every linear layer but the head
    settings: Mapping[str, object] = field(default_factory=dict)  # of the contender's own

    def having(self, settings: Mapping[str, object]) -> "Work":
        return replace(self, settings={**self.settings, **settings})


@dataclass(frozen=True)
class Prompt:
    text: str
    length: int  # in tokens
    mixed: bool = False  # if so, every other rollout is rewarded; else none is


Batch = Sequence[Prompt]


@dataclass(frozen=True)
class Timing:
    """Of one batch."""

    seconds: float
    tokens: int  # sampled
    peak_bytes: int = 0  # since the process began
    budget_bytes: int = 0  # rlvr's own estimate of that
    passes: int = 0  # that rlvr spent on decoding


Report = Callable[[Timing], None]  # a contender calls it after each batch, and it returns at that contender's next turn


def peak_bytes(work: Work) -> int:
    return int(peak_memory_gib(torch.device(work.device)) * 2**30)


def read_prompts(path: Path, model: str, tokens: int) -> list[Prompt]:
    """The first problems whose prompts are within a tenth of `tokens`, so that peers lose little to padding."""
    tokenizer = open_model(model).tokenizer.backend
    texts = (TEMPLATE % row.cells["question"] for row in read_rows(path, ["question"], []) if "question" in row.cells)
    prompts = (Prompt(text, len(tokenizer.encode(text))) for text in texts)
    suitable = list(islice((prompt for prompt in prompts if abs(prompt.length - tokens) <= tokens / 10), 32))
    if not suitable:
        raise UserError(f"{path} has no question that makes a prompt of about {tokens} tokens. Change --prompt-tokens.")
    return suitable


def batches_of(prompts: Sequence[Prompt], size: int, mixed: Sequence[int]) -> list[Batch]:
    """A batch of `size` prompts for each entry of `mixed`, which says how many of its groups are mixed."""
    dealt = cycle(prompts)
    return [[replace(next(dealt), mixed=place < count) for place in range(size)] for count in mixed]
