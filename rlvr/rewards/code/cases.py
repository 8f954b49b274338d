"""A data row's tests: JSON cases or `assert` lines. Neither is ever run as code."""

import ast
import json
import math
import textwrap
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from rlvr.errors import excerpt
from rlvr.rewards.code.returned import TooCostly, as_set

COLUMNS = {"hidden": ("hidden_tests", "tests", "test_list"), "public": ("public_tests",)}
FUNCTION_COLUMNS = ("entry_point", "function", "fn_name")
MAX_TESTS = 1000
MAX_CHARACTERS = 2**18  # of one suite; what a right program returns must fit the limit on output
MAX_DEPTH = 32
_VIEWS: Mapping[str, Callable[[Any], Any]] = {"set": as_set, "sorted": sorted, "list": list, "tuple": tuple, "len": len}
_CONSTRUCTORS: Mapping[str, Callable[[Any], Any]] = {**_VIEWS, "frozenset": frozenset, "float": float}
_OPTIONAL_KEYS = {"kwargs", "id", "name", "description"}
_FORMS = "`assert f(...) == value`, with literal arguments and value"


class BadTests(Exception):
    """The message is the cause, as it follows a row's name."""


@dataclass(frozen=True)
class Case:
    function: str
    args: list[Any]
    kwargs: dict[str, Any]
    expected: Any
    agrees: Callable[[Any], bool]

    @property
    def call(self) -> str:
        named = (f"{name}={value!r}" for name, value in self.kwargs.items())
        return f"{self.function}({', '.join([*map(repr, self.args), *named])})"

    def passes(self, value: Any) -> bool:
        return self.failure(value) is None

    def failure(self, value: Any) -> str | None:
        try:
            return None if self.agrees(value) else "wrong"
        except TooCostly:
            return "output_limit"
        except (TypeError, ValueError, OverflowError, RecursionError):  # as `len` of a number
            return "wrong"


def find_cell(row: Mapping[str, Any], names: tuple[str, ...]) -> tuple[str, Any] | None:
    """The first of these columns that is filled in, whatever its letter case and spacing."""
    cells = {"_".join(str(name).casefold().replace("-", " ").split()): value for name, value in row.items()}
    for name in names:
        cell = cells.get(name)
        # NaN is how pandas writes a missing value.
        if cell and cell == cell and not (isinstance(cell, str) and cell.strip() in ("", "[]")):
            return name, cell
    return None


def read_cases(row: Mapping[str, Any], suite: str) -> list[Case]:
    if not (found := find_cell(row, COLUMNS[suite])):
        raise BadTests(f"it has no {suite} tests; put them in the column {' or '.join(COLUMNS[suite])}")
    (column, cell), function = found, find_cell(row, FUNCTION_COLUMNS)
    try:
        if len(str(cell)) > MAX_CHARACTERS:
            raise BadTests(f"they have over {MAX_CHARACTERS:,} characters")
        cases = [case for entry in _entries(cell) for case in _cases(entry, function and str(function[1]).strip())]
        if not 0 < len(cases) <= MAX_TESTS:
            raise BadTests(f"there are {len(cases):,} tests, and there must be from 1 to {MAX_TESTS:,}")
        for case in cases:
            _check_plain([case.args, case.kwargs, case.expected], MAX_DEPTH + 2)
    except (RecursionError, MemoryError) as error:
        raise BadTests(f"in {column}, values are nested over {MAX_DEPTH} deep") from error
    except BadTests as error:
        raise BadTests(f"in {column}, {error}") from error
    return cases


def _entries(cell: Any) -> list[Any]:
    """A text cell may spell a list, as JSON or, as pandas does, as Python."""
    if isinstance(cell, str) and cell.lstrip().startswith(("[", "{")):
        try:
            cell = json.loads(cell)
        except ValueError as error:
            # NumPy prints a list of texts with no commas, and Python would read them as one.
            text, cell = cell.strip().replace("'\n '", "',\n '").replace('"\n "', '",\n "'), None
            with suppress(BadTests):
                (statement,) = _parse(text).body[:1]
                cell = _literal(statement.value) if isinstance(statement, ast.Expr) else None
            if cell is None:
                raise BadTests(f"the text is not valid JSON ({error})") from error
    return list(cell) if isinstance(cell, list | tuple) else [cell]


