"""The Countdown reward: 1 if an expression uses each given number once and equals the target exactly, else 0."""

import ast
import operator
import re
import warnings
from collections.abc import Sequence
from fractions import Fraction
from typing import Any

from rlvr.errors import RewardError, excerpt
from rlvr.rewards.cells import find_cell, structured
from rlvr.rewards.contracts import contract
from rlvr.rewards.extraction import after_reasoning, last_answer
from rlvr.types import Problem, Verdict

VERSION = 1
MAX_CHARACTERS = 1000  # of an expression
MAX_NUMBERS = 32
NUMBER_COLUMNS = ("nums", "numbers", "reward_model.ground_truth.numbers")
TARGET_COLUMNS = ("target", "reward_model.ground_truth.target")
_OPERATORS = {ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: operator.truediv}
_SPELLINGS = (
    (r"\\left(?=\()|\\right(?=\))|\\[,;! ]|\s", " "),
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
            _puzzle(problem)
        except ValueError as error:
            return str(error)
        return None

    def score(self, response: str, problem: Problem) -> Verdict:
        if cause := self.fault(problem):
            raise RewardError(f"{problem.origin}: {cause}. Correct it, or set data.on_bad_row=drop.")
        if (answer := last_answer(after_reasoning(response, problem.in_reasoning))) is None:
            return Verdict(0.0, "no_answer")
        reason = judge(answer, *_puzzle(problem))
        return Verdict(float(reason == "correct"), reason, answer)


def judge(answer: str, numbers: Sequence[int], target: int) -> str:
    """The reason of the verdict. The answer is parsed and never run, and `= target` may stand on one side of it."""
    if len(answer) > MAX_CHARACTERS:
        return "unreadable"
    for spelling, plain in _SPELLINGS:
        answer = re.sub(spelling, plain, answer)
    while _FRACTION.search(answer):
        answer = _FRACTION.sub(_quotient, answer)
    expression, equals, result = (side.strip() for side in answer.strip("$ ").partition("="))
    if equals and expression == str(target):
        expression, result = result, expression
    if not (re.fullmatch(r"[0-9+\-*/() ]+", expression) and (not equals or re.fullmatch("-?[0-9]+", result))):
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
        if any((depth := depth + (mark == "(") - (mark == ")")) < 0 for mark in part) or depth:
            return "?"
    return f"(({fraction[1]})/({fraction[2]}))"


def _value(node: ast.expr, used: list[int]) -> Fraction:
    match node:
        case ast.Constant(int(number)):
            used.append(number)
            return Fraction(number)
        case ast.BinOp(left, operation, right) if type(operation) in _OPERATORS:
            return _OPERATORS[type(operation)](_value(left, used), _value(right, used))
        case ast.UnaryOp(ast.USub(), operand):
            return -_value(operand, used)
    raise ValueError("not one of the four operations")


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
