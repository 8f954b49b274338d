"""Turns rows into problems: which column is the problem, and which holds the reference."""

import hashlib
import json
import re
import unicodedata
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache, lru_cache
from typing import Any, NamedTuple

from rlvr.config.inputs import PromptConfig
from rlvr.config.training import SftConfig
from rlvr.data.answers import answer_text, check_answer, final_answer
from rlvr.data.chats import Statement, message_extras, statement, with_prefill
from rlvr.data.conversations import conversation, tool_schemas
from rlvr.data.damage import check_text
from rlvr.data.rows import (
    BadCell,
    CellPath,
    CoarseFloat,
    Row,
    cell_at,
    collector_paused,
    find_columns,
    is_blank,
    with_progress,
)
from rlvr.data.solutions import has_working
from rlvr.errors import UserError, excerpt
from rlvr.rewards.cells import column_key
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
_SOURCE_COLUMN = "data_source"
_SHORTEST_BARE = 12  # characters; a shorter text inside a chat may be a number or a label


@dataclass(frozen=True)
class BadRow:
    origin: str
    cause: str

    def __str__(self) -> str:
        return f"{self.origin}: {self.cause}"


class Entry(NamedTuple):
    """A row's problem. It keeps its identity, and so its split, even if its answer is of no use."""

    identity: str | None
    problem: Problem | BadRow


@dataclass(frozen=True)
class Fields:
    """How a file's columns are read."""

    prompt: str | None = None  # as the user has named them
    answer: str | None = None
    source_column: str | None = None
    optional: bool = False  # a file without these columns may have the usual ones
    source: str = ""  # of the rows that name none ...
    by_source: bool = False  # ... if this is set, or other rows name one
    needs_answer: Callable[[str], bool] = lambda source: True
    templates: PromptConfig = field(default_factory=PromptConfig)
    sft: SftConfig | None = None  # under rlvr sft


@dataclass(frozen=True)
class _Cell:
    key: str
    name: str  # as the file spells it
    value: Any


class _Reading(NamedTuple):
    """The keys of the columns that a row is read from, and what its source asks of it."""

    prompts: Sequence[str]
    answers: Sequence[str]
    sources: Sequence[str]
    written: str | None  # what rlvr sft imitates as it stands
    stating: Sequence[str]  # in place of `prompts`, under a template that is filled from columns
    source: str = ""
    needs_answer: bool = True


@lru_cache(maxsize=2**16)  # some data sets repeat each problem a hundred times
def identity(text: str) -> str:
    """The same for problems that differ only in letter case, spacing and how accents are encoded."""
    return hashlib.sha256("".join(folded(text).split()).encode(errors="surrogatepass")).hexdigest()


def folded(text: str) -> str:
    return unicodedata.normalize("NFD", text).casefold().replace("\u200b", "")


def user_turns(messages: Sequence[tuple[str, str]]) -> list[str]:
    return [content for role, content in messages if role == "user"]


def questions(text: str, messages: Sequence[tuple[str, str]]) -> str:
    """What tells a chat from others that end alike: all its user turns, or else the problem's `text`."""
    asked = user_turns(messages)
    return "\n\n".join(asked) if len(asked) > 1 else text


@collector_paused()
def to_entries(source: str, rows: Sequence[Row], fields: Fields) -> list[Entry]:
    columns = _columns(source, rows, fields)
    usual = _reading(source, rows, columns, fields)

    @cache
    def reading(name: str) -> _Reading:
        stating = stating_keys(fields.templates.of(name))
        return usual._replace(stating=stating, source=name, needs_answer=fields.needs_answer(name))

    keys = [*usual.prompts, *usual.answers, *usual.sources, *usual.stating, *_BARE_COLUMNS]
    keys += [usual.written, "tools"] if usual.written else []
    used = {path: key for path, key in columns.items() if key in keys}
    entries, first_copies = [], dict[object, Entry]()
    spellings = zip(*(_spellings(rows, path) for path in used), strict=True)
    for row, spelling in zip(with_progress(rows, "Checking problems", len(rows)), spellings, strict=True):
        content = (spelling, row.fault, row.doubts)
        if (first := first_copies.get(content)) is not None:
            entries.append(_copy(first, row))
        elif cells := _cells(row, used):
            name = next((str(cell.value).strip() for cell in cells if cell.key in usual.sources), usual.source)
            entries.append(first_copies.setdefault(content, _to_entry(row, cells, reading(name))))
        elif row.fault or not all(map(is_blank, row.cells.values())):
            entries.append(Entry(None, BadRow(row.origin, row.fault or "the problem is empty")))
    if not entries:
        raise UserError(f"{source} has only empty rows. Add problems to it.")
    return entries


