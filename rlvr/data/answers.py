"""The reference in a cell. Training, evaluation, `rlvr verify` and the Python functions all read it here."""

import math
import re
from decimal import Decimal
from fractions import Fraction
from typing import Any

from rlvr.data.damage import check_text
from rlvr.data.rows import BadCell, structure
from rlvr.errors import excerpt
from rlvr.rewards.extraction import after_reasoning, last_box
from rlvr.rewards.math.limits import MAX_CHARACTERS

_LIST_AS_TEXT = re.compile(r"""\s*\[\s*(?:["'].*["']|\{["'].*\}|-?[\d.]+)\s*\]\s*""", re.DOTALL)
# The verifier would read N/A as a quotient, and the others as words.
_MISSING = re.compile(
    r"#?n/a|n\.a|<na>|nan|null|tb[ad]|todo|missing|placeholder|omitted|略|证明略?|见解析"
    r"|pro(?:ofs?|ve[dn]?)(?:omitted)?|q\.?e\.?d|not(?:found|available|provided|applicable)|noanswer"
    r"|see(?:the)?(?:proof|solution|explanation|above|below)|answers?(?:may|will|can)?var(?:y|ies)"
)
_PLAIN_NUMBER = re.compile(r"-?\\?\$?-?[0-9,]*\.?[0-9]+(?:/[0-9]+)?")
_DECIMAL = re.compile(r"-?[0-9]{0,20}\.[0-9]{1,40}(?:e[+-]?[0-9]{1,3})?", re.IGNORECASE)
_READS_AS_EULER = re.compile(r"-?(?!1e)[0-9]+e[+-][0-9]")
_DIGITS_OF_A_FULL_FLOAT = range(15, 18)
_MONTH = r"(?:jan|feb|m[aä]r|mrz|apr|ma[iy]|jun|jul|aug|sep|o[ck]t|nov|de[cz])[a-z]{0,6}\.?"
_DATE = re.compile(
    rf"\d{{1,2}}(?:-|\. ?){_MONTH}(?:[- ]\d{{2,4}})?|{_MONTH}-\d{{1,4}}|\d{{1,2}}月\d{{1,2}}日"
    r"|(?:\d{4}([-/.])\d\d?\1\d\d?|\d\d?([-/.])\d\d?\2\d{4}|\d\d?/\d\d?/\d\d)(?:[ T]\d\d?:[\d:.+Z]+)?",
    re.IGNORECASE,
)
# What stands between the boxes of "$\boxed{1}$ or $x = \boxed{2}$".
_MARKUP = re.compile(r"\\(?:text\w*|mbox|q?quad|[ ,;!()\[\]])|[${}\s]")
_JOINED = re.compile(r"[,;，]?(?:or|and|\\lor|\\vee|或者?|和)?(?:\(?[a-z]\))?(?:[a-z](?:_\d)?=)?", re.IGNORECASE)  # noqa: RUF001


def answer_text(value: Any) -> str:
    """A cell as text, with every digit as written."""
    value = _unwrapped(value)
    if isinstance(value, float) and _READS_AS_EULER.fullmatch(str(value)):  # in a number, e is a power of ten
        value = Decimal(str(value))
    if isinstance(value, int | Decimal) and not isinstance(value, bool):
        return format(Decimal(value), "f" if abs(Decimal(value).adjusted()) < MAX_CHARACTERS else "E")
    return "" if value is None else str(value)


def _unwrapped(value: Any) -> Any:
    """The item of a one-item list, and the content of a chat message."""
    if isinstance(value, str) and _LIST_AS_TEXT.fullmatch(value):
        value = structure(value) or value
    if hasattr(value, "tolist"):  # of NumPy or torch. As text, a float32 is the 0.1 that was meant.
        value = float(str(value)) if type(value).__name__ in ("float16", "float32") else value.tolist()
    if isinstance(value, list | tuple) and len(value) == 1:
        value = value[0]
    return value.get("content") if isinstance(value, dict) and value.get("role") == "assistant" else value


