"""A task's own checker, guarded where it would run the answer as code or give a wrong one full marks."""

import ast
import math
import re
import warnings
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from rlvr.errors import RewardError, excerpt
from rlvr.rewards import countdown
from rlvr.rewards.cells import find_cell, structured
from rlvr.rewards.contracts import contract
from rlvr.rewards.extraction import after_reasoning, last_answer
from rlvr.rewards.reasoning.process import RELEASE, Failed, TookTooLong, Worker
from rlvr.types import NOT_APPLICABLE, Problem, Verdict

VERSION = 1
SECONDS = 10.0  # for one answer
MAX_FORMULA_CHARACTERS = 4000
MAX_EXPONENT = 1000
_FUNCTIONS = frozenset("Abs acos asin atan cos cosh cot csc exp ln log sec sin sinh sqrt tan tanh".split())  # noqa: SIM905
_NUMBER = re.compile(r"-?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?")

Entry = Mapping[str, Any]  # as the package has a problem: `question`, `answer` and `metadata`


def _is_formula(answer: str) -> bool:
    """Whether it is only arithmetic on numbers, letters and elementary functions, with no tower of powers."""

    def plain(node: ast.expr, in_exponent: bool = False) -> bool:
        match node:
            case ast.Constant(int() | float() as number):
                return not in_exponent or number <= MAX_EXPONENT
            case ast.Name(name):
                return bool(re.fullmatch("[a-zCEX]|pi", name))
            case ast.BinOp(base, ast.Pow(), exponent):
                return plain(base, in_exponent) and plain(exponent, True) and not (in_exponent and is_number(node))
            case ast.BinOp(left, ast.Add() | ast.Sub() | ast.Mult() | ast.Div(), right):
                return plain(left, in_exponent) and plain(right, in_exponent)
            case ast.UnaryOp(ast.UAdd() | ast.USub(), operand):
                return plain(operand, in_exponent)
            case ast.Call(ast.Name(name), [argument], []):
                return name in _FUNCTIONS and plain(argument, in_exponent)
        return False

    def is_number(node: ast.expr) -> bool:
        return not any(isinstance(inner, ast.Name) for inner in ast.walk(node))

    if len(answer) > MAX_FORMULA_CHARACTERS or not re.fullmatch(r"[A-Za-z0-9 .+\-*/()]+", answer):
        return False
    try:
        with warnings.catch_warnings(action="ignore"):
            return plain(ast.parse(answer, mode="eval").body)
    except (SyntaxError, RecursionError, MemoryError):
        return False


def _same_text(answer: str, reference: str) -> bool:
    return "".join(answer.casefold().split()) == "".join(reference.casefold().split())


def _same_numbers(answer: str, reference: str, order: Callable[..., Any] = list, **within: float) -> bool:
    found, wanted = (order(map(float, _NUMBER.findall(text))) for text in (answer, reference))
    return len(found) == len(wanted) and all(map(partial(math.isclose, **{"rel_tol": 1e-14, **within}), found, wanted))


def _same_probability(answer: str, reference: str) -> bool:
    """The same fraction, or a decimal that is rightly rounded and within a hundredth of the value."""
    top, _, bottom = answer.replace(",", "").partition("/")
    error = abs(float(top) / float(bottom or 1) - float(reference))
    places = 9 if bottom else len(top.partition(".")[2])
    return error <= min(0.501 * 10 ** -min(places, 9), 0.01 * float(reference))


def _reaches(answer: str, entry: Entry) -> bool:
    metadata = entry["metadata"]
    return countdown.judge(answer, metadata["numbers"], metadata.get("target", 24)) == "correct"