def sealed_statements(source: str, rows: Sequence[Row], fields: Fields) -> Iterator[tuple[Statement, str]]:
    """With its origin, whatever a row may state as its problem: sealing too much does no harm."""
    wanted = {column_key(fields.prompt or ""), *PROMPT_COLUMNS, *_BARE_COLUMNS}
    found = _columns(source, rows, fields)
    columns = {path: key for path, key in found.items() if key in wanted}
    templates = map(fields.templates.of, ("", *fields.templates.by_source))
    stating = [keys for keys in map(stating_keys, templates) if {*keys} & {*found.values()}]
    if not (columns or stating):
        raise _missing(source, rows, "data.prompt_field", None, PROMPT_COLUMNS)
    for row in with_progress(rows, "Sealing problems", len(rows)):
        stated, cause = [], row.fault
        for cell in _cells(row, columns):
            try:
                stated.append(statement(cell.value))
            except BadCell as error:
                cause = str(error)
        stated += map(Statement, filter(None, (_from_columns(_cells(row, found), keys) for keys in stating)))
        if cause and not stated:
            raise UserError(f"{row.origin}: {cause}. A problem that cannot be read cannot be sealed. Correct the row.")
        yield from ((wording, row.origin) for wording in stated)


def _columns(source: str, rows: Sequence[Row], fields: Fields) -> dict[CellPath, str]:
    """Where the rows have a column that may matter, and its key."""
    if not rows:
        raise UserError(f"{source} has no rows. Add problems to it.")
    if not any(row.cells for row in rows):
        raise UserError(f"{rows[0].origin}: {rows[0].fault or 'it is empty'}. No row of {source} can be read.")
    of_sft = (fields.sft.solution_field, "tools") if fields.sft else ()
    named = [column_key(name) for name in (fields.prompt, fields.answer, fields.source_column, *of_sft) if name]
    keys = [*named, *PROMPT_COLUMNS, *ANSWER_COLUMNS, *_BARE_COLUMNS, _SOURCE_COLUMN, *stating_keys(fields.templates)]
    columns = {path: key for key, path in find_columns([row.cells for row in rows], keys)}
    if {"text", "test_list"} <= rows[0].cells.keys() and not {"text", *PROMPT_COLUMNS} & {*columns.values()}:  # MBPP
        columns[("text",)] = "problem"
    return columns


def _reading(source: str, rows: Sequence[Row], columns: Mapping[CellPath, str], fields: Fields) -> _Reading:
    """Of a file, whose rows may each name a source. Refuses one that lacks a column."""
    prompts = _choose(columns, fields.prompt, _PROMPT_TIERS, fields.optional)
    answers = _choose(columns, fields.answer, _ANSWER_TIERS, fields.optional)
    sources = _choose(columns, fields.source_column, [[_SOURCE_COLUMN]], fields.optional)
    stating = stating_keys(fields.templates if sources else fields.templates.of(fields.source))
    if fields.source_column and not (sources or fields.optional):
        raise _missing(source, rows, "data.source_field", fields.source_column, ())
    if not (prompts or {*columns.values()} & {*stating}):
        raise _missing(source, rows, "data.prompt_field", fields.prompt, stating or PROMPT_COLUMNS)
    if written := _written_column(rows, {*columns.values()}, answers, fields):
        answers = [key for key in answers if key != written or fields.answer]
    # A whole conversation may end in its solution. Where rows choose their rewards, each is asked by itself.
    spared = written or prompts == ["messages"] or (sources and fields.by_source)
    if not answers and ((fields.answer and not fields.optional) or (fields.needs_answer(fields.source) and not spared)):
        other = " If these problems need another reward, give it in reward.by_source." * fields.by_source
        other += " To imitate a column of responses, name it with sft.solution_field." * bool(fields.sft)
        raise UserError(f"{_missing(source, rows, 'data.answer_field', fields.answer, ANSWER_COLUMNS)}{other}")
    shared = [name for name in prompts if name in answers or name in ANSWER_COLUMNS]
    if prompts and shared == prompts:
        raise UserError(
            f"The column {shared[0]} of {source} holds the reference, which must never reach a prompt. "
            "Name different columns with data.prompt_field and data.answer_field."
        )
    prompts = [name for name in prompts if name not in shared]
    return _Reading(prompts, answers, sources, written, stating, fields.source if sources or fields.by_source else "")


