"""Compares a program's output or value with the expected one, as strictly as the problem's text asks.

The tests' sandbox loads this too, so it imports only the standard library and compiles no pattern in advance.
"""

import re
from decimal import Decimal
from typing import Any

Tolerance = tuple[str, bool] | None  # the error that is allowed, and whether it may be relative

_ALLOWS = (
    r"(?i)\b(?:errors?|precision|tolerance|accuracy)\b"
    r"|\b(?:answers?|outputs?|results?)\b.{0,80}\b(?:within|differs?)\b|\bwithin\b.{0,80}\baccepted\b"
)
# Some data sets have lost the superscript, and say "does not exceed 10 - 6".
_SMALL = (
    r"(?:\b10 ?(?:\^|\*\*|<sup>)[ {(]*|\b(?:exceeds?|most|than|within) 10 ?)[-\u2212] ?([1-9][0-9]?)(?![-/]?[0-9])"
    r"|(?<![\w.])([1-9](?:\.[0-9]+)?[eE]-0?[1-9][0-9]?|0\.0+[15])(?!\w|\.[0-9]|%)"
)
_PLACES = r"(?i)\bat least \$?([1-9][0-9]?)\$? (?:decimal (?:places|digits)|(?:\w+ )?digits after)"
_ANY_CASE = (
    r"(?i)\b(?:print|output)\w*\b[^.]{0,80}\bin (?:any|either|arbitrary) (?:letter )?(?:case|register)\b"
    r"|\b(?:checker|judge|output) is case.insensitive"
)
_ANY_ANSWER = (
    r"(?i)(?<!not )(?<!n't )\b(?:print|output|return) any\b(?! (?:extra|trailing|leading)\b)[^.]{0,30}"
    r"|\b(?:print(?:ed)?|output|return(?:ed)?)\b(?!-)[^.]{0,60}\bin (?:any|(?:an )?arbitrary) order"
    r"|\bany (?:one )?of them (?:will be|is) (?:accepted|considered correct)|\bthis is an interactive (?:problem|task)"
)
_DECIMAL = r"[-+]?[0-9]{1,40}(?:\.[0-9]{0,60})?(?:[eE][-+]?[0-9]{1,3})?"


def stated_tolerance(problem: str) -> Tolerance:
    for sentence in re.split(r"[.!?]\s|\n\n", problem):
        if re.search(_ALLOWS, sentence := " ".join(sentence.split())) and (small := re.search(_SMALL, sentence)):
            return small[2] or f"1e-{small[1]}", bool(re.search(r"(?i)\brelative\b", problem))
    places = re.search(_PLACES, problem)
    return (f"1e-{places[1]}", False) if places else None


def other_answers(problem: str) -> str | None:
    """The words with which the problem allows answers that no comparison with one of them would accept."""
    found = re.search(_ANY_ANSWER, " ".join(problem.split()))
    return found[0] if found else None


def same_output(printed: str, expected: str, given: str, problem: str) -> bool:
    """Word by word and line by line. `given` is the program's input."""
    tolerance, any_case = stated_tolerance(problem), re.search(_ANY_CASE, problem)
    spaced = not tolerance and re.search(r"   \S", f"{given}\n{expected}")  # a drawing, or a text to be tidied
    keeps_blanks = spaced or re.search(r"(?i)\b(?:blank|empty) lines?\b", problem)

    def lines(text: str) -> list[list[str]]:
        kept = [line.rstrip() for line in (text.casefold() if any_case else text).strip().splitlines()]
        return [[line] if spaced else line.split() for line in kept if line or keeps_blanks]

    found, wanted = lines(printed), lines(expected)
    return [*map(len, found)] == [*map(len, wanted)] and all(
        word == right or _close(word, right, tolerance)
        for pair in zip(found, wanted, strict=True)
        for word, right in zip(*pair, strict=True)
    )


def same_value(value: Any, right: Any, tolerance: Tolerance) -> bool:
    """Both are as JSON has them."""
    if value == right:
        return True
    if isinstance(value, dict) and isinstance(right, dict):
        return value.keys() == right.keys() and all(same_value(value[key], right[key], tolerance) for key in right)
    if isinstance(value, list) and isinstance(right, list):
        return len(value) == len(right) and all(map(same_value, value, right, [tolerance] * len(right)))
    return {type(value), type(right)} in ({float}, {float, int}) and _close(repr(value), repr(right), tolerance)


def _close(word: str, right: str, tolerance: Tolerance) -> bool:
    if not (re.fullmatch(_DECIMAL, word) and re.fullmatch(_DECIMAL, right)):
        return False
    error, size = abs(Decimal(word) - Decimal(right)), abs(Decimal(right))
    if tolerance:
        allowed, relative = tolerance
        scales = relative and size > 1 and not right.lstrip("-").isdigit()
        return error <= Decimal(allowed) * (size if scales else 1)
    # The last digits of a double that is written in full depend on the order of the operations.
    in_full = re.search(r"\.[0-9]{10}", right) and 15 <= len(size.as_tuple().digits) <= 17
    return bool(in_full) and error <= size * Decimal("1e-12")
