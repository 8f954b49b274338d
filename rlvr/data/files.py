"""Reads a local data file into rows, without retyping anything: `007` and `1/2` stay as written."""

import json
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from rlvr.data.rows import Row, WrittenFloat
from rlvr.data.tables import table_rows
from rlvr.errors import UserError, first_line

MAX_FILE_BYTES = 2**30
_SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet")


def read_rows(path: Path, prompt_columns: Collection[str], answer_columns: Collection[str]) -> list[Row]:
    """The names of the columns serve to find a table's header."""
    suffix = path.suffix.lower()
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise UserError(f"{path} is larger than {MAX_FILE_BYTES // 2**30} GiB. Use a part of it.")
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
        return table_rows(path, text, prompt_columns, answer_columns)
    return list(_json_rows(path, text))


def _parquet_rows(path: Path) -> list[Row]:
    import pyarrow.parquet

    from rlvr.data.arrow import arrow_rows

    try:
        with path.open("rb") as file:
            return arrow_rows(path.name, pyarrow.parquet.ParquetFile(file).read())
    except (pyarrow.ArrowException, ValueError, OverflowError) as error:
        raise UserError(f"{path} is not valid Parquet: {first_line(error)}. Export it again.") from error


def _json_rows(path: Path, text: str) -> Iterator[Row]:
    decode = json.JSONDecoder(parse_float=WrittenFloat).decode

    def row(number: int, value: Any) -> Row:
        origin = f"{path.name}, row {number}"
        return Row(origin, value) if isinstance(value, dict) else Row(origin, {}, "it is not a JSON object")

    if text.lstrip().startswith("["):
        try:
            values = decode(text)
        except (ValueError, RecursionError) as error:
            line = f", line {error.lineno}" if isinstance(error, json.JSONDecodeError) else ""
            raise UserError(f"{path}{line}: {_json_fault(error)}.") from error
        yield from (row(number, value) for number, value in enumerate(values, 1))
        return
    for number, line in enumerate(text.split("\n"), 1):
        try:
            if line.strip():
                yield row(number, decode(line))
        except (ValueError, RecursionError) as error:
            yield Row(f"{path.name}, row {number}", {}, _json_fault(error))


def _json_fault(error: Exception) -> str:
    cause = f"{error.msg}, column {error.colno}" if isinstance(error, json.JSONDecodeError) else first_line(error)
    if "escape" in cause:
        return rf"it is not valid JSON ({cause}); write each backslash twice, as in \\sqrt"
    return f"it is not valid JSON ({cause}); the file must be one array of objects, or one object a line"
