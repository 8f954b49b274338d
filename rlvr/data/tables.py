"""CSV and TSV as people type them and spreadsheets save them."""

import csv
import io
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import islice, pairwise

from rlvr.data.rows import MAX_ROWS, Row, check_row_count
from rlvr.errors import UserError, excerpt, first_line
from rlvr.rewards.cells import column_key

MAX_ROWS_ABOVE_HEADER = 20
_SAMPLE_CHARACTERS = 2**16
_DELIMITERS = ",;\t|"
_Record = list[str]
# Where the decimal mark is a comma, a point separates thousands, so these have two readings.
_TWO_READINGS = re.compile(r"[^\w(\[{]*(?:[1-9]\d{0,2}(?:\.\d{3})+(?:,\d+)?|\d+,\d+(?:[eE][-+]?\d+)?)\W*")
_ROUNDED = re.compile(r"-?\d(?:(?:[.,]\d+)?E\+(?:1[1-9]|[2-9]\d|\d{3})|[.,]\d{5}E-\d\d+)")
_DECIMAL_COMMA = re.compile(
    r"[^\w(\[{]*(?:\d+,(?:\d{1,2}|\d{4,})|0,\d{3}|[1-9]\d{0,2}(?:\.\d{3})+(?:,\d+|\.\d{3}))[^\w)\]}]*"
)
_POINT_OR_LATEX = re.compile(r"\d\.\d|\\")
_NUMBER = re.compile(r"-?\d+(?:\.\d+)?")
_BEFORE_THOUSANDS = re.compile(r"(?<![\d.])[1-9]\d{0,2}$")
_AFTER_THOUSANDS = re.compile(r"\d{3}(?!\d)")


def table_rows(
    source: str, name: str, text: str, prompt_columns: Collection[str], answer_columns: Collection[str], tabs: bool
) -> list[Row]:
    """`source` names the table in a refusal, and `name` in its rows. `tabs` says what its suffix promises."""
    csv.field_size_limit(2**31 - 1)
    lines = text.split("\n", MAX_ROWS_ABOVE_HEADER + 1)
    # The delimiter is not known yet, so here any of them ends a cell.
    top = (re.split(f"[{_DELIMITERS}]", line[:_SAMPLE_CHARACTERS].replace('"', "")) for line in lines)
    if (start := find_header(top, prompt_columns, answer_columns)) is None:
        raise no_header(source, prompt_columns)
    delimiter, (names, *records) = _records(source, "\n".join(lines[start - 1 :]), start, tabs)
    header = header_names(f"{source}, row {start}", names)
    width = max(index for index, column in enumerate(header) if column) + 1
    body = {number: record for number, record in enumerate(records, start + 1) if is_data(record, header)}
    usual_width = max(len(header), min(map(len, body.values()), default=0))
    doubted = {
        column: decimal_commas({number: record[index] for number, record in body.items() if index < len(record)})
        | (_spills(body, index) if delimiter == "," else {})
        for index, column in enumerate(header)
        if column_key(column) in answer_columns
    }
    rows = []
    for number, record in body.items():
        origin = f"{name}, row {number}"
        cut = delimiter == "," and len(record) > usual_width and any(_cuts_number(*two) for two in pairwise(record))
        if cut or _filled(record[width:]):
            rows.append(Row(origin, {}, f"it has more cells than the header; quote a cell that holds {delimiter!r}"))
            continue
        cells = {column: cell for column, cell in zip(header, record, strict=False) if column}
        doubts = [
            (column, doubt)
            for column, numbers in doubted.items()
            if (doubt := _doubt(cells.get(column, "").strip(), delimiter) or numbers.get(number))
        ]
        rows.append(Row(origin, cells, doubts=tuple(doubts)))
    return rows


def find_header(
    records: Iterable[Sequence[str]], prompt_columns: Collection[str], answer_columns: Collection[str]
) -> int | None:
    """The number of the earliest row that names a problem and an answer, else a problem alone."""
    prompts, answers = (
        {*names, *(name.partition(".")[0] for name in names)} for names in (prompt_columns, answer_columns)
    )
    candidates = []
    for number, record in enumerate(islice(records, MAX_ROWS_ABOVE_HEADER + 1), 1):
        keys = {column_key(cell) for cell in record}
        if not keys.isdisjoint(prompts):
            like_title = not _filled(record[1:])
            candidates.append((keys.isdisjoint(answers), like_title, number))
    return min(candidates)[-1] if candidates else None


