"""Reads a local data file or folder into rows, without retyping anything: `007` and `1/2` stay as written."""

import bz2
import gzip
import io
import json
import lzma
import re
import zipfile
import zlib
from collections.abc import Collection
from pathlib import Path
from typing import Any

from rlvr.data.json_files import json_rows
from rlvr.data.rows import Row, check_row_count
from rlvr.data.tables import table_rows
from rlvr.errors import UserError, excerpt, first_line
from rlvr.text import decode_text

MAX_FILE_BYTES = 2**30  # also after decompression
_FORMATS = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".txt", ".xlsx", ".parquet", ".arrow")
_COMPRESSIONS = (".gz", ".bz2", ".xz", ".zst", ".lz4", ".zip")
_SPLIT_NAME = re.compile(r"(?<![a-z])(train|test|val|dev|eval)(?:ing|id|idation|uation|set)?(?![a-z])")


def read_rows(
    path: Path, prompt_columns: Collection[str], answer_columns: Collection[str], name: str = ""
) -> list[Row]:
    """The names of the columns serve to find a table's header, and the rows in a JSON document."""
    name = name or path.name
    if not path.is_dir():
        return file_rows(path, name, prompt_columns, answer_columns)
    rows: list[Row] = []
    for shard in _shards(path):
        rows += file_rows(shard, f"{name}/{shard.relative_to(path)}", prompt_columns, answer_columns)
        check_row_count(str(path), len(rows))
    return rows


def file_rows(
    path: Path, name: str, prompt_columns: Collection[str], answer_columns: Collection[str], file_name: str = ""
) -> list[Row]:
    """`name` is what the rows call their source. `file_name` gives the format, if `path` is only a cached copy."""
    source, (kind, compression) = str(path), _format(file_name or path.name)
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise UserError(f"{path} is larger than {MAX_FILE_BYTES // 2**30} GiB. Use a part of it.")
        if compression == ".zip":
            kind, _ = _format(_only_member(path))
        if kind not in _FORMATS:
            raise UserError(f"{path} is not a data file that rlvr reads. Use one of {', '.join(_FORMATS)}.")
        with io.BytesIO(_unpacked(path, compression)) if compression else path.open("rb") as file:
            if kind in (".parquet", ".arrow"):
                from rlvr.data.arrow import arrow_file_rows

                return arrow_file_rows(source, name, file, parquet=kind == ".parquet")
            if kind == ".xlsx":
                from rlvr.data.workbooks import workbook_rows

                return workbook_rows(source, name, file, prompt_columns, answer_columns)
            text = decode_text(file.read(), source)
        if kind in (".csv", ".tsv", ".txt"):  # Excel saves "Unicode Text", which has tabs, as .txt
            return table_rows(source, name, text, prompt_columns, answer_columns, tabs=kind != ".csv")
        return json_rows(source, name, text, prompt_columns)
    except (OSError, EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile) as error:
        if cause := getattr(error, "strerror", None):
            raise UserError(f"{path} cannot be read: {cause}. Check the path.") from error
        raise UserError(f"{path} cannot be unpacked: {first_line(error)}. Copy or compress it again.") from error
    except MemoryError as error:
        raise UserError(f"{path} does not fit in the memory. Use a part of it.") from error


def without_suffixes(file_name: str) -> str:
    kind, compression = _format(file_name)
    return file_name[: len(file_name) - len(kind if kind in _FORMATS else "") - len(compression or "")]


def _format(file_name: str) -> tuple[str, str | None]:
    """The suffixes of the format and of the compression."""
    path = Path(file_name.lower())
    return (Path(path.stem).suffix, path.suffix) if path.suffix in _COMPRESSIONS else (path.suffix, None)


def _unpacked(path: Path, compression: str) -> bytes:
    with _open_compressed(path, compression) as stream:  # measured first, so that a refusal needs no memory
        size = 0
        while chunk := stream.read(2**22):
            if (size := size + len(chunk)) > MAX_FILE_BYTES:
                raise UserError(f"{path} unpacks to more than {MAX_FILE_BYTES // 2**30} GiB. Use a part of it.")
    with _open_compressed(path, compression) as stream:
        return stream.read()


def _open_compressed(path: Path, compression: str) -> Any:
    if compression == ".zip":
        with zipfile.ZipFile(path) as archive:
            try:
                return archive.open(_only_member(path))
            except RuntimeError as error:  # a password, or a method that Python lacks
                raise UserError(f"{path} cannot be unpacked: {first_line(error)}. Unpack it yourself.") from error
    if compression in (".zst", ".lz4"):
        import pyarrow

        return pyarrow.input_stream(str(path), compression="zstd" if compression == ".zst" else "lz4")
    return gzip.open(path) if compression == ".gz" else bz2.open(path) if compression == ".bz2" else lzma.open(path)


def _only_member(path: Path) -> str:
    with zipfile.ZipFile(path) as archive:
        names = [name for name in archive.namelist() if not name.endswith("/") and not _is_hidden(Path(name))]
    if len(names) != 1:
        raise UserError(f"{path} holds {len(names)} files, not one. Unpack it, and name the file or the folder.")
    return names[0]


def _is_hidden(path: Path) -> bool:
    """As `.cache`, `__MACOSX`, Spark's `_SUCCESS` and Excel's `~$a.xlsx` are."""
    return any(part.startswith((".", "_", "~$")) for part in path.parts)


def _shards(folder: Path) -> list[Path]:
    """The files that together are one split."""
    if saved := list(folder.glob("**/state.json")):
        if len(saved) > 1:
            raise _several_splits(folder, [state.parent for state in saved])
        try:  # the folder may also hold what `map` has cached
            return [saved[0].parent / file["filename"] for file in json.loads(saved[0].read_bytes())["_data_files"]]
        except (OSError, ValueError, LookupError, TypeError) as error:
            raise UserError(f"{saved[0]} is not as save_to_disk writes it. Save the data set again.") from error
    files = [
        file
        for file in folder.rglob("*")
        if _format(file.name)[0] in _FORMATS and file.is_file() and not _is_hidden(file.relative_to(folder))
        if _format(file.name)[0] != ".txt" and not file.name.startswith("dataset_info")
    ]
    if not files:
        raise UserError(f"The folder {folder} has no data file. Name a file, or a folder of shards.")
    kinds = {(file.parent, _format(file.name)[0], *_SPLIT_NAME.findall(file.name.lower())): file for file in files}
    if len(kinds) > 1:
        raise _several_splits(folder, list(kinds.values()))
    return sorted(files, key=lambda file: re.sub(r"\d+", lambda digits: digits[0].zfill(12), file.name))


def _several_splits(folder: Path, parts: list[Path]) -> UserError:
    names = excerpt(", ".join(sorted(str(part.relative_to(folder)) for part in parts)), 200)
    return UserError(
        f"The folder {folder} holds {names}, which may be different splits and must not be mixed. "
        "Name one of them, or a folder that holds the shards of one split."
    )
