"""How a built-in reward finds its columns in a row."""

import ast
import json
import warnings
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any


def find_cell(row: Mapping[str, Any], names: Iterable[str]) -> tuple[str, Any] | None:
    """The first of these columns that is filled in, in any letter case and spacing. A dot leads into a mapping."""
    for name in names:
        cell: Any = row
        for part in name.split("."):
            cells = structured(cell)
            keys = (key for key in cells if column_key(key) == part) if isinstance(cells, Mapping) else ()
            cell = next((cells[key] for key in keys if _is_filled(cells[key])), None)
        if cell is not None:
            return name, cell
    return None


def structured(cell: Any) -> Any:
    """A text cell may spell a list or a mapping, as JSON or, as pandas does, as Python. Any other stays as it is."""
    if isinstance(cell, str) and cell.lstrip().startswith(("[", "{")):
        with suppress(ValueError, RecursionError):
            return json.loads(cell)
        # NumPy prints a list of texts with no commas, and Python would read them as one.
        text = cell.strip().replace("'\n '", "',\n '").replace('"\n "', '",\n "')
        unreadable = ValueError, TypeError, SyntaxError, RecursionError, MemoryError
        with suppress(*unreadable), warnings.catch_warnings(action="ignore"):  # about backslashes, which it keeps
            return ast.literal_eval(text)
    return cell


def column_key(name: object) -> str:
    """Column names match whatever their letter case and spacing."""
    return "_".join(str(name).casefold().replace("-", " ").split())


def _is_filled(cell: Any) -> bool:
    """NaN is how pandas writes a missing value."""
    if isinstance(cell, str):
        return cell.strip() not in ("", "[]")
    return cell is not None and cell == cell and cell not in ([], (), {})