def no_header(source: str, prompt_columns: Collection[str]) -> UserError:
    return UserError(
        f"{source} has no header with a column called {' or '.join(prompt_columns)} in its first "
        f"{MAX_ROWS_ABOVE_HEADER + 1} rows. Add one, or name the problem's column with data.prompt_field."
    )


def header_names(origin: str, record: Sequence[str]) -> list[str]:
    seen = set()
    for key in filter(None, map(column_key, record)):
        if key in seen:
            raise UserError(f"{origin}: two columns are called {excerpt(key)}. Rename one.")
        seen.add(key)
    return [name.strip() for name in record]


def is_data(record: Sequence[str], header: Sequence[str]) -> bool:
    """Whether a row is neither blank nor the header again, as where two files were joined."""
    return _filled(record) and any(
        column_key(cell.lstrip("\ufeff")) != column_key(name) for cell, name in zip(record, header, strict=False)
    )


def decimal_commas(cells: dict[int, str]) -> dict[int, str]:
    """By row, the cells of a column that have two readings, since it may be written with decimal commas."""
    unclear = {number for number, cell in cells.items() if _TWO_READINGS.fullmatch(cell)}
    settled = any(_POINT_OR_LATEX.search(cell) for number, cell in cells.items() if number not in unclear)
    if settled or not any(_DECIMAL_COMMA.fullmatch(cells[number]) for number in unclear):
        return {}
    doubt = (
        "is ambiguous in a column that may have decimal commas: it may be a decimal or a list, or have a thousands "
        "separator; write decimals with a point, thousands with no separator, and lists with a space after each comma"
    )
    return dict.fromkeys(unclear, doubt)


def _records(source: str, text: str, start: int, tabs: bool) -> tuple[str, list[_Record]]:
    """The delimiter, and the records of a text that opens with its header."""
    faults: dict[bool, str] = {}
    for delimiter, quoted in _dialects(text, tabs):
        records: list[_Record] = []
        try:
            records.extend(islice(_read(text, delimiter, quoted), MAX_ROWS + 2))
        except csv.Error as error:
            faults[quoted] = f"{source}, row {start + len(records)}: {first_line(error)}"
        else:
            check_row_count(source, len(records) - 1)
            return delimiter, records
    raise UserError(f"{faults[True]}. Check its quotation marks.")


def _dialects(text: str, tabs: bool) -> list[tuple[str, bool]]:
    """The delimiter that makes the most regular table, with and without quoting in the same order of merit.

    Only the score is CleverCSV's. Its detector, like `csv.Sniffer`, gets some tables wrong that `csv.writer` saved.
    """
    from clevercsv.detect_pattern import pattern_score
    from clevercsv.dialect import SimpleDialect

    header = text[: text.find("\n") + 1] or text
    first_quoted = max(text.rfind("\n", 0, max(text.find('"'), 0)) + 1, len(header))
    sample = header + text[first_quoted : first_quoted + _SAMPLE_CHARACTERS]
    sample = sample if len(sample) < _SAMPLE_CHARACTERS else sample.rpartition("\n")[0]
    delimiters = [mark for mark in _DELIMITERS if mark in header] or ["\t" if tabs else ","]
    # Many programs write tab-separated text with no quoting, so that a quotation mark is only a character.
    dialects = [(mark, '"') for mark in delimiters] + [("\t", "")] * ("\t" in delimiters)
    scores = {dialect: pattern_score(sample, SimpleDialect(*dialect, "")) for dialect in dialects}
    ranked = sorted(dialects, key=lambda dialect: -scores[dialect])
    return [(mark, bool(quote)) for mark, quote in ranked if mark == ranked[0][0]]


def _read(text: str, delimiter: str, quoted: bool) -> Iterator[_Record]:
    if quoted:  # strictly, or an unclosed quote would swallow the rows after it
        yield from csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=True)
        return
    width = 0
    for record in csv.reader(io.StringIO(text), delimiter=delimiter, quoting=csv.QUOTE_NONE):
        width = width or len(record)
        last = next((cell for cell in reversed(record) if cell.strip()), "")
        short = len(record) < width or (not record[-1].strip() and last.count('"') % 2)
        if short and last.startswith('"'):
            raise csv.Error("a quoted cell goes on in the next line")
        yield record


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