def _cases(entry: Any, function: str | None) -> Iterator[Case]:
    if isinstance(entry, str):
        yield from map(_asserted, _parse(textwrap.dedent(entry).strip()).body)
        return
    if not (isinstance(entry, dict) and entry.keys() - _OPTIONAL_KEYS == {"args", "expected"}):
        raise BadTests(f'{excerpt(str(entry))} is not a test; write {{"args": [...], "expected": ...}} or {_FORMS}')
    if not (function and function.isidentifier()):
        raise BadTests(f"the cases need their function's name; put it in the column {FUNCTION_COLUMNS[0]}")
    try:
        args, kwargs, expected = _as_json([entry["args"], entry.get("kwargs") or {}, entry["expected"]])
    except (TypeError, ValueError) as error:
        raise BadTests(f"{excerpt(str(entry))} holds a value that JSON does not have") from error
    if not (isinstance(args, list) and isinstance(kwargs, dict)):
        raise BadTests(f"{excerpt(str(entry))} needs args as a list of the arguments, and any kwargs as a mapping")
    yield Case(function, args, kwargs, expected, lambda value: _as_json(value) == expected)


def _asserted(statement: ast.stmt) -> Case:
    match statement.test if isinstance(statement, ast.Assert) else None:
        case ast.Compare(left, [ast.Eq()], [right]):
            call, literal = (left, right) if _tests_something(left) else (right, left)
            expected = _literal(literal)
            return _case(call, expected, lambda value: value == expected)
        case ast.Compare(call, [ast.Is()], [ast.Constant(None | True | False as constant)]):
            return _case(call, constant, lambda value: value is constant)
        case ast.Call(ast.Attribute(ast.Name("math"), "isclose") | ast.Name("isclose"), [call, literal], keywords):
            number, tolerances = _literal(literal), {str(each.arg): _literal(each.value) for each in keywords}
            close = _case(call, number, lambda value: math.isclose(value, number, **tolerances))
            if close.passes(number):
                return close
        case ast.UnaryOp(ast.Not(), call):
            return _case(call, False, lambda value: not value)
        case ast.Call() as call:
            return _case(call, True, bool)
    raise BadTests(f"{excerpt(ast.unparse(statement))} is not of the form {_FORMS}")


def _tests_something(node: ast.expr) -> bool:
    calls = (each for each in ast.walk(node) if isinstance(each, ast.Call))
    return any(getattr(each.func, "id", None) not in _CONSTRUCTORS for each in calls)


def _case(node: ast.expr, expected: Any, agrees: Callable[[Any], bool]) -> Case:
    match node:
        case ast.Call(ast.Name(name), [ast.Call() as inner], []) if name in _VIEWS and _tests_something(inner):
            return _case(inner, expected, lambda value: agrees(_VIEWS[name](value)))
        case ast.Call(ast.Name(name), args, keywords) if all(each.arg for each in keywords):
            kwargs = {str(each.arg): _literal(each.value) for each in keywords}
            return Case(name, list(map(_literal, args)), kwargs, expected, agrees)
    raise BadTests(f"{excerpt(ast.unparse(node))} is not a call of a function by its name; write {_FORMS}")


def _literal(node: ast.expr) -> Any:
    try:
        match node:
            case ast.Call(ast.Name(name), [argument], []) if name in _CONSTRUCTORS:
                return _CONSTRUCTORS[name](_literal(argument))
        return ast.literal_eval(node)
    except (ValueError, TypeError, OverflowError) as error:
        raise BadTests(f"{excerpt(ast.unparse(node))} is not a literal; write out its value") from error


def _parse(text: str) -> ast.Module:
    try:
        with warnings.catch_warnings(action="ignore"):  # about backslashes, which it keeps
            return ast.parse(text)
    except (SyntaxError, ValueError) as error:
        line = getattr(error, "text", None) or text
        raise BadTests(f"{excerpt(line.strip())} is not valid Python ({error.args[0]})") from error


def _as_json(value: Any) -> Any:
    """JSON has no tuples, and only text for keys."""
    return json.loads(json.dumps(value))


def _check_plain(value: Any, depth: int) -> None:
    if not depth:
        raise RecursionError
    if value is ... or value != value:
        raise BadTests(f"a test holds {'...' if value is ... else 'NaN'}, which cannot be compared")
    if isinstance(value, list | tuple | set | frozenset | dict):
        for each in (*value, *(value.values() if isinstance(value, dict) else ())):
            _check_plain(each, depth - 1)
