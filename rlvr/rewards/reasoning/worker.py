"""The process that imports reasoning-gym. It answers each line of JSON on its standard input with one of its own."""

import dataclasses
import difflib
import json
import os
import random
import signal
import sys
from functools import cache
from typing import Any

import numpy
import reasoning_gym

# What a checker raises on an answer that is not in the form that it expects, as `int("seven")` does.
_UNREADABLE = (ValueError, TypeError, LookupError, AttributeError, ArithmeticError, RecursionError)


def objection(task: str, options: dict[str, Any]) -> str | None:
    tasks = sorted(reasoning_gym.factory.DATASETS.keys() - {"composite"})
    if task not in tasks:
        close = difflib.get_close_matches(task.lower(), tasks, 1)
        return f"it is not a task. {f'Did you mean {close[0]}? ' if close else ''}Choose from {', '.join(tasks)}"
    known = [field.name for field in dataclasses.fields(reasoning_gym.factory.DATASETS[task][1])]
    known = [name for name in known if name not in ("seed", "size")]
    if unknown := [name for name in options if name not in known]:
        return f"it has no option {unknown[0]}. In data.task_kwargs, it takes {', '.join(known) or 'none'}"
    try:
        _checker(task, json.dumps(options))
    except Exception as error:
        return f"it refuses the options {options}: {error or type(error).__name__}. Correct data.task_kwargs"
    return None


def generate(task: str, options: dict[str, Any], seed: int, count: int) -> list[dict[str, Any] | str]:
    """Each problem, or the error that its generator raised."""
    random.seed(seed)  # some generators draw from the global streams
    numpy.random.seed(seed)
    dataset = reasoning_gym.create_dataset(task, seed=seed, size=count, **options)
    entries: list[dict[str, Any] | str] = []
    for index in range(count):
        try:
            entries.append(dataset[index])
        except Exception as error:
            entries.append(repr(error))
    return entries


def score(task: str, options: dict[str, Any], entry: dict[str, Any], answer: str) -> float | None:
    """None if the checker cannot read the answer."""
    checker = _checker(task, json.dumps(options))
    if task in ("arc_agi", "rearc"):  # they compare tuples, which JSON lacks
        entry["metadata"]["output"] = tuple(map(tuple, entry["metadata"]["output"]))
    try:
        return float(checker.score_answer(answer, entry))
    except _UNREADABLE:
        return None


@cache
def _checker(task: str, options: str) -> Any:
    return reasoning_gym.create_dataset(task, seed=0, size=1, **json.loads(options))


def main() -> None:
    replies = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # some tasks print
    functions = {function.__name__: function for function in (objection, generate, score)}
    for line in sys.stdin:
        name, seconds, arguments = json.loads(line)
        # With no handler the signal ends the process, which also stops a computation that is inside C.
        signal.setitimer(signal.ITIMER_PROF, seconds)
        try:
            reply = json.dumps({"result": functions[name](*arguments)})
        except Exception as error:
            reply = json.dumps({"error": repr(error)})
        signal.setitimer(signal.ITIMER_PROF, 0)
        replies.write(reply + "\n")


if __name__ == "__main__":
    main()
