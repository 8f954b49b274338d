"""Problems that are made and not read. No setting of `seed` changes them."""

import operator
import random
from collections.abc import Iterable, Iterator, Mapping
from itertools import count, zip_longest
from typing import Any

from rlvr.config.inputs import DataConfig
from rlvr.console import say
from rlvr.data.problems import identity
from rlvr.errors import UserError, excerpt
from rlvr.rewards.reasoning.process import Failed, Worker
from rlvr.types import Problem

DEV_SIZE = 100  # of a task, unless it has fewer for training
HELD_OUT = 5  # one in this many
PATIENCE = 300  # draws in a row that give nothing new
_BATCH, _BATCH_SECONDS = 25, 600
_LARGEST_TRAIN_SIZE, _LARGEST_DEV_SIZE = 1000, 200

Parts = tuple[list[Problem], list[Problem], list[Problem]]  # for training, for development, and sealed


def arithmetic_problems() -> tuple[list[Problem], list[Problem]]:
    """Sums of two numbers from 1 to 19. A quarter is held out, `a + b` always together with `b + a`."""

    def problem(a: int, b: int) -> Problem:
        text = f"{a} + {b}"
        return Problem(text, str(a + b), {"problem": text, "answer": str(a + b)}, f"arithmetic, {text}")

    # 3 + 4 is the worked example of prompt=worked_sum.
    pairs = [(a, b) for a in range(1, 20) for b in range(a, 20) if (a, b) != (3, 4)]
    pairs.sort(key=lambda pair: identity(problem(*pair).text))
    dev, train = (
        [problem(*order) for a, b in part for order in sorted({(a, b), (b, a)})]
        for part in (pairs[: len(pairs) // 4], pairs[len(pairs) // 4 :])
    )
    return train, dev


def largest_problems() -> tuple[list[Problem], list[Problem]]:
    """Which of four numbers is the largest? No two problems have the same numbers, in any order.

    The largest stands in each place equally often, so a model that always picks one place gets exactly a quarter right.
    """
    stream, problems = random.Random(0), list[Problem]()
    seen = {frozenset((42, 51, 35, 40))}  # the worked example of prompt=worked_largest
    while len(problems) < _LARGEST_DEV_SIZE + _LARGEST_TRAIN_SIZE:
        numbers = stream.sample(range(10, 100), 4)
        if numbers[len(problems) % len(numbers)] == max(numbers) and frozenset(numbers) not in seen:
            seen.add(frozenset(numbers))
            text, answer = f"Which is the largest: {', '.join(map(str, numbers))}?", str(max(numbers))
            problems.append(Problem(text, answer, {"problem": text, "answer": answer}, f"largest, {len(problems)}"))
    return problems[_LARGEST_DEV_SIZE:], problems[:_LARGEST_DEV_SIZE]


def reasoning_problems(config: DataConfig) -> Parts:
    worker = Worker()
    if not config.tasks:
        raise UserError("data=reasoning_gym needs the tasks' names, as in 'data.tasks=[chain_sum,leg_counting]'.")
    options = {task: config.task_kwargs.get(task, {}) for task in config.tasks}
    parts = []
    try:
        for task in options:
            if cause := worker.call("objection", task, options[task], seconds=_BATCH_SECONDS):
                raise UserError(f"data.tasks names {excerpt(task)}, but {cause}.")
        for task in options:
            parts.append(_parted(task, _drawn(worker, task, options[task]), config))
    except Failed as error:
        raise UserError(
            f"reasoning-gym could not make problems of {task}: {error}. Check its installation and data.task_kwargs."
        ) from error
    # A problem of each task in turn, so that the first few, which `eval.limit` keeps, are of them all.
    train, dev, sealed = (
        [problem for turn in zip_longest(*(part[side] for part in parts)) for problem in turn if problem]
        for side in range(3)
    )
    return train, dev, sealed


def countdown_problems(config: DataConfig) -> Parts:
    return _parted("countdown", _puzzles(), config)


def _parted(task: str, draws: Iterable[Problem], config: DataConfig) -> Parts:
    """A problem's text alone decides its side, so no other size, difficulty or mix trains on a held-out one."""
    wanted = config.size, (config.dev_size or min(config.size, DEV_SIZE)) + config.sealed_size
    parts, idle = (dict[str, Problem](), dict[str, Problem]()), 0
    for problem in draws:
        key = identity(problem.text)
        side, idle = int(int(key, 16) % HELD_OUT == 0), idle + 1
        if key not in parts[side] and len(parts[side]) < wanted[side]:
            parts[side][key], idle = problem, 0
        if idle > PATIENCE or tuple(map(len, parts)) == wanted:
            break
    found = f"{len(parts[0])} distinct problems for training and {len(parts[1])} to hold out"
    if not parts[0] or len(parts[1]) <= config.sealed_size:
        raise UserError(f"{task} gives only {found}. Widen its options in data.task_kwargs.")
    if idle:
        say(f"{task} gives only {found}")
    train, held_out = (list(part.values()) for part in parts)
    return train, held_out[config.sealed_size :], held_out[: config.sealed_size]


def _drawn(worker: Worker, task: str, options: Mapping[str, Any]) -> Iterator[Problem]:
    """A generator may give up on one draw. It seeds each with the sum of the seed and the index."""
    for seed in count(0, _BATCH):
        entries = worker.call("generate", task, options, seed, _BATCH, seconds=_BATCH_SECONDS)
        if all(isinstance(entry, str) for entry in entries):
            raise Failed(entries[0])
        for number, entry in enumerate(entries, seed):
            if not isinstance(entry, str):
                entry["metadata"]["source_dataset"] = task
                row = {**entry, "data_source": task}
                yield Problem(entry["question"], entry["answer"], row, f"{task}, {number}", source=task)


def _puzzles() -> Iterator[Problem]:
    """Three or four numbers below 100, and a target from 10 to 100 that they can make with whole steps."""
    stream = random.Random(0)
    for number in count():
        nums = [stream.randint(1, 99) for _ in range(stream.choice((3, 4)))]
        values: list[float] = [0]
        while not 10 <= values[0] <= 100 and stream.random() > 0.01:
            values = stream.sample(nums, len(nums))
            while len(values) > 1:
                step = stream.choice((operator.add, operator.sub, operator.mul, operator.truediv))
                value = step(values.pop(), values.pop())
                values = [0] if value <= 0 or value % 1 else [*values, value]
                stream.shuffle(values)
        if 10 <= (target := int(values[0])) <= 100:
            row = {"nums": nums, "target": target}
            yield Problem(f"Make {target} from {sorted(nums)}.", None, row, f"countdown, {number}")