# These checkers pass the answer to `eval`, so they are never asked.
_REPLACED: Mapping[str, Callable[[str, Entry], bool]] = {
    **dict.fromkeys(
        ("binary_matrix", "spiral_matrix", "string_insertion"), lambda text, entry: text == entry["answer"]
    ),
    "n_queens": lambda answer, entry: answer in entry["metadata"]["valid_answers"],
    "countdown": _reaches,
    "puzzle24": _reaches,
}
# These are asked only about such answers. SymPy's parser calls `eval` too, and Fraction("1e999999999") never returns.
_ADMITTED: Mapping[str, Callable[[str], object]] = {
    **dict.fromkeys(("intermediate_integration", "polynomial_multiplication", "simple_integration"), _is_formula),
    "coin_flip": re.compile(r"[0-9.,/]+(?:[eE]-?[0-9]{1,3})?").fullmatch,
}
# These give full marks to some wrong answers, such as NaN, or the reference with more after it. This must hold too.
_CONFIRMED: Mapping[str, Callable[[str, str], object]] = {
    **dict.fromkeys(("figlet_font", "game_of_life", "game_of_life_halting", "letter_jumble"), _same_text),
    **dict.fromkeys(("spell_backward", "word_sorting"), _same_text),
    **dict.fromkeys(("fraction_simplification", "gsm_symbolic", "number_sorting"), _same_numbers),
    **dict.fromkeys(("advanced_geometry", "pool_matrix"), partial(_same_numbers, abs_tol=0.0101)),
    "codeio": lambda answer, reference: structured(answer) == structured(reference),
    "coin_flip": _same_probability,
    "complex_arithmetic": lambda answer, _: not re.search("nan|inf", answer.lower()),
    "decimal_arithmetic": partial(_same_numbers, rel_tol=1e-11),  # the reference is rounded at each step
    "number_format": lambda answer, reference: _same_numbers(answer.replace(",", ""), reference),
    "polynomial_equations": partial(_same_numbers, order=sorted),
    "time_intervals": lambda answer, _: re.fullmatch(r"[0-9:.]+(?: days?(?:, *[0-9:]+)?)?", answer),
}


class ReasoningReward:
    needs_reference = False

    def __init__(self, options: Mapping[str, Mapping[str, Any]], partial_credit: bool) -> None:
        """`options` are by task. A checker may read them."""
        self._options, self._partial_credit, self._worker = options, partial_credit, Worker()
        rules = [sorted(_REPLACED), sorted(_ADMITTED), sorted(_CONFIRMED), sorted(_FUNCTIONS), SECONDS]
        self.contract = contract(f"reasoning_gym{'_partial' * partial_credit}", VERSION, rules, release=RELEASE)

    def fault(self, problem: Problem) -> str | None:
        """A checker that takes the reference and refuses nonsense works, so what it cannot read later is malformed."""
        if (entry := _entry(problem)) is None:
            return "it is not a problem of reasoning-gym, which has its task in metadata.source_dataset"
        try:
            if entry["answer"] is not None and (self._marks(entry["answer"], entry) or 0) < 1:
                return f"its task's checker rejects its own answer, {excerpt(entry['answer'])}"
            if (self._marks("?!?", entry) or 0) >= 1:
                return "its task's checker accepts any answer"
        except (Failed, KeyError, TypeError) as error:
            return f"its task's checker fails on it: {error}"
        return None

    def score(self, response: str, problem: Problem) -> Verdict:
        if (entry := _entry(problem)) is None:
            raise RewardError(f"{problem.origin}: {self.fault(problem)}. Correct it, or set data.on_bad_row=drop.")
        if (answer := last_answer(after_reasoning(response, problem.in_reasoning))) is None:
            return Verdict(0.0, "no_answer")
        try:
            marks = self._marks(answer, entry)
        except TookTooLong:
            return NOT_APPLICABLE
        except Failed as error:
            raise RewardError(f"reasoning-gym failed on {problem.origin}: {error}. Nothing was scored.") from error
        if marks is None:
            return Verdict(0.0, "unreadable", answer)
        if marks >= 1:
            return Verdict(1.0, "correct", answer)
        return Verdict(marks if self._partial_credit else 0.0, "wrong", answer)

    def _marks(self, answer: str, entry: Entry) -> float | None:
        """From 0 to 1, or None for an answer that is not in the task's form."""
        task = entry["metadata"]["source_dataset"]
        if task in _REPLACED:
            return float(_REPLACED[task](answer, entry))
        if task in _ADMITTED and not _ADMITTED[task](answer):
            return None
        marks = self._worker.call("score", task, self._options.get(task, {}), entry, answer, seconds=SECONDS)
        if marks is None or math.isnan(marks):
            return None
        if marks >= 1 and task in _CONFIRMED and not _CONFIRMED[task](answer, entry["answer"]):
            return 0.0
        return min(max(marks, 0.0), 1.0)


def _entry(problem: Problem) -> Entry | None:
    found, answer = find_cell(problem.row, ["metadata"]), problem.row.get("answer")
    metadata = structured(found[1]) if found else None
    if not (isinstance(metadata, Mapping) and isinstance(metadata.get("source_dataset"), str)):
        return None
    return {"question": problem.text, "answer": None if answer is None else str(answer).strip(), "metadata": metadata}
