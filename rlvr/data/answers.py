"""The reference in a cell."""

import re
from decimal import Decimal
from typing import Any

from rlvr.data.damage import check_text
from rlvr.data.rows import BadCell, structure
from rlvr.errors import excerpt
from rlvr.rewards.extraction import last_box

_LIST_AS_TEXT = re.compile(r"""\s*\[\s*(?:["'].*["']|\{["'].*\}|-?[\d.]+)\s*\]\s*""", re.DOTALL)
_MISSING = ("n/a", "na", "n.a.", "<na>", "nan", "null", "tbd", "todo")  # the verifier would read N/A as a quotient
_MONTH = r"(?:jan|feb|m[aä]r|mrz|apr|ma[iy]|jun|jul|aug|sep|o[ck]t|nov|de[cz])[a-z]{0,6}\.?"
_DATE = re.compile(
    rf"\d{{1,2}}(?:-|\. ?){_MONTH}(?:[- ]\d{{2,4}})?|{_MONTH}-\d{{1,4}}|\d{{1,2}}月\d{{1,2}}日"
    r"|(?:\d{4}([-/.])\d\d?\1\d\d?|\d\d?([-/.])\d\d?\2\d{4}|\d\d?/\d\d?/\d\d)(?:[ T]\d\d?:[\d:.+Z]+)?",
    re.IGNORECASE,
)
# What stands between the boxes of "$\boxed{1}$ or $x = \boxed{2}$".
_MARKUP = re.compile(r"\\(?:text\w*|mbox|q?quad|[ ,;!()\[\]])|[${}\s]")
_JOINED = re.compile(r"[,;]?(?:or|and)?(?:[a-z](?:_\d)?=)?", re.IGNORECASE)


def answer_text(value: Any) -> str:
    """A cell as text, with every digit as written."""
    value = _unwrapped(value)
    return format(value, "f") if isinstance(value, Decimal) else "" if value is None else str(value)


def _unwrapped(value: Any) -> Any:
    """The item of a one-item list, and the content of a chat message."""
    if isinstance(value, str) and _LIST_AS_TEXT.fullmatch(value):
        value = structure(value) or value
    if isinstance(value, list) and len(value) == 1:
        value = value[0]
    return value.get("content") if isinstance(value, dict) and value.get("role") == "assistant" else value


def final_answer(text: str) -> str | None:
    """The tail after `####`, the last box, or the text itself."""
    tail = text.rpartition("####")[2]
    return (last_box(tail) or tail).strip() or None


def check_answer(value: Any) -> None:
    """Refuse a cell whose final answer the verifier might read, but not as its author meant it."""
    text = answer_text(value)
    if isinstance(_unwrapped(value), dict | list | bool | bytes):
        raise BadCell(f"the answer {excerpt(text)} is not a number, a text or a list of one; write it as text")
    check_text(text)
    if text.strip().casefold() in _MISSING:
        raise BadCell(f"the answer {excerpt(text)} marks a missing value")
    if _DATE.fullmatch(text.strip()):
        raise BadCell(
            f"the answer {excerpt(text)} is a date, which is what spreadsheets make of 1/2; "
            "format the column as text and type the answer again"
        )
    tail = text.rpartition("####")[2]
    before = tail.rpartition(r"\boxed")[0]
    last, previous = last_box(tail), last_box(before)
    if last and previous and _MARKUP.sub("", last) != _MARKUP.sub("", previous):
        between = before.rpartition(r"\boxed")[2].partition(previous)[2]
        if _JOINED.fullmatch(_MARKUP.sub("", between)):
            raise BadCell(
                f"the solution ends in the boxes {excerpt(previous)} and {excerpt(last)}, so the last may be only a "
                "part of the answer; put the whole answer in one box"
            )
