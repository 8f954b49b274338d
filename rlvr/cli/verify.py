"""`rlvr verify FILE`: scores JSON Lines of responses and references, and prints one verdict a row."""

import json
import re
import sys
from collections.abc import Iterator
from decimal import Decimal

from rlvr.data.rows import WrittenFloat
from rlvr.errors import UserError, first_line
from rlvr.rewards.boxed import LATEST, VERSIONS
from rlvr.rewards.cells import column_key
from rlvr.rewards.extraction import ends_in_reasoning
from rlvr.standalone import Unscored, verify
from rlvr.text import decode_text, user_path

MAX_FILE_BYTES = 2**30
MAX_ROW_BYTES = 2**26  # from standard input, which may have any number of rows
_MAX_WARNINGS = 10
_FIELDS = ("response", "reference")


def verify_file(path: str, version: int = LATEST, ordered: bool = False, in_reasoning: bool = False) -> int:
    """Output stays in step with the rows: one that cannot be read gives a null reward, and the exit status 1."""
    if version not in VERSIONS:
        raise UserError(f"The boxed contract has no version {version}. Use {' or '.join(map(str, VERSIONS))}.")
    name = "standard input" if path == "-" else path
    rows = unreadable = unscored = 0
    for number, line in enumerate(_lines(path, name), 1):
        if not line.strip():
            continue
        rows += 1
        try:
            response, reference, opened = _fields(line)
            verdict = verify(response, reference, version, in_reasoning=in_reasoning or opened, ordered=ordered)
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
    return 1 if unreadable or unscored == rows else 0


class _BadRow(Exception):
    pass


def _lines(path: str, name: str) -> Iterator[str]:
    try:
        if path != "-":
            with user_path(path).open("rb") as file:
                yield from _decoded(file.read(MAX_FILE_BYTES + 1), MAX_FILE_BYTES, name).split("\n")
            return
        while line := sys.stdin.buffer.readline(MAX_ROW_BYTES + 1):  # the next may wait for this one's verdict
            yield _decoded(line, MAX_ROW_BYTES, f"A line of {name}")
    except OSError as error:
        raise UserError(f"{name} cannot be read: {error.strerror or first_line(error)}. Check the path.") from error


def _decoded(data: bytes, limit: int, name: str) -> str:
    if len(data) > limit:
        raise UserError(f"{name} is longer than {limit // 2**20:,} MiB. Split it.")
    return decode_text(data, name)


def _fields(line: str) -> tuple[str, object, bool]:
    """The response, the reference, and whether the row's prompt, if it has one, opens a block of reasoning."""
    try:
        row = json.loads(line, parse_float=WrittenFloat, parse_int=Decimal)  # a float would round a long answer
    except (ValueError, RecursionError, ArithmeticError) as error:
        cause = f"{error.msg}, column {error.colno}" if isinstance(error, json.JSONDecodeError) else first_line(error)
        raise _BadRow(f"it is not valid JSON ({cause}); write one object a line, with backslashes doubled") from error
    if not isinstance(row, dict):
        raise _BadRow("it is not a JSON object; write one object a line")
    values = []
    for field in _FIELDS:
        found = [value for key, value in row.items() if column_key(key) == field]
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
    prompt = next((value for key, value in row.items() if column_key(key) == "prompt"), None)
    return response, reference, isinstance(prompt, str) and ends_in_reasoning(prompt)
