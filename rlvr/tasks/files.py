"""Reads a local data file into rows, without retyping anything: `007` and `1/2` stay as written."""

import csv
import io
import json
import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from rlvr.errors import UserError, excerpt, first_line

MAX_FILE_BYTES = 2**30
MAX_ROWS_ABOVE_HEADER = 20
_SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet")
# Spreadsheets separate with semicolons where the decimal mark is a comma, so these have two readings.
_TWO_READINGS = re.compile(r"\W*[1-9][0-9]{0,2}[.,][0-9]{3}\W*")


@dataclass(frozen=True)
class Row:
    origin: str
    cells: Mapping[str, Any]
    fault: str | None = None  # why the row cannot be read at all
    ambiguous: Collection[str] = ()  # columns whose number has two readings


class _WrittenFloat(float):
    """A JSON number that remembers its digits, since a float would round a long answer."""

    def __init__(self, text: str) -> None:
        self._text = text

    def __str__(self) -> str:
        return self._text


def column_key(name: object) -> str:
    """Column names match whatever their letter case and spacing."""
    return "_".join(str(name).casefold().split())


def read_rows(path: Path, prompt_columns: Collection[str]) -> list[Row]:
    """A table's header is its first row that has one of `prompt_columns`."""
    suffix = path.suffix.lower()
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise UserError(f"{path} is larger than {MAX_FILE_BYTES // 2**30} GiB. Train on a part of it.")
        if suffix not in _SUFFIXES or path.is_dir():
            raise UserError(f"{path} is not a data file that rlvr reads. Use one of {', '.join(_SUFFIXES)}.")
        if suffix == ".parquet":
            return _parquet_rows(path)
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise UserError(f"{path} cannot be read: {error.strerror or first_line(error)}. Check the path.") from error
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise UserError(f"{path}, line {line}: the text is not UTF-8. Save the file as UTF-8.") from error
    if suffix in (".csv", ".tsv"):
        return list(_table_rows(path, text, prompt_columns))
    return list(_json_rows(path, text))


def _parquet_rows(path: Path) -> list[Row]:
    import pyarrow.parquet

    try:
        with path.open("rb") as file:
            records = pyarrow.parquet.ParquetFile(file).read().to_pylist()
    except pyarrow.ArrowException as error:
        raise UserError(f"{path} is not valid Parquet: {first_line(error)}. Export it again.") from error
    return [Row(f"{path.name}, row {number}", cells) for number, cells in enumerate(records, 1)]


def _json_rows(path: Path, text: str) -> Iterator[Row]:
    def row(number: int, value: Any) -> Row:
        origin = f"{path.name}, row {number}"
        return Row(origin, value) if isinstance(value, dict) else Row(origin, {}, "it is not a JSON object")

    if text.lstrip().startswith("["):
        try:
            values = json.loads(text, parse_float=_WrittenFloat)
        except (ValueError, RecursionError) as error:
            raise UserError(f"{path} is not valid JSON: {first_line(error)}. Correct it.") from error
        yield from (row(number, value) for number, value in enumerate(values, 1))
        return
    for number, line in enumerate(text.split("\n"), 1):
        try:
            if line.strip():
                yield row(number, json.loads(line, parse_float=_WrittenFloat))
        except (ValueError, RecursionError) as error:
            cause = (
                f"{error.msg}, column {error.colno}" if isinstance(error, json.JSONDecodeError) else first_line(error)
            )
            fault = f"it is not valid JSON ({cause}); the file must be one array, or one object a line"
            yield Row(f"{path.name}, row {number}", {}, fault)


def _table_rows(path: Path, text: str, prompt_columns: Collection[str]) -> Iterator[Row]:
    csv.field_size_limit(MAX_FILE_BYTES)
    delimiter, number = _find_header(path, text, prompt_columns)
    # Strict, or an unclosed quote would swallow the rows after it.
    records = islice(_records(text, delimiter, strict=True), number - 1, None)
    try:
        header = [name.strip() for name in next(records)]
        keys = [column_key(name) for name in header if name]
        if repeated := [key for key in keys if keys.count(key) > 1]:
            raise UserError(f"{path}, row {number}: two columns are called {excerpt(repeated[0])}. Rename one.")
        width = max(index for index, name in enumerate(header) if name) + 1
        for record in records:
            number += 1
            origin = f"{path.name}, row {number}"
            cells = {name: cell for name, cell in zip(header, record, strict=False) if name}
            if any(cell.strip() for cell in record[width:]):
                yield Row(origin, {}, f"it has more cells than the header; quote a cell that holds {delimiter!r}")
            elif any(cell.strip() for cell in record) and [cell.strip() for cell in record] != header:
                ambiguous = [name for name, cell in cells.items() if delimiter == ";" and _TWO_READINGS.fullmatch(cell)]
                yield Row(origin, cells, ambiguous=ambiguous)
    except csv.Error as error:
        raise UserError(f"{path}, row {number + 1}: {first_line(error)}. Check its quotation marks.") from error


def _find_header(path: Path, text: str, prompt_columns: Collection[str]) -> tuple[str, int]:
    """The delimiter and the header's row number. The fullest candidate wins, since a title may be "Problem"."""
    candidates = []
    for delimiter in "\t,;|" if path.suffix.lower() == ".tsv" else ",;\t|":
        records = islice(_records(text, delimiter, strict=False), MAX_ROWS_ABOVE_HEADER + 1)
        for number, record in enumerate(records, 1):
            if any(column_key(cell) in prompt_columns for cell in record):
                candidates.append((sum(bool(cell.strip()) for cell in record), delimiter, number))
    if not candidates:
        raise UserError(
            f"{path} has no header with a column called {' or '.join(prompt_columns)}. "
            "Add one, or name the problem's column with data.prompt_field."
        )
    return max(candidates, key=lambda candidate: candidate[0])[1:]


def _records(text: str, delimiter: str, strict: bool) -> Iterator[list[str]]:
    return csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=strict)
