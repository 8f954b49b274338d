"""Turns rows into problems: which column is the problem, and which holds the reference."""

import hashlib
import unicodedata
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from rlvr.data.answers import answer_text, check_answer, final_answer
from rlvr.data.chats import Statement, statement
from rlvr.data.damage import check_text, with_backslashes
from rlvr.data.rows import BadCell, Row, column_key, is_blank, structure
from rlvr.errors import UserError, excerpt
from rlvr.types import Problem

# The first tier that a file has is used. A dot leads into a mapping, as in verl's data sets.
_PROMPT_TIERS = (("problem", "question", "prompt"), ("messages",))
_ANSWER_TIERS = (
    ("answer", "final_answer"),
    ("ground_truth", "reward_model.ground_truth"),
    ("solution",),
    ("completion",),
)
PROMPT_COLUMNS = tuple(name for tier in _PROMPT_TIERS for name in tier)
ANSWER_COLUMNS = tuple(name for tier in _ANSWER_TIERS for name in tier)
_BARE_COLUMNS = ("problem", "question", "extra_info.question")
_SHORTEST_BARE = 12  # characters; a shorter text inside a chat may be a number or a label


@dataclass(frozen=True)
class BadRow:
    origin: str
    cause: str

    def __str__(self) -> str:
        return f"{self.origin}: {self.cause}"


@dataclass(frozen=True)
class Entry:
    """A row's problem. It keeps its identity, and so its split, even if its answer is of no use."""

    identity: str | None
    problem: Problem | BadRow


@dataclass(frozen=True)
class Fields:
    """The columns that the user has named."""

    prompt: str | None = None
    answer: str | None = None
    needs_answer: bool = True
    optional: bool = False  # a source without these columns may have the usual ones


def identity(text: str) -> str:
    """The same for problems that differ only in letter case, spacing and how accents are encoded."""
    plain = "".join(unicodedata.normalize("NFD", text).casefold().replace("\u200b", "").split())
    return hashlib.sha256(plain.encode(errors="surrogatepass")).hexdigest()


def to_entries(source: str, rows: Sequence[Row], fields: Fields) -> list[Entry]:
    columns = _columns(source, rows, fields)
    prompts = _choose(columns, fields.prompt, _PROMPT_TIERS, fields.optional)
    answers = _choose(columns, fields.answer, _ANSWER_TIERS, fields.optional)
    if not prompts:
        raise _missing(source, columns, "data.prompt_field", fields.prompt, PROMPT_COLUMNS)
    # A whole conversation may end in its solution.
    if not answers and ((fields.answer and not fields.optional) or (fields.needs_answer and prompts != ["messages"])):
        raise _missing(source, columns, "data.answer_field", fields.answer, ANSWER_COLUMNS)
    shared = [name for name in prompts if name in answers or name in ANSWER_COLUMNS]
    if shared == prompts:
        raise UserError(
            f"The column {shared[0]} of {source} holds the reference, which must never reach a prompt. "
            "Name different columns with data.prompt_field and data.answer_field."
        )
    prompts = [name for name in prompts if name not in shared]
    return [_to_entry(row, prompts, answers, fields) for row in rows]


def sealed_identities(source: str, rows: Sequence[Row], fields: Fields) -> Iterator[tuple[str, str]]:
    """(identity, origin) of whatever a row may state as its problem: sealing too much does no harm."""
    columns = _columns(source, rows, fields)
    wanted = {column_key(fields.prompt or ""), *PROMPT_COLUMNS, *_BARE_COLUMNS}
    if wanted.isdisjoint(columns):
        raise _missing(source, columns, "data.prompt_field", None, PROMPT_COLUMNS)
    for row in rows:
        texts, cause = [], row.fault
        for key, _, value in _cells(row, fields):
            try:
                texts += [statement(value).text] if key in wanted else []
            except BadCell as error:
                cause = str(error)
        if cause and not texts:
            raise UserError(f"{row.origin}: {cause}. A problem that cannot be read cannot be sealed. Correct the row.")
        yield from ((identity(form), row.origin) for text in texts for form in {text, with_backslashes(text)})


