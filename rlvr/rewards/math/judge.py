"""From two texts to a reason."""

import re

from rlvr.rewards.math.equivalence import Equivalence, is_unevaluated
from rlvr.rewards.math.identity import Comparer
from rlvr.rewards.math.limits import Budget, Unsupported
from rlvr.rewards.math.structures import parse
from rlvr.rewards.math.tree import Answer

_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,99}")  # has one spelling, and is most of any data set
_DOUBTFUL_COMMA = re.compile(r"[0-9],[0-9]{3}")
_DOUBTFUL_E = re.compile(r"[+-]?(?!1e)[0-9]{1,4}e-[2-9]")


class BadReference(Exception):
    """The reference is outside the language. The message says why."""


def check_reference(text: str) -> None:
    if not _INTEGER.fullmatch(text):
        _read_reference(text)


def judge(answer: str, reference: str) -> tuple[str, bool]:
    """`correct`, `wrong` or `unsupported`, and whether a calculation stood for a plain number."""
    if _INTEGER.fullmatch(answer) and _INTEGER.fullmatch(reference):
        return "correct" if answer == reference else "wrong", False
    expected, budget = _read_reference(reference), Budget()
    if answer == reference:
        return "correct", False
    equivalence, reason = Equivalence(Comparer(f"{answer}\0{reference}", budget)), "unsupported"
    for text, commas_group_digits in _readings(answer):
        try:
            given = parse(text, budget, commas_group_digits)
            if equivalence.holds(given, expected):
                return "correct", is_unevaluated(given, expected)
            reason = "wrong"
        except Unsupported:
            continue
    return reason, False


def _readings(answer: str) -> list[tuple[str, bool]]:
    """3,125 is one number or two, and 5e-3 is 0.005 or 5e - 3. At most one reading can match the reference."""
    if _DOUBTFUL_E.fullmatch(answer):
        return [(answer, True), (answer.upper(), True)]
    return [(answer, True), (answer, False)] if _DOUBTFUL_COMMA.search(answer, 0, 10_000) else [(answer, True)]


def _read_reference(text: str) -> Answer:
    """A reference must equal itself, which shows that all of it has a value that can be checked."""
    budget = Budget()
    try:
        if _DOUBTFUL_E.fullmatch(text.strip()):
            raise Unsupported("its e may be Euler's number or a power of ten")
        reference = parse(text, budget)
        if not Equivalence(Comparer(text, budget)).holds(reference, reference):
            raise Unsupported("it states nothing that can be compared")
    except Unsupported as error:
        raise BadReference(str(error)) from error
    return reference
