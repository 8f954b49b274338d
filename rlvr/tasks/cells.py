"""What one cell means: a problem as text or as a chat, or a reference."""

import re
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

from rlvr.errors import excerpt
from rlvr.rewards.extraction import last_box
from rlvr.tasks.rows import MAX_CELL_CHARACTERS, structure

_ROLES = ("system", "developer", "user", "assistant", "tool")
_CHAT_AS_TEXT = re.compile(r"""\s*\[\s*\{\s*["'](?:role|content)["']\s*:""", re.IGNORECASE)
_LIST_AS_TEXT = re.compile(r"""\s*\[\s*(?:["'].*["']|-?[\d.]+)\s*\]\s*""", re.DOTALL)
_SURROGATE = re.compile("[\ud800-\udfff]")

# LaTeX commands whose backslash and first letter were read as an escape.
_ESCAPES = {"\b": r"\b", "\f": r"\f", "\t": r"\t", "\r": r"\r", "\n": r"\n"}
_EATEN = re.compile(
    r"\x08[a-z]+|\f(?:rac|orall|box|lat)"
    r"|(?:\t(?:imes|ext(?:bf|it|rm|style)?|heta|[fb]rac|binom|riangle|ilde|herefore|an(?= ?[(^{\d]| [xA-D]\b))"
    r"|\r(?:ight(?:arrow)?|ho|angle|floor|ceil|brace|vert)"
    r"|\n(?:eq(?!\d* ?[=(.:])|abla|otin|mid|leq|geq))(?![A-Za-z])"
)
# A line may well start with "u = ", so these count only inside one line's $...$, in a text with no backslash.
_EATEN_IN_MATHS = re.compile(r"\$[^$\n]{0,200}?(\n(?:e|u|ot|eg)|\t(?:o|an|au|op))(?=[ \d{_^=$])[^$\n]{0,200}\$")

_MONTH = r"(?:jan|feb|m[aä]r|mrz|apr|ma[iy]|jun|jul|aug|sep|o[ck]t|nov|de[cz])[a-z]{0,6}\.?"
_DATE = re.compile(
    rf"\d{{1,2}}(?:-|\. ?){_MONTH}(?:[- ]\d{{2,4}})?|{_MONTH}-\d{{1,4}}|\d{{1,2}}月\d{{1,2}}日"
    r"|(?:\d{4}([-/.])\d\d?\1\d\d?|\d\d?([-/.])\d\d?\2\d{4}|\d\d?/\d\d?/\d\d)(?:[ T]\d\d?:[\d:.+Z]+)?",
    re.IGNORECASE,
)
# What stands between the boxes of "$\boxed{1}$ or $x = \boxed{2}$".
_MARKUP = re.compile(r"\\(?:text\w*|mbox|q?quad|[ ,;!()\[\]])|[${}\s]")
_JOINED = re.compile(r"[,;]?(?:or|and)?(?:[a-z](?:_\d)?=)?", re.IGNORECASE)


class BadCell(Exception):
    """The message is the cause, as it follows a row's name."""


@dataclass(frozen=True)
class Statement:
    text: str  # of a chat, the last user turn
    messages: tuple[tuple[str, str], ...] = ()  # up to that turn
    reply: str | None = None  # what the assistant says after it, which is kept out of the prompt


def statement(value: Any) -> Statement:
    if isinstance(value, str) and _CHAT_AS_TEXT.match(value) and (value := structure(value)) is None:
        raise BadCell("the problem looks like a list of chat messages, but is not valid JSON")
    if isinstance(value, str):
        return Statement(value)
    if not isinstance(value, list) or not all(isinstance(each, dict) for each in value):
        raise BadCell("the problem is not text, nor a list of chat messages")
    turns = [_turn(each) for each in value]
    last = max((index for index, (role, _) in enumerate(turns) if role == "user"), default=None)
    if last is None or not turns[last][1].strip():
        raise BadCell("the chat has no user turn that states a problem")
    if any(role in ("system", "developer") for role, _ in turns[last:]):
        raise BadCell("the chat has a system turn after its last user turn; put it first")
    return Statement(turns[last][1], tuple(turns[: last + 1]), turns[-1][1] if turns[last + 1 :] else None)


def _turn(message: dict[Any, Any]) -> tuple[str, str]:
    fields = {str(key).casefold(): value for key, value in message.items()}
    role, content = str(fields.get("role")).strip().casefold(), fields.get("content")
    if isinstance(content, list) and all(isinstance(p, dict) and isinstance(p.get("text"), str) for p in content):
        content = "".join(part["text"] for part in content)
    if role not in _ROLES or not isinstance(content, str):
        raise BadCell(f"each chat message needs a role ({', '.join(_ROLES)}) and text as its content")
    return role, content


def check_text(text: str) -> None:
    """Refuse text that was damaged on its way into the file."""
    if len(text) > MAX_CELL_CHARACTERS:
        raise BadCell(f"it is too long: a cell has over {MAX_CELL_CHARACTERS:,} characters")
    if _SURROGATE.search(text):
        raise BadCell("it holds half of a Unicode surrogate pair")
    eaten = _EATEN.search(text) or (None if "\\" in text else _EATEN_IN_MATHS.search(text))
    if eaten:
        command = with_backslashes(eaten[eaten.lastindex or 0][:12], everywhere=True)
        raise BadCell(
            f"{command} was written with one backslash, and so became a control character; in JSON write \\{command}"
        )


def with_backslashes(text: str, everywhere: bool = False) -> str:
    """The text as its author meant it, where escapes ate the start of LaTeX commands."""
    if everywhere:
        return text.translate(str.maketrans(_ESCAPES))
    return _EATEN.sub(lambda match: with_backslashes(match[0], everywhere=True), text)


def answer_text(value: Any) -> str:
    """A cell as text, with a one-item list unwrapped and every digit as written."""
    if isinstance(value, str) and _LIST_AS_TEXT.fullmatch(value):
        value = structure(value) or value
    if isinstance(value, list) and len(value) == 1:
        value = value[0]
    return format(value, "f") if isinstance(value, Decimal) else "" if value is None else str(value)


def final_answer(text: str) -> str | None:
    """The tail after `####`, the last box, or the text itself."""
    tail = text.rpartition("####")[2]
    return (last_box(tail) or tail).strip() or None


def check_answer(value: Any) -> None:
    """Refuse a cell whose final answer the verifier might read, but not as its author meant it."""
    if isinstance(value, str) and _LIST_AS_TEXT.fullmatch(value):
        value = structure(value) or value
    if isinstance(value, dict | bool) or (isinstance(value, list) and len(value) != 1):
        raise BadCell(f"the answer {excerpt(str(value))} is not a number, a text or a list of one; write it as text")
    text = answer_text(value)
    check_text(text)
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
