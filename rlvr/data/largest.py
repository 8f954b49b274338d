"""The problems of `data=largest`: which of four numbers is the largest? No setting changes them."""

import random

from rlvr.types import Problem

TRAIN_SIZE, DEV_SIZE = 1000, 200
_NUMBERS, _CHOICES = range(10, 100), 4
_WORKED_EXAMPLE = frozenset((42, 51, 35, 40))  # of prompt=worked_largest


def largest_problems() -> tuple[list[Problem], list[Problem]]:
    """For training, and held out. No two have the same numbers, in any order.

    The largest stands in each place equally often, so a model that always picks one place gets exactly a quarter right.
    """
    stream, seen, problems = random.Random(0), {_WORKED_EXAMPLE}, list[Problem]()
    while len(problems) < DEV_SIZE + TRAIN_SIZE:
        numbers = stream.sample(_NUMBERS, _CHOICES)
        if numbers[len(problems) % _CHOICES] == max(numbers) and frozenset(numbers) not in seen:
            seen.add(frozenset(numbers))
            text, answer = f"Which is the largest: {', '.join(map(str, numbers))}?", str(max(numbers))
            problems.append(Problem(text, answer, {"problem": text, "answer": answer}, f"largest, {len(problems)}"))
    return problems[DEV_SIZE:], problems[:DEV_SIZE]