def final_answer(text: str) -> str | None:
    """Of what follows any reasoning: GSM8K's last line, the last box, or the text itself."""
    tail = _conclusion(text)
    return (last_box(tail) or tail).strip() or None


def split_at_marker(text: str) -> tuple[str, str | None]:
    """The working, and what follows GSM8K's `####` on the last line. Any other `####` is a Markdown heading."""
    working, marker, tail = text.rpartition("####")
    tail = tail.strip()
    is_heading = r"\boxed" in working and r"\boxed" not in tail and not _PLAIN_NUMBER.fullmatch(tail)
    return (text, None) if not marker or "\n" in tail or is_heading else (working.rstrip("#"), tail)


def _conclusion(text: str) -> str:
    working, tail = split_at_marker(after_reasoning(text))
    return working if tail is None else tail


def check_answer(value: Any) -> None:
    """Refuse a cell whose final answer the verifier might read, but not as its author meant it."""
    text = answer_text(value)
    if isinstance(_unwrapped(value), dict | list | tuple | set | bool | bytes):
        raise BadCell(f"the answer {excerpt(text)} is not a number, a text or a list of one; write it as text")
    check_text(text)
    final = final_answer(text) or ""
    if text.strip().casefold() == "na" or _MISSING.fullmatch(
        re.sub("[_-]", "", _MARKUP.sub("", final)).casefold().rstrip(".")
    ):
        raise BadCell(f"the answer {excerpt(final)} marks a missing value")
    if _DECIMAL.fullmatch(final):
        _check_rounding(final, is_float=isinstance(_unwrapped(value), float))
    if _DATE.fullmatch(text.strip()):
        raise BadCell(
            f"the answer {excerpt(text)} is a date, which is what spreadsheets make of 1/2; "
            "format the column as text and type the answer again"
        )
    tail = _conclusion(text)
    before = tail.rpartition(r"\boxed")[0]
    last, previous = last_box(tail), last_box(before)
    if last and previous and _MARKUP.sub("", last) != _MARKUP.sub("", previous):
        between = before.rpartition(r"\boxed")[2].partition(previous)[2]
        if _JOINED.fullmatch(_MARKUP.sub("", between)):
            raise BadCell(
                f"the solution ends in the boxes {excerpt(previous)} and {excerpt(last)}, so the last may be only a "
                "part of the answer; put the whole answer in one box"
            )


def _check_rounding(text: str, is_float: bool) -> None:
    """The verifier has no tolerance, so against a rounded float the right answer would score 0.

    A text is taken at its word, unless it has a float's full length and is all but a simple fraction.
    """
    written = Decimal(text)
    digits = len("".join(map(str, written.as_tuple().digits)).rstrip("0"))
    full = digits in _DIGITS_OF_A_FULL_FLOAT
    if not (full or (is_float and 6 <= digits < _DIGITS_OF_A_FULL_FLOAT.start)) or not math.isfinite(float(text)):
        return
    value, places = Fraction(written), digits - written.adjusted() - 1
    if value == Fraction(float(text)) and abs(value) < 2**53:
        return
    # So few fractions are this simple that a decimal seldom comes this close to one by chance.
    simple = value.limit_denominator(min(10_000, math.isqrt(10 ** max(0, places - 3))))
    if places >= 5 and 0 < abs(simple - value) <= max(Fraction(3, 2 * 10**places), abs(value) / 2**49):
        meant = format(Decimal(repr(float(simple))).normalize(), "f") if 10**6 % simple.denominator == 0 else simple
        raise BadCell(
            f"the answer {text} looks like {meant} after a float's rounding, so the right answer would score 0; "
            f'write the exact answer as text, such as "{meant}"'
        )
    if full and is_float:
        raise BadCell(
            f"the answer {text} fills every digit of a float, so it has probably been rounded and the right answer "
            "would score 0; write the exact answer as text"
        )
