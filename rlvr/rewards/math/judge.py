"""From two texts to a reason."""

import re
from dataclasses import replace
from functools import lru_cache

from rlvr.rewards.math.equivalence import Equivalence, is_unevaluated
from rlvr.rewards.math.identity import Comparer
from rlvr.rewards.math.limits import Budget, Unsupported
from rlvr.rewards.math.rules import Rules
from rlvr.rewards.math.structures import parse
from rlvr.rewards.math.tokens import CROSS
from rlvr.rewards.math.tree import Answer

_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,99}")  # has one spelling, and is most of any data set
_PLAIN_NUMBER = re.compile(  # surely has a value
    r"-?(?:{0}(?:\.{0}|/{1})?|\\[dt]?frac\{{-?{0}\}}\{{{1}\}})".format("[0-9]{1,100}", "[1-9][0-9]{0,99}")
)
_DOUBTFUL_COMMA = re.compile(r"[0-9],[0-9]{3}")
_DOUBTFUL_E = re.compile(r"[+-]?(?!1e)[0-9]{1,4}e-[2-9]")


class BadReference(Exception):
    """The reference is outside the language. The message says why."""


def check_reference(text: str, rules: Rules) -> None:
    if not _PLAIN_NUMBER.fullmatch(text):
        _read_reference(text, rules)


def judge(answer: str, reference: str, rules: Rules) -> tuple[str, bool]:
    """`correct`, `wrong` or `unsupported`, and whether a calculation stood for a plain number."""
    if _INTEGER.fullmatch(answer) and _INTEGER.fullmatch(reference):
        return "correct" if answer == reference else "wrong", False
    expected, budget = _read_reference(reference, rules), Budget(rules.every_cell)
    if answer == reference:
        return "correct", False
    rules = replace(rules, crosses=r"\times" in reference or CROSS in reference)
    equivalence, reason = Equivalence(Comparer(f"{answer}\0{reference}", budget, rules)), "unsupported"
    for text, commas_group_digits in _readings(answer):
        try:
            given = parse(text, budget, rules, commas_group_digits)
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


def _read_reference(text: str, rules: Rules) -> Answer:
    reference = parsed_reference(text, rules)
    if isinstance(reference, str):
        raise BadReference(reference)
    return reference


@lru_cache(maxsize=2**15)  # a data set repeats its answers, and every rollout of a group has the same one
def parsed_reference(text: str, rules: Rules) -> Answer | str:
    """The tree, or why there is none. A reference must equal itself, which shows that all of it can be checked."""
    budget = Budget(rules.every_cell)
    try:
        if _DOUBTFUL_E.fullmatch(text.strip()):
            return "its e may be Euler's number or a power of ten"
        is_list = rules.ordered and not re.search(",0[0-9]", text)  # as 100,200,300 is where order is the task
        reference = parse(text, budget, rules, commas_group_digits=not is_list)
        holds = Equivalence(Comparer(text, budget, rules)).holds(reference, reference)
    except Unsupported as error:
        return str(error)
    return reference if holds else "it states nothing that can be compared"
