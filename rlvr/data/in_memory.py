"""Rows that a script passes in: a list of dicts, a `datasets.Dataset` or a DataFrame."""

import copy
import sys
from collections.abc import Iterable, Mapping
from typing import Any

from rlvr.data.rows import TOO_DEEP, Row, check_row_count, is_too_deep, stored_float, unpadded, with_progress
from rlvr.data.tables import header_names
from rlvr.errors import UserError


class _Cells(dict[str, Any]):
    """A row's values as a file would hold them. Users' code gets a deep copy, which has them as given."""

    __slots__ = ("_given",)

    def __init__(self, given: Mapping[Any, Any]) -> None:
        super().__init__(_plain(given))
        self._given = dict(given)

    def __deepcopy__(self, memo: dict[int, Any]) -> dict[Any, Any]:
        return copy.deepcopy(self._given, memo)


def object_rows(name: str, data: Any) -> list[Row]:
    """Rows are counted from 0, as Python indexes them."""
    if _is_a("datasets", "Dataset", data):
        from rlvr.data.arrow import table_cells

        table = data.with_format("arrow")[:]  # in the script's order, whatever format it has set
        return [Row(f"{name}[{index}]", cells) for index, cells in enumerate(table_cells(name, table))]
    if _is_a("pandas", "DataFrame", data):
        data = _frame_records(name, data)
    elif _is_a("datasets", "DatasetDict", data):
        raise UserError(f"{name} holds the splits {', '.join(data)}. Give one of them, as in {name}=dataset['train'].")
    elif not isinstance(data, list | tuple):
        # A stream may have no end, and a run must know all its problems to be resumed and audited.
        cure = " Make a list of the rows that you want." if isinstance(data, Iterable) else ""
        raise UserError(
            f"{name} is a {type(data).__name__}. Give a list of dicts, a datasets.Dataset, a DataFrame or a path.{cure}"
        )
    check_row_count(name, len(data))
    return [_row(f"{name}[{index}]", row) for index, row in enumerate(with_progress(data, "Reading rows", len(data)))]


def _row(origin: str, given: Any) -> Row:
    if not isinstance(given, Mapping):
        return Row(origin, {}, "it is no dict")
    return Row(origin, {}, TOO_DEEP) if is_too_deep(given) else Row(origin, _Cells(given))


def _frame_records(name: str, frame: Any) -> list[dict[Any, Any]]:
    check_row_count(name, len(frame))
    if any(frame.index.names) and not set(frame.index.names) & set(frame.columns):
        frame = frame.reset_index()  # a named index is a column too, as in a file
    header_names(name, list(map(str, frame.columns)))
    # As a Python float, a float32's 0.1 would be 0.10000000149011612.
    columns = [
        column.to_numpy() if column.dtype.kind == "f" and getattr(column.dtype, "itemsize", 8) < 8 else column.tolist()
        for _, column in frame.items()
    ]
    return [dict(zip(frame.columns, values, strict=True)) for values in zip(*columns, strict=True)]


def _is_a(library: str, kind: str, data: Any) -> bool:
    """A library that nobody has imported has made no object."""
    return isinstance(data, getattr(sys.modules.get(library), kind, ()))


def _plain(value: Any) -> Any:
    if value is None or type(value) in (str, int, bool):
        return value
    if isinstance(value, Mapping):
        plain = {str(key): _plain(item) for key, item in value.items()}
        if _is_a("numpy", "ndarray", value.get("tool_calls")):  # as pandas reads them from Parquet
            plain["tool_calls"] = unpadded(plain["tool_calls"])
        return plain
    if isinstance(value, list | tuple) or (_is_a("numpy", "ndarray", value) and value.ndim):
        return list(map(_plain, value))
    if getattr(getattr(value, "dtype", None), "kind", None) == "f" and not value.ndim:
        return stored_float(float(str(value)), 8 * value.itemsize)
    if isinstance(value, float):
        return stored_float(value, 64)
    if type(value).__name__ in ("NAType", "NaTType"):  # pandas' missing values
        return None
    return _plain(value.tolist()) if hasattr(value, "tolist") else value
