"""JSON and JSON Lines, in the layouts that people and pandas write."""

import json
import re
from collections.abc import Collection, Iterator
from typing import Any

from rlvr.data.rows import (
    MAX_NESTING,
    TOO_DEEP,
    Row,
    WrittenFloat,
    check_row_count,
    collector_paused,
    is_too_deep,
    with_progress,
)
from rlvr.errors import UserError, excerpt, first_line
from rlvr.rewards.cells import column_key

_DECODER = json.JSONDecoder(parse_float=WrittenFloat)
_DOCUMENT = re.compile(r"\s*(?:\[|\{[ \t]*\n)")  # an array, or an object that is laid out on several lines
_SPACE = re.compile(r"\s*")
_TEN_DECIMALS = re.compile(r"-?\d+\.\d{10}")


@collector_paused()
def json_rows(source: str, name: str, text: str, prompt_columns: Collection[str]) -> list[Row]:
    """`source` names the file in a refusal, and `name` in its rows."""
    try:
        first, end = _DECODER.raw_decode(text, _after_space(text, 0))
        if _after_space(text, end) == len(text):
            return _document_rows(source, name, first, prompt_columns)
        if _DOCUMENT.match(text):
            return _rows(source, name, list(_documents(text)))
    except (ValueError, RecursionError) as error:
        if _DOCUMENT.match(text):
            line = f", line {error.lineno}" if isinstance(error, json.JSONDecodeError) else ""
            raise UserError(f"{source}{line}: {_fault(error)}.") from error
    check_row_count(source, text.count("\n"))
    lines = text.split("\n")
    numbered = enumerate(with_progress(lines, "Reading rows", len(lines)), 1)
    return [_line_row(f"{name}, row {number}", line) for number, line in numbered if line.strip()]


def _after_space(text: str, start: int) -> int:
    return space.end() if (space := _SPACE.match(text, start)) else start


def _documents(text: str) -> Iterator[Any]:
    """The rows of several arrays or indented objects in a row, as `jq` and `cat` leave them."""
    end = 0
    while (start := _after_space(text, end)) < len(text):
        value, end = _DECODER.raw_decode(text, start)
        yield from value if isinstance(value, list) else [value]


def _line_row(origin: str, line: str) -> Row:
    try:
        value = _DECODER.decode(line.lstrip("\ufeff"))  # where two files were joined, the second has its mark
    except (ValueError, RecursionError) as error:
        return Row(origin, {}, _fault(error))
    return _row(origin, value, may_be_deep=line.count("[") + line.count("{") > MAX_NESTING)


def _row(origin: str, value: Any, may_be_deep: bool = True) -> Row:
    if not isinstance(value, dict):
        return Row(origin, {}, "it is not a JSON object")
    return Row(origin, {}, TOO_DEEP) if may_be_deep and is_too_deep(value) else Row(origin, value)


def _rows(source: str, name: str, values: list[Any]) -> list[Row]:
    check_row_count(source, len(values))
    numbered = enumerate(with_progress(values, "Reading rows", len(values)), 1)
    return [_row(f"{name}, row {number}", value) for number, value in numbered]


def _document_rows(source: str, name: str, document: Any, prompt_columns: Collection[str]) -> list[Row]:
    if not isinstance(document, dict):
        return _rows(source, name, document if isinstance(document, list) else [document])
    heads = {*prompt_columns, *(column.partition(".")[0] for column in prompt_columns)}
    if prompts := [key for key in document if column_key(key) in heads]:
        if (rows := _by_column(document, document[prompts[0]])) is None:
            return _rows(source, name, [document])
        return [_doubting_pandas(row) for row in _rows(source, name, rows)]
    names, data = document.get("columns", []), document.get("data", [])
    if _all(names, str) and _all(data, list) and {len(values) for values in data} == {len(names)}:
        rows = [dict(zip(names, values, strict=True)) for values in data]
        return [_doubting_pandas(row) for row in _rows(source, name, rows)]
    lists = [key for key, value in document.items() if _has_problems(value, heads)]
    if len(lists) > 1:  # they may be a training and a test set
        raise UserError(f"{source} has problems under each of {excerpt(', '.join(lists))}. Save each in its own file.")
    if lists:
        return _rows(source, name, document[lists[0]])
    by_id = list(document.values())
    unnamed = [value for value in by_id if _all(value, dict)]  # their columns are listed when none is the problem's
    return _rows(source, name, by_id if _has_problems(by_id, heads) else unnamed[0] if unnamed else [document])


def _by_column(document: dict[str, Any], problems: Any) -> list[dict[str, Any]] | None:
    """The rows, if each column lists its values, or maps row labels to them as pandas' `to_json()` does."""
    columns = list(document.values())
    if _all(columns, dict) and all(column.keys() == problems.keys() for column in columns):
        return [{name: column[label] for name, column in document.items()} for label in problems]
    is_chat = _all(problems, dict)
    if _all(columns, list) and not is_chat and all(len(column) == len(problems) for column in columns):
        return [dict(zip(document, values, strict=True)) for values in zip(*columns, strict=True)]
    return None


def _doubting_pandas(row: Row) -> Row:
    doubt = "may be rounded, as pandas writes ten decimals at most; store the column as text"
    cut = [key for key, value in row.cells.items() if isinstance(value, float) and _TEN_DECIMALS.fullmatch(str(value))]
    return Row(row.origin, row.cells, row.fault, tuple((key, doubt) for key in cut))


def _all(values: Any, kind: type) -> bool:
    return isinstance(values, list) and bool(values) and all(isinstance(value, kind) for value in values)


def _has_problems(values: Any, heads: Collection[str]) -> bool:
    rows = values if isinstance(values, list) else []
    return any(column_key(key) in heads for row in rows if isinstance(row, dict) for key in row)


def _fault(error: Exception) -> str:
    if isinstance(error, RecursionError):
        return TOO_DEEP
    cause = f"{error.msg}, column {error.colno}" if isinstance(error, json.JSONDecodeError) else first_line(error)
    if "escape" in cause:
        return rf"it is not valid JSON ({cause}); write each backslash twice, as in \\sqrt"
    return f"it is not valid JSON ({cause}); the file must be one array of objects, or one object a line"