def _written_column(rows: Sequence[Row], keys: Collection[str], answers: Sequence[str], fields: Fields) -> str | None:
    """The column that rlvr sft imitates as it stands, unless the file has worked solutions for a reward to check."""
    if not (sft := fields.sft) or sft.target not in ("solution", "as_written"):
        return None
    if sft.solution_field:
        candidates, worked = [column_key(sft.solution_field)], bool(answers) or not fields.needs_answer(fields.source)
    else:
        candidates = ["completion", "messages", "solution"]
        worked = "solution" in keys or any(has_working(row.cells) for row in rows[:1000])
    return None if worked and sft.target == "solution" else next((key for key in candidates if key in keys), None)


def stating_keys(prompt: PromptConfig) -> list[str]:
    """The keys of the columns that state a problem under any of its templates."""
    templates = [prompt, *map(prompt.of, prompt.by_source)]
    return sorted({column_key(name) for template in templates for name in template.stating_columns})


def _from_columns(cells: Sequence[_Cell], keys: Sequence[str]) -> str:
    """A problem that no one column states. The template's words are left out, so that they change no split or seal."""

    def spelt(value: Any) -> str:
        text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
        return re.sub(r"\A(-?\d+)\.0+\Z", r"\1", text)  # pandas writes 7.0 in a column that has a gap

    values = dict(sorted((cell.key, spelt(cell.value)) for cell in cells if cell.key in keys))
    if values.keys() == {"nums", "target"} and re.fullmatch(r"[\s\[(]*(\d{1,18}\b(\.0)?[\s,;\])]*)+", values["nums"]):
        values["nums"] = str(sorted(map(int, re.findall(r"(?<![.\d])\d+", values["nums"]))))  # one puzzle in any order
    return "\n".join(f"{key}: {text}" if len(values) > 1 else text for key, text in values.items())


def _cells(row: Row, columns: Mapping[CellPath, str]) -> list[_Cell]:
    cells = (_Cell(key, ".".join(path), cell_at(row.cells, path)) for path, key in columns.items())
    return [cell for cell in cells if not is_blank(cell.value)]


def _spellings(rows: Sequence[Row], path: CellPath) -> list[int]:
    """A number for each row, the same where this column is written alike. 1.0 and 1.00 are not."""
    values = [cell_at(row.cells, path) for row in rows]
    numbers: dict[tuple[type, str], int] = {}
    objects = dict(zip(map(id, values), values, strict=True))  # copies often share one object
    by_id = {key: numbers.setdefault((type(value), str(value)), len(numbers)) for key, value in objects.items()}
    return [by_id[id(value)] for value in values]


def _choose(
    columns: Mapping[CellPath, str], named: str | None, tiers: Sequence[Sequence[str]], optional: bool
) -> list[str]:
    if named:
        tiers = [[column_key(named)], *(tiers if optional else [])]
    return next((found for tier in tiers if (found := [name for name in tier if name in columns.values()])), [])


def _missing(source: str, rows: Sequence[Row], key: str, named: str | None, usual: Sequence[str]) -> UserError:
    def names(cells: Mapping[str, Any]) -> Iterator[str]:
        for name, value in cells.items():
            yield from (f"{name}.{inner}" for inner in names(value)) if value and isinstance(value, dict) else [name]

    columns = ", ".join(dict.fromkeys(name for row in rows[:1000] for name in names(row.cells)))
    return UserError(
        f"{source} has no column called {named or ' or '.join(usual)}; it has {excerpt(columns, 200)}. "
        f"Name the right one with {key}."
    )


def _to_entry(row: Row, cells: Sequence[_Cell], reading: _Reading) -> Entry:
    known_as, answers = None, reading.answers
    try:
        stated = _statement(row.origin, cells, reading)
        known_as = identity(questions(stated.text, stated.messages))
        if reading.written:
            return Entry(known_as, _imitated(row, cells, reading, stated))
        for text in [content for _, content in stated.messages] or [stated.text]:
            check_text(text)
        if answers:
            values = {cell.name: cell.value for cell in cells if cell.key in answers}
        else:
            values = {"": None if stated.is_unfinished else stated.reply}
        reference = _reference(row, values, reading.needs_answer)
        whole = reading.prompts == ["messages"]
        stated = with_prefill(stated, reference if answers else None, whole_conversation=whole)
    except BadCell as error:
        return Entry(known_as, BadRow(row.origin, str(error)))
    problem = Problem(
        stated.text,
        reference,
        row.cells,
        row.origin,
        stated.messages,
        message_extras=stated.extras,
        ends_in_own_results=stated.goes_on and stated.messages[-1][0] == "tool",
        source=reading.source,
    )
    return Entry(known_as, problem)