def _cells(row: Row, fields: Fields, blank: bool = False) -> Iterator[tuple[str, str, Any]]:
    """(key, name, value) of the row's cells, and of the cells of its mappings."""
    named = f"{fields.prompt} {fields.answer}"
    for name, value in row.cells.items():
        key = column_key(name)
        if blank or not is_blank(value):
            yield key, name, value
        if isinstance(value, str) and (key in ("reward_model", "extra_info") or f"{name}." in named):
            value = structure(value)
        for inner, item in value.items() if isinstance(value, dict) else ():
            if blank or not is_blank(item):
                yield f"{key}.{column_key(inner)}", f"{name}.{inner}", item


def _columns(source: str, rows: Sequence[Row], fields: Fields) -> list[str]:
    if not rows:
        raise UserError(f"{source} has no rows. Add problems to it.")
    columns = list(dict.fromkeys(key for row in rows for key, _, _ in _cells(row, fields, blank=True)))
    if not columns:
        raise UserError(f"{rows[0].origin}: {rows[0].fault or 'it is empty'}. No row of {source} can be read.")
    return columns


def _choose(columns: Collection[str], named: str | None, tiers: Sequence[Sequence[str]], optional: bool) -> list[str]:
    if named:
        tiers = [[column_key(named)], *(tiers if optional else [])]
    return next((found for tier in tiers if (found := [name for name in tier if name in columns])), [])


def _missing(source: str, columns: Sequence[str], key: str, named: str | None, usual: Sequence[str]) -> UserError:
    return UserError(
        f"{source} has no column called {named or ' or '.join(usual)}; it has {excerpt(', '.join(columns), 200)}. "
        f"Name the right one with {key}."
    )


def _to_entry(row: Row, prompts: Sequence[str], answers: Sequence[str], fields: Fields) -> Entry:
    if row.fault:
        return Entry(None, BadRow(row.origin, row.fault))
    cells, known_as = list(_cells(row, fields)), None
    try:
        stated = _statement(row.origin, cells, prompts)
        known_as = identity(stated.text)
        for text in [content for _, content in stated.messages] or [stated.text]:
            check_text(text)
        values = {name: value for key, name, value in cells if key in answers} if answers else {"": stated.reply}
        reference = _reference(row, values, fields.needs_answer)
    except BadCell as error:
        return Entry(known_as, BadRow(row.origin, str(error)))
    return Entry(known_as, Problem(stated.text, reference, row.cells, row.origin, stated.messages))


def _statement(origin: str, cells: Sequence[tuple[str, str, Any]], prompts: Sequence[str]) -> Statement:
    stated = {name: statement(value) for key, name, value in cells if key in prompts}
    if not stated:
        raise BadCell("the problem is empty")
    chosen = max(stated.values(), key=lambda each: len(each.messages))
    if chosen.text.strip(" :").casefold() in ("total", "grand total", "sum"):
        raise BadCell(f"{excerpt(chosen.text)} looks like a spreadsheet's row of totals, not a problem")
    # A chat often wraps instructions around a problem that another column has bare. The bare text identifies it.
    bare = [
        value
        for key, _, value in cells
        if chosen.messages and key in _BARE_COLUMNS and isinstance(value, str) and len(value) >= _SHORTEST_BARE
        if value.strip() in chosen.text
    ]
    if any(each.text.strip() != chosen.text.strip() and each.text not in bare for each in stated.values()):
        raise UserError(f"{origin}: the columns {' and '.join(stated)} differ. Choose one with data.prompt_field.")
    return Statement(max(bare, key=len), chosen.messages, chosen.reply) if bare else chosen


def _reference(row: Row, values: dict[str, Any], needs_answer: bool) -> str | None:
    """A user's reward function reads the row for itself, so nothing about its answers is refused."""
    references = [final_answer(answer_text(value)) for value in values.values()]
    if needs_answer:
        for name, value in values.items():
            if name in row.doubts:
                raise BadCell(f"the answer {excerpt(answer_text(value))} {row.doubts[name]}")
            check_answer(value)
        if len(set(references)) > 1:
            columns = " and ".join(values)
            raise UserError(f"{row.origin}: the columns {columns} differ. Choose one with data.answer_field.")
    return references[0] if references else None
