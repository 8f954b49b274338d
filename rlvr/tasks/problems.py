"""Turns rows into problems: which column is the problem, and what in the other is the reference."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

from rlvr.errors import UserError, excerpt
from rlvr.rewards.extraction import last_box
from rlvr.tasks.files import Row, column_key
from rlvr.types import Problem

PROMPT_COLUMNS = ("problem", "question", "prompt")


@dataclass(frozen=True)
class BadRow:
    origin: str
    cause: str

    def __str__(self) -> str:
        return f"{self.origin}: {self.cause}"


def identity(problem: Problem) -> str:
    """The same for problems that differ only in letter case and spacing."""
    return hashlib.sha256("".join(problem.text.casefold().split()).encode()).hexdigest()


def to_problems(
    source: str, rows: Sequence[Row], prompt_field: str | None, answer_field: str | None, needs_answer: bool
) -> list[Problem | BadRow]:
    if not rows:
        raise UserError(f"{source} has no rows. Add problems to it.")
    columns = list(dict.fromkeys(column_key(name) for row in rows for name in row.cells))
    if not columns:
        raise UserError(f"{rows[0].origin}: {rows[0].fault or 'it is empty'}. No row of {source} can be read.")

    def present(key: str, given: str | None, usual: Sequence[str], required: bool) -> list[str]:
        wanted = [column_key(given)] if given else usual
        found = [name for name in wanted if name in columns]
        if not found and (required or given):
            raise UserError(
                f"{source} has no column called {' or '.join(wanted)}; it has {excerpt(', '.join(columns), 200)}. "
                f"Name the right one with {key}."
            )
        return found

    prompts = present("data.prompt_field", prompt_field, PROMPT_COLUMNS, True)
    answers = present("data.answer_field", answer_field, ("answer", "final_answer", "solution"), needs_answer)
    if len(answers) > 1:  # a worked solution is the last resort
        answers = [name for name in answers if name != "solution"]
    return [_to_problem(row, prompts, answers) for row in rows]


def _to_problem(row: Row, prompts: Sequence[str], answers: Sequence[str]) -> Problem | BadRow:
    if row.fault:
        return BadRow(row.origin, row.fault)
    cells = [(column_key(name), name, value) for name, value in row.cells.items() if not _blank(value)]
    texts = {name: value for key, name, value in cells if key in prompts}
    references = {name: _reference(value) for key, name, value in cells if key in answers}
    for key, values in (("data.prompt_field", texts), ("data.answer_field", references)):
        if len({str(value).strip() for value in values.values()}) > 1:
            raise UserError(f"{row.origin}: the columns {' and '.join(values)} differ. Choose one with {key}.")
    text, reference = next(iter(texts.values()), None), next(iter(references.values()), None)
    if not isinstance(text, str):
        return BadRow(row.origin, "the problem is empty" if text is None else "the problem is not text")
    if any("\ud800" <= character <= "\udfff" for character in set(text + (reference or ""))):
        return BadRow(row.origin, "it holds half of a Unicode surrogate pair")
    if reference and any(name in row.ambiguous for name in references):
        return BadRow(
            row.origin,
            f"in a file with semicolons, the answer {excerpt(reference)} may have a decimal mark or a thousands "
            "separator; write it as a plain integer or a fraction, or save the file with commas",
        )
    return Problem(text, reference, row.cells, row.origin)


def _blank(value: Any) -> bool:
    return value is None or (isinstance(value, str) and not value.strip())


def _reference(value: Any) -> str | None:
    """The final answer in a cell: the tail after `####`, the last box, or the cell itself."""
    if isinstance(value, list) and len(value) == 1:
        value = value[0]
    text = format(value, "f") if isinstance(value, Decimal) else str(value)
    tail = text.rpartition("####")[2]
    return (last_box(tail) or tail).strip() or None
