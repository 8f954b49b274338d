"""Rows of Arrow tables, which is what Parquet files, saved data sets and most of the hub's hold."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import accumulate, pairwise
from typing import Any

import pyarrow
import pyarrow.ipc
import pyarrow.parquet

from rlvr.data.rows import Row, check_row_count, collector_paused, stored_float, structure, with_progress
from rlvr.errors import UserError, first_line

MAX_TABLE_BYTES = 2**32  # unpacked; DAPO-Math has about a quarter of that
_BATCH_ROWS = 1024  # few, so that a file of huge cells passes the limit before it fills the memory
_MOST_SHARED = 2**17  # a field with more distinct values, such as an index, gains nothing by sharing them

_Pools = defaultdict[tuple[str, ...], dict[Any, Any]]


def arrow_rows(name: str, table: Any) -> list[Row]:
    return _numbered(name, table_cells(name, table))


def table_cells(source: str, table: Any) -> Iterable[dict[str, Any]]:
    return _cells(source, table.to_batches(_BATCH_ROWS), table.num_rows)


def arrow_file_rows(source: str, name: str, file: Any, parquet: bool) -> list[Row]:
    """Of a Parquet file, or of an Arrow file as `save_to_disk` writes it."""
    try:
        if not parquet:
            return arrow_rows(name, pyarrow.ipc.open_stream(file).read_all())
        reader = pyarrow.parquet.ParquetFile(file)
        groups = map(reader.metadata.row_group, range(reader.num_row_groups))
        _check_size(source, sum(group.total_byte_size for group in groups))
        batches = reader.iter_batches(_BATCH_ROWS, use_threads=False)
        return _numbered(name, _cells(source, batches, reader.metadata.num_rows))
    except (pyarrow.ArrowException, OSError, ValueError, OverflowError, RecursionError) as error:
        kind = "Parquet" if parquet else "Arrow"
        raise UserError(f"{source} is not valid {kind}: {first_line(error)}. Export it again.") from error


@collector_paused()
def _numbered(name: str, rows: Iterable[dict[str, Any]]) -> list[Row]:
    return [Row(f"{name}, row {number}", cells) for number, cells in enumerate(rows, 1)]


def _check_size(source: str, size: int) -> None:
    if size > MAX_TABLE_BYTES:
        raise UserError(f"{source} unpacks to more than {MAX_TABLE_BYTES // 2**30} GiB. Use a part of it.")


def _cells(source: str, batches: Iterable[Any], total: int) -> Iterable[dict[str, Any]]:
    def rows() -> Iterator[dict[str, Any]]:
        pools, size = _Pools(dict), 0
        for batch in batches:
            _check_size(source, size := size + batch.nbytes)
            names = batch.schema.names
            columns = [_values(column, (name,), pools) for name, column in zip(names, batch.columns, strict=True)]
            yield from _mappings(names, columns)

    check_row_count(source, total)
    return with_progress(rows(), "Reading rows", total)


def _values(array: Any, field: tuple[str, ...], pools: _Pools) -> list[Any]:
    """A column as Python values. Equal ones are one object, so that copies of a problem take little memory."""
    kind, types, pool = array.type, pyarrow.types, pools[field]
    shares = len(pool) < _MOST_SHARED
    if types.is_dictionary(kind):
        return _values(array.dictionary_decode(), field, pools)
    if getattr(kind, "extension_name", None) == "arrow.json":  # how datasets stores a column of mixed types
        return [None if text is None else structure(text) for text in array.storage.to_pylist()]
    if types.is_floating(kind):
        # By way of text, a float32 becomes the 0.1 that was meant rather than 0.10000000149011612.
        texts = array.to_numpy(zero_copy_only=False).astype(str).tolist()
        values: list[Any] = [stored_float(float(text), kind.bit_width) for text in texts]
    elif types.is_struct(kind) and kind.num_fields:
        names = [child.name for child in kind]
        children = [_values(child, (*field, name), pools) for name, child in zip(names, array.flatten(), strict=True)]
        values = _mappings(names, children)
        if "tool_calls" in (*field, *names):
            values = [_without_padded_calls(value, field) for value in values]
        if shares:  # the pool keeps a value's parts alive, so their ids stay theirs
            values = list(map(pool.setdefault, zip(*(map(id, child) for child in children), strict=True), values))
    elif types.is_list(kind) or types.is_large_list(kind):
        items = _values(array.flatten(), (*field, "[]"), pools)
        ends = accumulate((length or 0 for length in array.value_lengths().to_pylist()), initial=0)
        values = [items[start:end] for start, end in pairwise(ends)]
        if shares:
            values = [pool.setdefault(tuple(map(id, value)), value) for value in values]
    elif types.is_fixed_size_list(kind):
        return _values(array.cast(pyarrow.list_(kind.value_type)), field, pools)
    elif types.is_string(kind) or types.is_large_string(kind) or types.is_integer(kind):
        values = array.to_pylist()
        return list(map(pool.setdefault, values, values)) if shares else values
    else:
        return array.to_pylist()
    if not array.null_count:
        return values
    return [value if valid else None for value, valid in zip(values, array.is_valid().to_pylist(), strict=True)]


def _without_padded_calls(mapping: dict[str, Any], field: tuple[str, ...]) -> dict[str, Any]:
    """Arrow gives every turn `tool_calls`, and every call the arguments of all the others, as None."""
    return {name: value for name, value in mapping.items() if value is not None or "tool_calls" not in (*field, name)}


def _mappings(names: list[str], columns: list[list[Any]]) -> list[Any]:
    rows: list[Any] = [{} for _ in columns[0]] if columns else []
    for name, column in zip(names, columns, strict=True):  # by column, which is the faster way
        for row, value in zip(rows, column, strict=True):
            row[name] = value
    return rows
