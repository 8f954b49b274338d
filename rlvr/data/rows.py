"""A row as a file or the hub holds it, before any column has a meaning."""

import gc
import json
import sys
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import chain
from typing import Any, NamedTuple, TypeVar

from rich.console import Console
from rich.progress import track

from rlvr.errors import UserError
from rlvr.rewards.cells import column_key, python_literal

MAX_ROWS = 5_000_000  # DAPO-Math has 1.8 million
MAX_CELL_CHARACTERS = 1_000_000  # far past any context; refused before the slow work of parsing or tokenising
MAX_NESTING = 100  # a row is copied for each call of a reward, which Python cannot do at a few hundred levels
TOO_DEEP = f"its lists and mappings are nested more than {MAX_NESTING} deep"
_ROWS_WORTH_A_BAR = 50_000

T = TypeVar("T")
CellPath = tuple[str, ...]  # the name of a column, then those that lead into its mappings


class Row(NamedTuple):
    origin: str
    cells: Mapping[str, Any]
    fault: str | None = None  # why the row cannot be read at all
    doubts: tuple[tuple[str, str], ...] = ()  # a column, and why its value cannot be trusted as an answer


class BadCell(Exception):
    """The message is the cause, as it follows a row's name."""


class WrittenFloat(float):
    """A JSON number that remembers its digits, since a float would round a long answer."""

    def __init__(self, text: str) -> None:
        self._text = text

    def __str__(self) -> str:
        return self._text

    __repr__ = __str__


class CoarseFloat(float):
    """A number so large that the type which stored it skips integers."""


def stored_float(value: float, bits: int) -> float:
    return CoarseFloat(value) if abs(value) >= {16: 2**11, 32: 2**24}.get(bits, 2**53) else value


def check_row_count(source: str, count: int) -> None:
    if count > MAX_ROWS:
        raise UserError(f"{source} has more than {MAX_ROWS:,} rows. Use a part of it.")


def is_too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(MAX_NESTING + 1):
        holders = {id(item): item for item in level if isinstance(item, dict | list | tuple)}.values()
        if not holders:
            return False
        level = [item for holder in holders for item in (holder.values() if isinstance(holder, dict) else holder)]
    return True


def with_progress(rows: Iterable[T], label: str, total: int) -> Iterable[T]:
    """Shows a bar while many rows are gone through, if someone is watching."""
    if total < _ROWS_WORTH_A_BAR or not sys.stderr.isatty():
        return rows
    return track(rows, label, total, console=Console(stderr=True), transient=True, refresh_per_second=2)


@contextmanager
def collector_paused() -> Iterator[None]:
    """While millions of rows are made, Python would search them for garbage again and again."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def look_up(row: Mapping[str, Any], column: str) -> Any:
    """The row's value in a column such as `level` or `extra_info.level`, or None if it has none."""
    values = (cell_at(row, path) for _, path in find_columns([row], [column_key(column)]))
    return next((value for value in values if not is_blank(value)), None)


def find_columns(rows: Sequence[Mapping[str, Any]], keys: Collection[str]) -> Iterator[tuple[str, CellPath]]:
    """Each key that the rows have, in each of its spellings. A dot is part of a name, or leads into a mapping."""
    for name in dict.fromkeys(chain.from_iterable(rows)):
        key = column_key(name)
        if key in keys:
            yield key, (name,)
        if inner := [wanted.removeprefix(f"{key}.") for wanted in keys if wanted.startswith(f"{key}.")]:
            mappings = [_mapping(row.get(name)) for row in rows]
            yield from ((f"{key}.{rest}", (name, *path)) for rest, path in find_columns(mappings, inner))


def cell_at(row: Mapping[str, Any], path: CellPath) -> Any:
    value = row.get(path[0])
    for name in path[1:]:
        value = _mapping(value).get(name)
    return value


def _mapping(value: Any) -> Mapping[str, Any]:
    """A table holds a mapping as text."""
    if isinstance(value, str):
        value = structure(value)
    return value if isinstance(value, dict) else {}


def is_blank(value: Any) -> bool:
    """NaN is how pandas writes a missing value."""
    return value is None or value != value or (isinstance(value, str) and not value.strip())


def structure(text: str) -> Any:
    """The list or mapping in a text cell, spelt as JSON or, as pandas does, as Python. None if it is neither."""
    try:
        return json.loads(text, parse_float=WrittenFloat)
    except (ValueError, RecursionError):
        return python_literal(text) if len(text) <= MAX_CELL_CHARACTERS else None


def unpadded(value: Any, kept: str | None = None) -> Any:
    """Arrow gives each mapping in a column the keys of all the others, as None. The key `kept` may well be None."""
    if isinstance(value, dict):
        return {key: unpadded(item, kept) for key, item in value.items() if item is not None or key == kept}
    return [unpadded(item, kept) for item in value] if isinstance(value, list) else value
