"""The task, and the clock and the evaluator that every contender shares."""

import time
from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, field, replace
from itertools import groupby, takewhile
from typing import Any

import torch

import rlvr
from rlvr.api import prepare
from rlvr.config import Config
from rlvr.data.presets import preset_splits

Row = dict[str, Any]  # a chat as `prompt`, and its `answer`
GROUP_SIZE = 8  # of the script, as in TRL
EVAL_BATCH = 50


@dataclass(frozen=True)
class Task:
    model: str
    train: list[Row]
    held_out: list[Row]
    new_tokens: int
    group_size: int = GROUP_SIZE

    def for_tuning(self) -> "Task":
        """A search is scored on problems taken from training, so that the race's play no part in its settings."""
        size = len(self.held_out)
        return replace(self, train=self.train[size:], held_out=self.train[:size])


@dataclass(frozen=True)
class Rules:
    accuracy: float  # that ends a run
    every: int  # rollouts between evaluations
    max_rollouts: int


@dataclass(frozen=True)
class Point:
    seconds: float
    rollouts: int
    accuracy: float


def skill_config(model: str | None, changes: Mapping[str, Any] | None = None) -> Config:
    return prepare("train", {"model": model, "settings": {"experiment": "skill", **(changes or {})}})[0]


def skill_task(model: str | None = None) -> Task:
    """The problems and the prompt of `experiment=skill`, as a script for TRL holds them."""
    config = skill_config(model)
    opening = [{"role": "system", "content": config.prompt.system}]
    for example in config.prompt.examples:
        opening += [{"role": "user", "content": example.problem}, {"role": "assistant", "content": example.response}]
    splits = preset_splits(config.data.name, config.data)
    train, held_out = (
        [
            {"prompt": [*opening, {"role": "user", "content": problem.text}], "answer": problem.reference}
            for problem in part
        ]
        for part in (splits.train, splits.dev)
    )
    return Task(config.model.name, train, held_out, config.rollout.max_new_tokens)


@torch.no_grad()
def greedy_responses(model: Any, tokenizer: Any, rows: Sequence[Row], new_tokens: int) -> list[str]:
    """From transformers' own `generate`. The tokens that all prompts start with are read once."""
    prompts = [tokenizer.apply_chat_template(row["prompt"], add_generation_prompt=True)["input_ids"] for row in rows]
    was_training, responses = model.training, {}
    model.eval()
    shared = [column[0] for column in takewhile(lambda column: len(set(column)) == 1, zip(*prompts, strict=False))]
    opening = model(torch.tensor([shared[:-1]]), use_cache=True).cache
    by_length = sorted(range(len(rows)), key=lambda index: len(prompts[index]))
    for _, alike in groupby(by_length, key=lambda index: len(prompts[index])):
        for batch in torch.tensor(list(alike)).split(EVAL_BATCH):
            ids, cache = torch.tensor([prompts[index] for index in batch]), deepcopy(opening)
            cache.batch_repeat_interleave(len(batch))
            written = model.generate(
                input_ids=ids,
                attention_mask=torch.ones_like(ids),
                cache=cache,
                use_cache=True,
                do_sample=False,
                max_new_tokens=new_tokens,
                eos_token_id=tokenizer.eos_token_id,
                pad_token_id=tokenizer.eos_token_id,
            )[:, ids.shape[1] :]
            responses |= zip(batch.tolist(), tokenizer.batch_decode(written, skip_special_tokens=True), strict=True)
    model.train(was_training)
    return [responses[index] for index in range(len(rows))]


def held_out_accuracy(model: Any, tokenizer: Any, task: Task) -> float:
    responses = greedy_responses(model, tokenizer, task.held_out, task.new_tokens)
    pairs = zip(responses, task.held_out, strict=True)
    return sum(rlvr.verify(response, row["answer"]).reward for response, row in pairs) / len(responses)


@dataclass
class Referee:
    """Its clock starts when it is made, and stands still while it evaluates."""

    rules: Rules
    evaluate: Callable[[], float]
    clock: Callable[[], float] = time.perf_counter
    points: list[Point] = field(default_factory=list)

    def __post_init__(self) -> None:
        self._began, self._rollouts = self.clock(), 0

    def after_step(self, rollouts: int) -> bool:
        """Whether the run is over."""
        before, self._rollouts = self._rollouts, self._rollouts + rollouts
        spent = self._rollouts >= self.rules.max_rollouts
        if not spent and self._rollouts // self.rules.every == before // self.rules.every:
            return False
        seconds = self.clock() - self._began
        self.points.append(point := Point(seconds, self._rollouts, self.evaluate()))
        print(f"{point.accuracy:.1%} after {point.seconds:.0f} s and {point.rollouts} rollouts", flush=True)
        self._began = self.clock() - seconds
        return spent or point.accuracy >= self.rules.accuracy
