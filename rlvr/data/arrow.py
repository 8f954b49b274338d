"""Rows of an Arrow table, which is what Parquet files and the hub's data sets hold."""

from collections.abc import Iterator
from typing import Any

import pyarrow

from rlvr.data.rows import Row, structure


def arrow_rows(source: str, table: Any) -> list[Row]:
    # By way of text, a float32 becomes the 0.1 that was meant rather than 0.10000000149011612.
    widened = table
    for wider in (pyarrow.string(), pyarrow.float64()):
        widened = widened.cast(pyarrow.schema([each.with_type(_widened(each.type, wider)) for each in table.schema]))
    mixed = {each.name: each.type for each in table.schema if "arrow.json" in str(each.type)}
    limits = {each.name: limit for each in table.schema if (limit := min(_exact_limits(each.type), default=None))}
    rows = []
    for number, cells in enumerate(widened.to_pylist(), 1):
        cells |= {name: _decoded(cells[name], kind) for name, kind in mixed.items()}
        doubts = {
            name: "is stored as a float, which loses digits of a number this large; store the column as text"
            for name, limit in limits.items()
            if any(abs(each) >= limit for each in _floats(cells[name]))
        }
        rows.append(Row(f"{source}, row {number}", cells, doubts=doubts))
    return rows


def _is_list(kind: Any) -> bool:
    return pyarrow.types.is_list(kind) or pyarrow.types.is_large_list(kind) or pyarrow.types.is_fixed_size_list(kind)


def _decoded(value: Any, kind: Any) -> Any:
    """Where a column mixes types, datasets stores its values as JSON text."""
    if value is None:
        return None
    if pyarrow.types.is_struct(kind):
        return {each.name: _decoded(value[each.name], each.type) for each in kind}
    if _is_list(kind):
        return [_decoded(each, kind.value_type) for each in value]
    return structure(value) if getattr(kind, "extension_name", None) == "arrow.json" else value


def _widened(kind: Any, wider: Any) -> Any:
    """The type with `wider` wherever it has a float32."""
    if pyarrow.types.is_struct(kind):
        return pyarrow.struct([each.with_type(_widened(each.type, wider)) for each in kind])
    if _is_list(kind) and (item := _widened(kind.value_type, wider)) != kind.value_type:
        return pyarrow.large_list(item)
    return wider if pyarrow.types.is_float32(kind) else kind


def _exact_limits(kind: Any) -> Iterator[int]:
    """For a float or a list of floats, the size from which it skips integers."""
    if pyarrow.types.is_floating(kind):
        yield {16: 2**11, 32: 2**24, 64: 2**53}[kind.bit_width]
    elif _is_list(kind):
        yield from _exact_limits(kind.value_type)


def _floats(value: Any) -> list[float]:
    return [each for each in (value if isinstance(value, list) else [value]) if isinstance(each, float)]
