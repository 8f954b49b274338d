"""The strict JSON task: `{"n": N}`, for the smallest N >= 0 with 3N + a >= b. Nothing is searched for or repaired."""

import json
import re
from collections.abc import Mapping
from random import Random
from typing import Any

from rlvr.errors import RewardError, excerpt
from rlvr.rewards.contracts import contract
from rlvr.types import Problem, Verdict

VERSION = 1
MAX_CHARACTERS = 256
MAX_DIGITS = 100  # of a and b, so that the answer fits
# Their reasons, for a = 2 and b = 12, are part of the contract.
_RULINGS = (
    *(f'{{"n": {n}}}' for n in ("3", "4", "5", "-1", "4.0", "true", '"4"', "NaN", '4, "n": 4', '4, "m": 4')),
    *(' {"n":4}\n', '{"n": 4', '{"n": 4}.', "4", " " * MAX_CHARACTERS + '{"n": 4}'),
)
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


class JsonReward:
    needs_reference = False

    def __init__(self, format_only: bool) -> None:
        self._format_only = format_only
        rules = [MAX_CHARACTERS, [(response, check(response, 2, 12)) for response in _RULINGS]]
        self.contract = contract("json_format" if format_only else "json", VERSION, rules)

    def fault(self, problem: Problem) -> str | None:
        try:
            if not self._format_only:
                _numbers(problem.row)
        except ValueError as error:
            return str(error)
        return None

    def score(self, response: str, problem: Problem) -> Verdict:
        if cause := self.fault(problem):
            raise RewardError(f"{problem.origin}: {cause}. Correct it, or set data.on_bad_row=drop.")
        if isinstance(n := _read(response), str):
            return Verdict(0.0, n)
        reason = "pass" if self._format_only else check(response, *_numbers(problem.row))
        return Verdict(float(reason == "pass"), reason, str(n))


def check(response: str, a: int, b: int) -> str:
    """The first check that fails, or "pass". It tests the definition, and never computes the answer."""
    if not all(type(number) is int and number >= 0 for number in (a, b)):
        raise ValueError(f"a and b must be whole numbers from 0, and are {a!r} and {b!r}")
    if isinstance(n := _read(response), str):
        return n
    if 3 * n + a < b:
        return "too_small"
    if n > 0 and 3 * (n - 1) + a >= b:
        return "not_minimal"
    return "pass"


def _read(response: str) -> int | str:
    """The response's n, or what is wrong with its form."""
    if len(response) > MAX_CHARACTERS:
        return "output_limit"
    try:
        value = json.loads(response, object_pairs_hook=_without_repeats, parse_constant=_refuse)
    except ValueError:
        return "parse"
    if not (isinstance(value, dict) and value.keys() == {"n"}):
        return "schema"
    if type(value["n"]) is not int or value["n"] < 0:  # to isinstance, true is an int
        return "type_or_range"
    return value["n"]


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(dict(pairs)) < len(pairs):
        raise ValueError("a key is repeated")
    return dict(pairs)


def _refuse(constant: str) -> None:
    raise ValueError(f"{constant} is not JSON")


def _numbers(row: Mapping[str, Any]) -> tuple[int, int]:
    """A CSV file has them as text."""
    cells = {str(name).strip().lower(): str(value).strip() for name, value in row.items()}
    for name in "ab":
        if not re.fullmatch(rf"[0-9]{{1,{MAX_DIGITS}}}", cells.get(name, "")):
            found = excerpt(cells[name]) if name in cells else "missing"
            raise ValueError(f"the column {name} is {found}, and the json reward needs a whole number from 0 there")
    return int(cells["a"]), int(cells["b"])
