"""A row as a file or the hub holds it, before any column has a meaning."""

import ast
import json
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

MAX_CELL_CHARACTERS = 1_000_000  # far past any context; refused before the slow work of parsing or tokenising


@dataclass(frozen=True)
class Row:
    origin: str
    cells: Mapping[str, Any]
    fault: str | None = None  # why the row cannot be read at all
    doubts: Mapping[str, str] = field(default_factory=dict)  # column: why its value cannot be trusted as an answer


class BadCell(Exception):
    """The message is the cause, as it follows a row's name."""


class WrittenFloat(float):
    """A JSON number that remembers its digits, since a float would round a long answer."""

    def __init__(self, text: str) -> None:
        self._text = text

    def __str__(self) -> str:
        return self._text


def column_key(name: object) -> str:
    """Column names match whatever their letter case and spacing."""
    return "_".join(str(name).casefold().replace("-", " ").split())


def is_blank(value: Any) -> bool:
    """NaN is how pandas writes a missing value."""
    return value is None or value != value or (isinstance(value, str) and not value.strip())


def structure(text: str) -> Any:
    """The list or mapping in a text cell, spelt as JSON or, as pandas does, as Python. None if it is neither."""
    try:
        return json.loads(text, parse_float=WrittenFloat)
    except (ValueError, RecursionError):
        if len(text) > MAX_CELL_CHARACTERS:
            return None
    try:
        with warnings.catch_warnings(action="ignore"):  # about LaTeX's backslashes, which it keeps
            return ast.literal_eval(text.strip())
    except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
        return None
