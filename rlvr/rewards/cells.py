"""How a built-in reward finds its columns in a row."""

import ast
import json
import re
import warnings
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

# The end of an item, and the space before the next if no comma parts them. A text is matched whole, to be passed over.
_ITEM_END = re.compile(r"""('(?:[^'\\]|\\.)*+'?|"(?:[^"\\]|\\.)*+"?|[\]}])(\s+(?=['"\[{]))?""", re.DOTALL)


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
        if (value := python_literal(cell)) is not None:
            return value
    return cell


def python_literal(text: str) -> Any:
    """None if it is none. NumPy prints an array with no commas, and Python alone would read ['1' '2'] as ['12']."""
    with_commas = _ITEM_END.sub(lambda item: f"{item[1]}," if item[2] else item[1], text.strip())
    try:
        with warnings.catch_warnings(action="ignore"):  # about LaTeX's backslashes, which it keeps
            return ast.literal_eval(with_commas)
    except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
        return None


def column_key(name: object) -> str:
    """Column names match whatever their letter case and spacing."""
    return "_".join(str(name).casefold().replace("-", " ").split())


def _is_filled(cell: Any) -> bool:
    """NaN is how pandas writes a missing value."""
    if isinstance(cell, str):
        return cell.strip() not in ("", "[]")
    return cell is not None and cell == cell and cell not in ([], (), {})
