"""A data row's tests, as data sets give them: test code, calls with their values, or input and output."""

import ast
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from rlvr.errors import excerpt
from rlvr.rewards.cells import find_cell, structured
from rlvr.rewards.code.comparison import Tolerance, other_answers, stated_tolerance
from rlvr.rewards.code.faults import BadTests
from rlvr.rewards.code.scripts import Script, parse, read_script
from rlvr.rewards.code.watch import MAX_OUTPUT_BYTES

COLUMNS = {"hidden": ("hidden_tests", "tests", "test_list"), "public": ("public_tests",)}
# Other data sets' names for the hidden suite. Their problems usually quote some of it as examples.
OTHER_COLUMNS = (
    *("input_output", "verification_info", "test_cases", "private_tests", "official_tests", "test"),
    *("reward_model.ground_truth", "ground_truth"),
)
FUNCTION_COLUMNS = ("entry_point", "function", "fn_name")
MAX_TESTS = 10_000
MAX_CODE_CHARACTERS = 2**22
_PAIRS = (("inputs", "outputs"), ("input", "output"), ("input", "expected_output"), ("stdin", "stdout"))
_HOLDERS = ("test_cases", "tests", "assert_case", "functional")
_OPTIONAL_KEYS = {"kwargs", "id", "name", "description"}
# "Return the array's length" and "return the list index" say no such thing.
_RETURNS_LIST = re.compile(
    r"(?i)\breturns? (?:an? (?:\w+ )?(?:list|array)\b|the (?:\w+ )?(?:list|array)(?: of\b|\.))|-> *list\b"
)


@dataclass(frozen=True)
class Exchange:
    """What a program reads on its standard input, and must print."""

    given: str
    expected: str


@dataclass(frozen=True)
class _Call:
    function: str | None
    args: Any
    kwargs: Any
    accepted: list[Any]

    def code(self, tolerance: Tolerance) -> str:
        if not (self.function and self.function.isidentifier()):
            raise BadTests(f"the cases need their function's name; put it in the column {FUNCTION_COLUMNS[0]}")
        if not (isinstance(self.args, list | tuple) and isinstance(self.kwargs, Mapping)):
            raise BadTests(
                f"{excerpt(str(self.args))} needs args as a list of the arguments, and any kwargs as a mapping"
            )
        try:
            case = json.dumps([self.args, self.kwargs, tolerance, *self.accepted])
        except (TypeError, ValueError) as error:
            raise BadTests(f"the case {excerpt(str(self.args))} holds a value that JSON does not have") from error
        if any(value != value for value in self.accepted):
            raise BadTests("a test expects NaN, which cannot be compared")
        return f"_json_case({self.function}, {case!r})"

    @property
    def example(self) -> tuple[str, str]:
        named = (f"{name}={value!r}" for name, value in self.kwargs.items())
        return f"{self.function}({', '.join([*map(repr, self.args), *named])})", repr(self.accepted[0])


@dataclass(frozen=True)
class Suite:
    """It has a script or exchanges, never both."""

    column: str
    cell: Any
    script: Script | None = None
    exchanges: Sequence[Exchange] = ()
    examples: Sequence[tuple[str, str]] = ()  # each plain test's call and value, as a prompt might quote them
    first: str = ""  # of several asserts, with the code that sets it up


def read_suite(row: Mapping[str, Any], suite: str, problem: str = "") -> Suite:
    found = find_cell(row, [*COLUMNS[suite], *OTHER_COLUMNS * (suite == "hidden")])
    if not found and suite == "hidden" and (keys := _paired(row)):
        found = keys[1], {key: structured(row[key]) if key.endswith("s") else row[key] for key in keys}
    if not found:
        raise BadTests(f"it has no {suite} tests; put them in the column {' or '.join(COLUMNS[suite])}")
    try:
        return _suite(found[0], found[1], row, problem)
    except (RecursionError, MemoryError) as error:
        raise BadTests(f"in {found[0]}, values are nested too deep") from error
    except BadTests as error:
        raise BadTests(f"in {found[0]}, {error}") from error


def text_of(row: Mapping[str, Any], *names: str) -> str:
    """Of a cell that holds code, whole or as a list of lines."""
    cell = (find_cell(row, names) or ("", ""))[1]
    return "\n".join(map(str, lines)) if isinstance(lines := structured(cell), list | tuple) else str(cell)


