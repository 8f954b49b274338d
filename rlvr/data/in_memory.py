"""Rows that a script passes in: a list of dicts, a `datasets.Dataset` or a DataFrame."""

import sys
from collections.abc import Iterable, Mapping
from typing import Any

from rlvr.data.rows import Row
from rlvr.errors import UserError


def object_rows(name: str, data: Any) -> list[Row]:
    """Rows are counted from 0, as Python indexes them."""
    if _is_a("datasets", "Dataset", data):
        data = data.with_format(None)  # Python's own values, whatever format the script has set
    elif _is_a("pandas", "DataFrame", data):
        data = data.to_dict("records")
    elif _is_a("datasets", "DatasetDict", data):
        raise UserError(f"{name} holds the splits {', '.join(data)}. Give one of them, as in {name}=dataset['train'].")
    elif not isinstance(data, list | tuple):
        # A stream may have no end, and a run must know all its problems to be resumed and audited.
        cure = " Make a list of the rows that you want." if isinstance(data, Iterable) else ""
        raise UserError(
            f"{name} is a {type(data).__name__}. Give a list of dicts, a datasets.Dataset, a DataFrame or a path.{cure}"
        )
    return [
        Row(f"{name}[{index}]", _plain(row))
        if isinstance(row, Mapping)
        else Row(f"{name}[{index}]", {}, "it is no dict")
        for index, row in enumerate(data)
    ]


def _is_a(library: str, kind: str, data: Any) -> bool:
    """A library that nobody has imported has made no object."""
    return library in sys.modules and isinstance(data, getattr(sys.modules[library], kind))


def _plain(value: Any) -> Any:
    """pandas holds a cell's list as an array."""
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    value = value.tolist() if hasattr(value, "tolist") else value
    return list(map(_plain, value)) if isinstance(value, list) else value