def _imitated(row: Row, cells: Sequence[_Cell], reading: _Reading, stated: Statement) -> Problem:
    """Its problem is all that the user asks. An answer serves only to measure accuracy, so a bad one is left out."""
    values = {cell.key: cell.value for cell in cells}
    turns = conversation(values.get(reading.written or ""), stated)
    asked = max(at for at, turn in enumerate(turns) if turn["role"] == "user") + 1
    chat = stated.messages or len(turns) > 2 or turns[0]["content"] != stated.text or "tool_calls" in turns[1]
    messages = tuple((turn["role"], turn["content"]) for turn in turns[:asked]) if chat else ()
    extras = tuple(message_extras(turn["role"], turn) for turn in turns[:asked])
    reference = None
    with suppress(BadCell):
        answers = {cell.name: cell.value for cell in cells if cell.key in reading.answers}
        reference = _reference(row, answers, reading.needs_answer)
    return Problem(
        questions(stated.text, stated.messages),
        reference,
        row.cells,
        row.origin,
        messages,
        message_extras=extras if any(extras) else (),
        source=reading.source,
        tools=tool_schemas(values.get("tools")),
        conversation=turns,
    )


def _copy(first: Entry, row: Row) -> Entry:
    """The entry of a row that repeats an earlier one's problem and answer. Its other cells may differ."""
    read = first.problem
    if isinstance(read, BadRow):
        return Entry(first.identity, BadRow(row.origin, read.cause))
    # dataclasses.replace takes three times as long, and there may be millions of copies.
    attributes: dict[str, Any] = {**vars(read), "row": row.cells, "origin": row.origin}
    return Entry(first.identity, Problem(**attributes))


def _statement(origin: str, cells: Sequence[_Cell], reading: _Reading) -> Statement:
    stated = {cell.name: statement(cell.value) for cell in cells if cell.key in reading.prompts}
    if not stated and (text := _from_columns(cells, reading.stating)):
        for cell in cells:
            _check_is_problem(str(cell.value) if cell.key in reading.stating else "", among_columns=True)
        return Statement(text)
    if not stated:
        raise BadCell("the problem is empty")
    chosen = max(stated.values(), key=lambda candidate: len(candidate.messages))
    _check_is_problem(chosen.text)
    # A chat often wraps instructions around a problem that another column has bare. The bare text identifies it.
    bare = [
        cell.value
        for cell in cells
        if chosen.messages and cell.key in _BARE_COLUMNS and isinstance(cell.value, str)
        if len(cell.value) >= _SHORTEST_BARE and cell.value.strip() in chosen.text
    ]
    if any(other.text.strip() != chosen.text.strip() and other.text not in bare for other in stated.values()):
        raise UserError(f"{origin}: the columns {' and '.join(stated)} differ. Choose one with data.prompt_field.")
    return replace(chosen, text=max(bare, key=len)) if bare else chosen


def _check_is_problem(text: str, among_columns: bool = False) -> None:
    """Beside other columns, `sum` may well be the name of an operation."""
    if text.strip(" :").casefold() in ("total", "grand total", *(() if among_columns else ("sum",))):
        raise BadCell(f"{excerpt(text)} looks like a spreadsheet's row of totals, not a problem")
    if text.strip() == "```":
        raise BadCell("it is the end of a Markdown code block, not a problem")


def _reference(row: Row, values: dict[str, Any], needs_answer: bool) -> str | None:
    """A user's reward function reads the row for itself, so nothing about its answers is refused."""
    references = [final_answer(answer_text(value)) for value in values.values()]
    if needs_answer:
        for name, value in values.items():
            if doubt := _doubt(row, name, value):
                raise BadCell(f"the answer {excerpt(answer_text(value))} {doubt}")
            check_answer(value)
        if len(set(references)) > 1:
            columns = " and ".join(values)
            raise UserError(f"{row.origin}: the columns {columns} differ. Choose one with data.answer_field.")
    return references[0] if references else None


def _doubt(row: Row, name: str, value: Any) -> str | None:
    if any(isinstance(item, CoarseFloat) for item in (value if isinstance(value, list) else [value])):
        return "is stored as a float, which loses digits of a number this large; store the column as text"
    return dict(row.doubts).get(name)
