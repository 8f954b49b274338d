"""The problems of `data=json`, and scripted attempts at them."""

from random import Random

from rlvr.types import Problem

DEVELOPMENT = (*range(14, 17), *range(27, 30))  # values of b, between those that are trained on
SEALED = range(40, 50)  # beyond them
_MALFORMED = ('{{"n": "{}"}}', '{{"n": {}', '{{"answer": {}}}', "n = {}")
_WELL_FORMED_SHARE = 0.3


def json_splits() -> tuple[list[Problem], list[Problem], list[Problem]]:
    """Training, development and sealed problems. No value of b is in two of them."""
    training = [b for b in range(SEALED.start) if b not in DEVELOPMENT]
    train, dev, sealed = (
        [_problem(a, b) for b in values for a in range(10)] for values in (training, DEVELOPMENT, SEALED)
    )
    return train, dev, sealed


def rough_attempt(problem: Problem, random: Random) -> list[tuple[str, None]]:
    """Mostly malformed, and apart from that, off by one half of the time."""
    form = '{{"n": {}}}' if random.random() < _WELL_FORMED_SHARE else random.choice(_MALFORMED)
    return [(form.format(abs(problem.row["answer"] + random.choice((-1, 0, 0, 1)))), None)]


def _problem(a: int, b: int) -> Problem:
    text = f'Reply with only {{"n": N}} for the least integer N >= 0 with 3N + {a} >= {b}\n'
    n = max(0, (b - a + 2) // 3)
    return Problem(text, str(n), {"problem": text, "a": a, "b": b, "answer": n}, f"json, a = {a}, b = {b}")
