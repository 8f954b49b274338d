"""Excel workbooks. Excel retypes what is entered, so a cell is read as it was typed, or else doubted."""

import datetime
import re
import warnings
import zipfile
from collections.abc import Collection, Iterator
from decimal import Decimal
from itertools import islice
from typing import IO, Any

import openpyxl
from openpyxl.utils.escape import unescape

from rlvr.data.rows import Row
from rlvr.data.tables import MAX_ROWS_ABOVE_HEADER, decimal_commas, find_header, header_names, is_data, no_header
from rlvr.errors import UserError, excerpt, first_line
from rlvr.rewards.cells import column_key

MAX_WORKBOOK_BYTES = 2**28  # unpacked
_EXCEL_ROWS = 2**20
_EXCEL_DIGITS = 15
_RETYPE = "format the column as text and type the answer again"
_LITERAL = re.compile(r'"[^"]*"|\\.')  # in a number format


def workbook_rows(
    source: str, name: str, file: IO[bytes], prompt_columns: Collection[str], answer_columns: Collection[str]
) -> list[Row]:
    """The rows of the one visible sheet that has problems."""
    try:
        if sum(member.file_size for member in zipfile.ZipFile(file).infolist()) > MAX_WORKBOOK_BYTES:
            raise UserError(f"{source} unpacks to more than {MAX_WORKBOOK_BYTES // 2**20} MiB. Save it as CSV.")
        with warnings.catch_warnings(action="ignore"):  # about styles and other parts that hold no data
            found = []
            for sheet in openpyxl.load_workbook(file, read_only=True, data_only=True).worksheets:
                sheet.reset_dimensions()  # some programs state them wrongly, and the rest would be left out
                top = [_texts(cells) for cells in islice(sheet.iter_rows(), MAX_ROWS_ABOVE_HEADER + 1)]
                if sheet.sheet_state == "visible" and (start := find_header(top, prompt_columns, answer_columns)):
                    found.append((sheet, start, header_names(f"{source}, row {start}", top[start - 1])))
            if not found:
                raise no_header(source, prompt_columns)
            if len(found) > 1:  # they may be a training and a test set
                titles = excerpt(", ".join(sheet.title for sheet, _, _ in found))
                raise UserError(f"{source} has problems in each of the sheets {titles}. Save each in its own file.")
            return list(_sheet_rows(name, *found[0], answer_columns))
    except (UserError, MemoryError):
        raise
    except Exception as error:  # openpyxl passes on whatever its zip and XML readers raise
        raise UserError(f"{source} is not a valid workbook: {first_line(error)}. Save it again as .xlsx.") from error


def _sheet_rows(name: str, sheet: Any, start: int, header: list[str], answers: Collection[str]) -> Iterator[Row]:
    records = islice(sheet.iter_rows(min_row=start + 1, max_col=len(header)), _EXCEL_ROWS)
    body = {
        number: {column: _read(cell) for column, cell in zip(header, cells, strict=False) if column}
        for number, cells in enumerate(records, start + 1)
        if is_data(_texts(cells), header)
    }
    commas = {
        column: decimal_commas(
            {number: text for number, row in body.items() if isinstance(text := row[column][0], str)}
        )
        for column in header
        if column_key(column) in answers
    }
    for number, row in body.items():
        doubts = [(column, doubt) for column in commas if (doubt := row[column][1] or commas[column].get(number))]
        yield Row(f"{name}, row {number}", {column: value for column, (value, _) in row.items()}, doubts=tuple(doubts))


def _texts(cells: Any) -> list[str]:
    return ["" if cell.value is None else str(cell.value) for cell in cells]


def _read(cell: Any) -> tuple[Any, str | None]:
    """A cell's value, and why it cannot be trusted as an answer."""
    value = cell.value
    if cell.data_type == "e":
        return None, None  # an error such as #N/A is no problem and no answer
    if isinstance(value, str):
        return unescape(value).replace("\r\n", "\n"), None
    if isinstance(value, datetime.date | datetime.time | datetime.timedelta):
        return str(value), f"is a date or a time, which is what spreadsheets make of 1/2 and 3:4; {_RETYPE}"
    if value is None or isinstance(value, bool):
        return value, None
    style, number = _LITERAL.sub("", cell.number_format or ""), Decimal(f"{value:.{_EXCEL_DIGITS}g}")
    if abs(number) >= 10**_EXCEL_DIGITS:
        return value, f"may have lost digits, as Excel keeps only {_EXCEL_DIGITS}; {_RETYPE}"
    if len(number.normalize().as_tuple().digits) == _EXCEL_DIGITS and number % 1:
        return value, f"is rounded to Excel's {_EXCEL_DIGITS} digits; {_RETYPE}"
    if "%" in style:
        return f"{(number * 100).normalize():f}%", None
    if re.fullmatch("00+", style) and not number % 1:
        return f"{int(number):0{len(style)}}", None
    return float(number) if number % 1 else int(number), None
