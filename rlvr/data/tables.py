"""CSV and TSV as people type them and spreadsheets save them."""

import csv
import io
import re
from collections.abc import Collection, Iterator, Sequence
from itertools import islice, pairwise
from pathlib import Path

from rlvr.data.rows import Row, column_key
from rlvr.errors import UserError, excerpt, first_line

MAX_ROWS_ABOVE_HEADER = 20
_Record = list[str]
# Spreadsheets separate with semicolons where the decimal mark is a comma, so these have two readings.
_TWO_READINGS = re.compile(r"[^\w(\[{]*(?:[1-9]\d{0,2}(?:\.\d{3})+(?:,\d+)?|\d+,\d+(?:[eE][-+]?\d+)?)\W*")
_ROUNDED = re.compile(r"-?\d(?:(?:[.,]\d+)?E\+(?:1[1-9]|[2-9]\d|\d{3})|[.,]\d{5}E-\d\d+)")
_DECIMAL_COMMA = re.compile(r"\s*-?\d+,(?:\d{1,2}|\d{4,})\s*%?\s*|\s*-?0,\d{3}\s*")
_POINT_OR_LATEX = re.compile(r"\d\.\d|\\")
_NUMBER = re.compile(r"-?\d+(?:\.\d+)?")
_BEFORE_THOUSANDS = re.compile(r"(?<![\d.])[1-9]\d{0,2}$")
_AFTER_THOUSANDS = re.compile(r"\d{3}(?!\d)")


def table_rows(path: Path, text: str, prompt_columns: Collection[str], answer_columns: Collection[str]) -> list[Row]:
    csv.field_size_limit(2**31 - 1)
    delimiter, start = _find_header(path, text, prompt_columns, answer_columns)
    names, *records = _records(path, text, delimiter, start)
    header = [name.strip() for name in names]
    keys, seen = [column_key(name) for name in header], set()
    for key in filter(None, keys):
        if key in seen:
            raise UserError(f"{path}, row {start}: two columns are called {excerpt(key)}. Rename one.")
        seen.add(key)
    width = max(index for index, name in enumerate(header) if name) + 1
    body = {
        number: record
        for number, record in enumerate(records, start + 1)
        if _filled(record) and any(column_key(cell) != key for cell, key in zip(record, keys, strict=False))
    }
    usual_width = max(len(header), min(map(len, body.values()), default=0))
    doubted = {
        header[index]: _decimal_commas(body, index) | (_spills(body, index) if delimiter == "," else {})
        for index, key in enumerate(keys)
        if key in answer_columns
    }
    rows = []
    for number, record in body.items():
        origin = f"{path.name}, row {number}"
        cut = delimiter == "," and len(record) > usual_width and any(_cuts_number(*two) for two in pairwise(record))
        if cut or _filled(record[width:]):
            rows.append(Row(origin, {}, f"it has more cells than the header; quote a cell that holds {delimiter!r}"))
            continue
        cells = {name: cell for name, cell in zip(header, record, strict=False) if name}
        doubts = {name: column[number] for name, column in doubted.items() if number in column}
        doubts |= {name: doubt for name, cell in cells.items() if (doubt := _doubt(cell.strip(), delimiter))}
        rows.append(Row(origin, cells, doubts=doubts))
    return rows


def _find_header(
    path: Path, text: str, prompt_columns: Collection[str], answer_columns: Collection[str]
) -> tuple[str, int]:
    """The delimiter and number of the earliest row that names a problem and an answer, else a problem alone."""
    candidates = []
    for delimiter in "\t,;|" if path.suffix.lower() == ".tsv" else ",;\t|":
        for number, record in enumerate(islice(_reader(text, delimiter), MAX_ROWS_ABOVE_HEADER + 1), 1):
            keys = {column_key(cell) for cell in record}
            if not keys.isdisjoint(prompt_columns):
                like_title = not _filled(record[1:])
                candidates.append(
                    ((keys.isdisjoint(answer_columns), like_title, number, -len(keys)), delimiter, number)
                )
    if not candidates:
        raise UserError(
            f"{path} has no header with a column called {' or '.join(prompt_columns)} in its first "
            f"{MAX_ROWS_ABOVE_HEADER + 1} rows. Add one, or name the problem's column with data.prompt_field."
        )
    return min(candidates, key=lambda candidate: candidate[0])[1:]


def _records(path: Path, text: str, delimiter: str, start: int) -> list[_Record]:
    """The header and what follows it."""
    lines = io.StringIO(text)
    list(islice(csv.reader(lines, delimiter=delimiter, skipinitialspace=True), start - 1))
    rest = lines.read()
    # Many programs write tab-separated text with no quoting, so that a quotation mark is only a character.
    plain = [line.split("\t") for line in rest.removesuffix("\n").split("\n")] if delimiter == "\t" else []
    rectangular = len({len(record) for record in plain if _filled(record)}) == 1
    records: list[_Record] = []
    try:
        records.extend(_reader(rest, delimiter, strict=True))  # or an unclosed quote would swallow the rows after it
    except csv.Error as error:
        if rectangular:
            return plain
        where = f"{path}, row {start + len(records)}"
        raise UserError(f"{where}: {first_line(error)}. Check its quotation marks.") from error
    return plain if rectangular and len(plain[0]) > 1 and len(plain) > len(records) else records


def _reader(text: str, delimiter: str, strict: bool = False) -> Iterator[_Record]:
    return csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=strict)


def _filled(cells: Sequence[str]) -> bool:
    return any(cell.strip() for cell in cells)


def _doubt(cell: str, delimiter: str) -> str | None:
    if _ROUNDED.fullmatch(cell):
        return "looks rounded by a spreadsheet; format the column as text and write every digit, or use a small e"
    if delimiter == ";" and _TWO_READINGS.fullmatch(cell):
        return (
            "is in a file with semicolons, so it may have a decimal mark or a thousands separator; write a plain "
            "integer, a fraction or a list with a space after each comma, or save the file with commas"
        )
    return None


def _decimal_commas(body: dict[int, _Record], index: int) -> dict[int, str]:
    """Rows where 2,5 in this column may be a decimal, as nothing else in it shows how it writes numbers."""
    cells = {number: record[index] for number, record in body.items() if index < len(record)}
    if any(_POINT_OR_LATEX.search(cell) for cell in cells.values()):
        return {}
    doubt = "may be a decimal or a list; write a decimal with a point, and a list with a space after each comma"
    return {number: doubt for number, cell in cells.items() if _DECIMAL_COMMA.fullmatch(cell)}


def _cuts_number(left: str, right: str) -> bool:
    return bool(_AFTER_THOUSANDS.match(right) and _BEFORE_THOUSANDS.search(left))


def _spills(body: dict[int, _Record], index: int) -> dict[int, str]:
    """Rows where an unquoted 1,000 in this column may have run into the next, which is unlike that elsewhere."""
    pairs = {number: [*record[index : index + 2], "", ""][:2] for number, record in body.items()}
    cut = {number: pair for number, pair in pairs.items() if _cuts_number(*pair)}
    if len(cut) == len(pairs):  # a column of three-digit numbers
        usual = [right for _, right in cut.values() if right != "000"]
    else:
        usual = [right for number, (_, right) in pairs.items() if number not in cut and _NUMBER.fullmatch(right)]
    padded = any(re.match(r"0\d", cell) for cell in usual)
    return {
        number: f"may be the start of {excerpt(f'{left},{right}')}, split by its comma; if so, put that in "
        "quotation marks, and otherwise put the answer between dollar signs"
        for number, (left, right) in cut.items()
        if not usual or (right.startswith("0") and not padded)
    }
