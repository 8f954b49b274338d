"""`rlvr verify FILE`: scores JSON Lines of responses and references, and prints one verdict a row."""

import json
import re
import sys
from collections.abc import Iterator
from contextlib import nullcontext
from decimal import Decimal
from pathlib import Path

from rlvr.errors import UserError, first_line
from rlvr.rewards.standalone import Unscored, verify

MAX_ROW_BYTES = 2**26
_MAX_WARNINGS = 10
_FIELDS = ("response", "reference")


def verify_file(path: str) -> int:
    """Output stays in step with the rows: one that cannot be read gives a null reward, and the exit status 1."""
    name = "standard input" if path == "-" else path
    rows = unreadable = unscored = 0
    for number, line in _lines(path, name):
        rows += 1
        try:
            verdict = verify(*_fields(line))
        except _BadRow as fault:
            verdict = Unscored(None, str(fault), reason="bad_row")
            unreadable += 1
        print(json.dumps({"reward": verdict.reward, "reason": verdict.reason, "extracted": verdict.extracted}))
        if path == "-":
            sys.stdout.flush()  # another program may be waiting for this verdict
        if isinstance(verdict, Unscored):
            unscored += 1
            if unscored <= _MAX_WARNINGS or (verdict.reason == "bad_row" and unreadable <= _MAX_WARNINGS):
                print(f"{name}, line {number}: {verdict.objection}.", file=sys.stderr)
    if not rows:
        raise UserError(f'{name} has no rows. Give it lines such as {{"response": "...", "reference": "4"}}.')
    if unscored:
        print(f"{unscored} of {rows} rows have no reward. Correct them, or leave them out.", file=sys.stderr)
    return 1 if unreadable else 0


class _BadRow(Exception):
    pass


def _lines(path: str, name: str) -> Iterator[tuple[int, str]]:
    number = 0
    try:
        with nullcontext(sys.stdin.buffer) if path == "-" else Path(path).expanduser().open("rb") as file:
            while raw := file.readline(MAX_ROW_BYTES + 1):
                number += 1
                if len(raw) > MAX_ROW_BYTES:
                    raise UserError(f"{name}, line {number} is longer than {MAX_ROW_BYTES // 2**20} MiB. Shorten it.")
                if line := raw.decode("utf-8-sig").strip():
                    yield number, line
    except OSError as error:
        raise UserError(f"{name} cannot be read: {error.strerror or first_line(error)}. Check the path.") from error
    except UnicodeDecodeError as error:
        raise UserError(f"{name}, line {number}: the text is not UTF-8. Save the file as UTF-8.") from error


def _fields(line: str) -> tuple[str, object]:
    try:
        row = json.loads(line, parse_float=Decimal, parse_int=Decimal)  # a float would round a long answer
    except (ValueError, RecursionError, ArithmeticError) as error:
        cause = f"{error.msg}, column {error.colno}" if isinstance(error, json.JSONDecodeError) else first_line(error)
        raise _BadRow(f"it is not valid JSON ({cause}); write one object a line, with backslashes doubled") from error
    if not isinstance(row, dict):
        raise _BadRow("it is not a JSON object; write one object a line")
    values = []
    for field in _FIELDS:
        found = [value for key, value in row.items() if key.strip().casefold() == field]
        if len(found) != 1:
            raise _BadRow(f'it needs one field called "{field}", and has {len(found)}')
        values += found
    response, reference = values
    if not isinstance(response, str):
        raise _BadRow("the response is not text")
    if "\boxed" in response:  # JSON reads \b as a backspace
        raise _BadRow(r"the response has \boxed with one backslash, which JSON reads as a backspace; double it")
    if isinstance(reference, str) and re.search(r"[\b\f]|\t(?:ext|imes|heta|an|frac)|\right", reference):
        raise _BadRow("the reference has a command with one backslash, which JSON reads as an escape; double it")
    return response, reference