def _suite(column: str, cell: Any, row: Mapping[str, Any], problem: str) -> Suite:
    function = text_of(row, *FUNCTION_COLUMNS).strip() or None
    if isinstance(tests := structured(cell), str) and re.match(r"\s*(\[\s*[\"'{\[]|\{\s*[\"'])", tests):
        raise BadTests(f"{excerpt(tests)} is not valid JSON")
    returns_list = bool(_RETURNS_LIST.search(f"{problem}\n{text_of(row, 'starter_code')}"))
    entries = list(_entries(tests, function, returns_list))
    if not 0 < len(entries) <= MAX_TESTS:
        raise BadTests(f"there are {len(entries):,} tests, and there must be from 1 to {MAX_TESTS:,}")
    if not any(isinstance(entry, str) for entry in entries) and (words := other_answers(problem)):
        raise BadTests(f"each test has one answer, and the problem says {excerpt(words)}; make its answer unique")
    if exchanges := [entry for entry in entries if isinstance(entry, Exchange)]:
        if len(exchanges) < len(entries):
            raise BadTests("some tests are on standard input and some are not; keep one kind")
        if not any(exchange.expected.strip() for exchange in exchanges):
            raise BadTests("every output is empty, so a program that does nothing would pass")
        if max(len(exchange.expected) for exchange in exchanges) > MAX_OUTPUT_BYTES // 2:
            raise BadTests(f"an output has over {MAX_OUTPUT_BYTES // 2:,} characters")
        return Suite(column, cell, exchanges=exchanges)
    texts = [entry for entry in entries if isinstance(entry, str)]
    calls = [entry for entry in entries if isinstance(entry, _Call)]
    tolerance = stated_tolerance(problem) if calls else None
    code = [
        entry if isinstance(entry, str) else entry.code(tolerance)
        for entry in entries
        if not isinstance(entry, Exchange)
    ]
    if sum(map(len, code)) > MAX_CODE_CHARACTERS:
        raise BadTests(f"they have over {MAX_CODE_CHARACTERS:,} characters")
    setup = "\n".join(text_of(row, name) for name in ("test_imports", "test_setup_code")).strip()
    prompts = [(find_cell(row, [name]) or ("", ""))[1] for name in ("prompt", "problem", "question")]
    entry = calls[0].function if calls else function
    script = read_script(code, setup, next((text for text in prompts if text and isinstance(text, str)), ""), entry)
    asserts = [node for text in texts for node in parse(text) if isinstance(node, ast.Assert)]
    examples = [*(call.example for call in calls), *filter(None, (_example(node, script.names) for node in asserts))]
    first = f"{setup}\n{ast.unparse(asserts[0])}".strip() if len(asserts) > 1 else ""
    return Suite(column, cell, script, examples=examples, first=first)


def _entries(tests: Any, function: str | None, returns_list: bool) -> Iterator[str | _Call | Exchange]:
    if isinstance(tests, str):
        yield tests
        return
    if isinstance(tests, list | tuple):
        yield from (entry for item in tests for entry in _entries(item, function, returns_list))
        return
    fields = tests if isinstance(tests, Mapping) else {}
    function = fields.get("fn_name") or function
    if not re.match("(?i)py", str(fields.get("language") or "python")):
        raise BadTests(f"the language is {fields['language']}, and only Python can be run")
    if fields.keys() - _OPTIONAL_KEYS == {"args", "expected"}:
        yield _Call(function, fields["args"], fields.get("kwargs") or {}, [fields["expected"]])
    elif holder := find_cell(fields, _HOLDERS):
        yield from _entries(structured(holder[1]), function, returns_list)
    elif keys := _paired(fields):
        yield from _pairs(fields[keys[0]], fields[keys[1]], keys[0] == "inputs", function, returns_list)
    else:
        raise BadTests(
            f'{excerpt(str(tests))} is not a test; write an assert, {{"args": [...], "expected": ...}} '
            'or {"input": ..., "output": ...}'
        )


def _paired(fields: Mapping[str, Any]) -> tuple[str, str] | None:
    return next((keys for keys in _PAIRS if keys[0] in fields and fields.get(keys[1]) is not None), None)


def _pairs(
    given: Any, expected: Any, plural: bool, function: str | None, returns_list: bool
) -> Iterator[_Call | Exchange]:
    """CodeContests has lists under the singular names. APPS may give a text as a list of its lines."""
    if not (plural or (not function and isinstance(given, list) and isinstance(expected, list))):
        given, expected = [given], [expected]
    if not (isinstance(given, list | tuple) and isinstance(expected, list | tuple) and len(given) == len(expected)):
        raise BadTests("the inputs and outputs must be two lists of one length")
    # APPS wraps each value of some problems in a list. One or two lists of one item may also be just that.
    wrapped = plural and all(isinstance(value, list) and len(value) == 1 for value in expected)
    wrapped = wrapped and (not returns_list or any(isinstance(value[0], list) for value in expected))
    for args, value in zip(given, expected, strict=True):
        if not function:
            yield Exchange(_lines("" if args is None else args).removesuffix("\n") + "\n", _lines(value))
            continue
        if isinstance(args, str):  # in verl's data, a line of JSON for each argument, and one for the value
            with suppress(ValueError):
                args = [json.loads(line) for line in args.splitlines()]
                value = json.loads(value) if isinstance(value, str) else value
        yield _Call(function, args, {}, [value[0], *[value] * (len(expected) < 3)] if wrapped else [value])


def _lines(value: Any) -> str:
    lines = value if isinstance(value, list | tuple) else [value]
    if not all(isinstance(line, str | int | float) for line in lines):
        raise BadTests(f"{excerpt(str(value))} is not a text; if the tests call a function, name it in fn_name")
    return "\n".join(map(str, lines)).replace("\r\n", "\n")


def _example(statement: ast.Assert, names: Sequence[str]) -> tuple[str, str] | None:
    test = statement.test
    calls = (node for node in ast.walk(test) if isinstance(node, ast.Call) and getattr(node.func, "id", "") in names)
    if (call := next(calls, None)) is None:
        return None
    sides = [test.left, *test.comparators] if isinstance(test, ast.Compare) else []
    value = next(
        (side for side in sides if call not in ast.walk(side)), ast.Constant(not isinstance(test, ast.UnaryOp))
    )
    return ast.unparse(call), ast.unparse(value)
