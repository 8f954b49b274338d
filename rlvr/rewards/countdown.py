"""The Countdown reward: 1 if an expression uses each given number once and equals the target exactly, else 0."""

import ast
import operator
import re
import warnings
from collections.abc import Iterator, Sequence
from fractions import Fraction
from functools import lru_cache
from itertools import combinations, product
from typing import Any

from rlvr.errors import RewardError, excerpt
from rlvr.rewards.cells import find_cell, structured
from rlvr.rewards.contracts import contract
from rlvr.rewards.extraction import after_reasoning, last_answer
from rlvr.types import Problem, Verdict

VERSION = 1
MAX_CHARACTERS = 1000  # of an expression
MAX_NUMBERS = 32
MAX_SEARCHED = 6  # numbers of a puzzle that is checked for a solution
NUMBER_COLUMNS = ("nums", "numbers", "reward_model.ground_truth.numbers")
TARGET_COLUMNS = ("target", "reward_model.ground_truth.target")
_OPERATORS = {ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: operator.truediv}
_SPELLINGS = (
    (r"\\left(?=[(\[])|\\right(?=[)\]])|\\[,;! ]|\s", " "),
    (r"^[ $`]*(?:\\[(\[])?|(?:\.? ?\\[)\]])?[ $`.]*$", ""),
    (r"\\times|\\cdot|[\u00d7\u00b7]", " * "),
    (r"\\div|\u00f7", " / "),
    ("\u2212", "-"),
)
_FRACTION = re.compile(r"\\[dt]?frac *\{([^{}]*)\} *\{([^{}]*)\}")
_WHOLE = re.compile(r"(-?[0-9]{1,18})(?:\.0*)?")  # pandas writes 7.0 in a column that has a gap


class CountdownReward:
    needs_reference = False

    def __init__(self) -> None:
        self.contract = contract("countdown", VERSION, [MAX_CHARACTERS, _SPELLINGS, NUMBER_COLUMNS, TARGET_COLUMNS])

    def fault(self, problem: Problem) -> str | None:
        try:
            numbers, target = _puzzle(problem)
        except ValueError as error:
            return str(error)
        if len(numbers) <= MAX_SEARCHED and not _reaches(tuple(sorted(numbers)), abs(target)):
            return f"no expression makes {target} from all of {numbers}"
        return None

    def score(self, response: str, problem: Problem) -> Verdict:
        try:
            puzzle = _puzzle(problem)
        except ValueError as error:
            raise RewardError(f"{problem.origin}: {error}. Correct it, or set data.on_bad_row=drop.") from error
        if (answer := last_answer(after_reasoning(response, problem.in_reasoning))) is None:
            return Verdict(0.0, "no_answer")
        reason = judge(answer, *puzzle)
        return Verdict(float(reason == "correct"), reason, answer)


def judge(answer: str, numbers: Sequence[int], target: int) -> str:
    """The reason of the verdict. The answer is parsed and never run, and `= target` may stand on one side of it."""
    if len(answer) > MAX_CHARACTERS:
        return "unreadable"
    for spelling, plain in _SPELLINGS:
        answer = re.sub(spelling, plain, answer)
    while _FRACTION.search(answer):
        answer = _FRACTION.sub(_quotient, answer)
    expression, equals, result = (side.strip() for side in answer.partition("="))
    if equals and expression == str(target):
        expression, result = result, expression
    if not (re.fullmatch(r"[0-9+\-*/()\[\] ]+", expression) and (not equals or re.fullmatch("-?[0-9]+", result))):
        return "unreadable"
    used: list[int] = []
    try:
        with warnings.catch_warnings(action="ignore"):  # about 2(3), which is refused below
            value = _value(ast.parse(expression, mode="eval").body, used)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return "unreadable"
    except ZeroDivisionError:
        return "wrong"
    if sorted(used) != sorted(numbers):
        return "wrong_numbers"
    return "correct" if value == target and result == str(target) * bool(equals) else "wrong"


def _quotient(fraction: re.Match[str]) -> str:
    """Parentheses must close inside the braces that they open in."""
    for part in fraction.groups():
        depth = 0
        if any((depth := depth + (mark in "([") - (mark in ")]")) < 0 for mark in part) or depth:
            return "?"
    return f"(({fraction[1]})/({fraction[2]}))"


def _value(node: ast.expr, used: list[int]) -> Fraction:
    match node:
        case ast.Constant(int(number)):
            used.append(number)
            return Fraction(number)
        case ast.BinOp(left, operation, right) if type(operation) in _OPERATORS:
            return _OPERATORS[type(operation)](_value(left, used), _value(right, used))
        case ast.List([inner]):
            return _value(inner, used)
        case ast.UnaryOp(ast.USub(), operand):
            return -_value(operand, used)
    raise ValueError("not one of the four operations")


def _reaches(numbers: tuple[int, ...], target: float) -> bool:
    """Works back from the target, through the values of the smaller operand. Rounding can only make it say yes."""
    if len(numbers) <= 2:
        return any(abs(value - target) <= 1e-9 * (value + 1) for value in _values(numbers))
    return any(
        not (value or target)
        or any(_reaches(rest, needed) for needed in (_combined(target, value) if value else [target]))
        for part, rest in _splits(numbers)
        for value in _values(part)
    )


@lru_cache(maxsize=2**14)
def _values(numbers: tuple[int, ...]) -> set[float]:
    """Without their signs, which a minus can change."""
    pairs = (pair for part, rest in _splits(numbers) for pair in product(_values(part), _values(rest)))
    return {value for pair in pairs for value in _combined(*pair)} or {*numbers}


def _splits(numbers: tuple[int, ...]) -> Iterator[tuple[tuple[int, ...], tuple[int, ...]]]:
    for size in range(1, len(numbers) // 2 + 1):
        yield from zip(
            combinations(numbers, size), reversed([*combinations(numbers, len(numbers) - size)]), strict=True
        )


def _combined(a: float, b: float) -> tuple[float, ...]:
    return (a + b, abs(a - b), a * b, a / b, b / a) if a and b else (a + b, 0)


def _puzzle(problem: Problem) -> tuple[list[int], int]:
    numbers, target = find_cell(problem.row, NUMBER_COLUMNS), find_cell(problem.row, TARGET_COLUMNS)
    if not (numbers and target):
        raise ValueError(f"its {'target' if numbers else 'nums'} is empty, and Countdown needs nums and target")
    listed = structured(numbers[1])
    if isinstance(listed, str):  # as in "3, 5, 7", and NumPy's "[ 3  5  7]"
        listed = re.findall(r"[^\s,;]+", listed.strip().strip("[]()"))
    if not (isinstance(listed, list | tuple) and 2 <= len(listed) <= MAX_NUMBERS):
        raise ValueError(f"its {numbers[0]}, {excerpt(str(numbers[1]))}, is not a list of 2 to {MAX_NUMBERS} numbers")
    if min(given := [_whole(numbers[0], number) for number in listed]) < 0:
        raise ValueError(f"its {numbers[0]} has {min(given)}, and Countdown's numbers are not negative")
    return given, _whole(*target)


def _whole(column: str, value: Any) -> int:
    if not (digits := _WHOLE.fullmatch(str(value).strip())):
        raise ValueError(f"its {column} has {excerpt(str(value))}, which is not a whole number of up to 18 digits")
    return int(digits[1])
