"""The programs that a row's tests are tried with, and the failures that are then the tests' own."""

import ast
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from rlvr.errors import excerpt
from rlvr.rewards.cells import find_cell, structured
from rlvr.rewards.code.cases import Suite, text_of
from rlvr.rewards.code.faults import judges, read
from rlvr.rewards.code.program import DEFINITIONS
from rlvr.rewards.code.scripts import Script
from rlvr.rewards.code.watch import TESTS_TIMEOUT

MAX_SOLUTIONS = 3  # of APPS's, some of which need another Python or a library
_EXPECTING = ("assertRaises", "suppress")


def solutions(row: Mapping[str, Any], column: str) -> list[str]:
    if solution := text_of(row, "canonical_solution", *["code"] * (column == "test_list")):
        return [solution]
    listed = structured(found[1]) if (found := find_cell(row, ["solutions"])) else None
    return [text for text in listed[:MAX_SOLUTIONS] if isinstance(text, str)] if isinstance(listed, list) else []


def trivial(script: Script, body: str) -> str:
    """A program in which every function has this body."""
    caught = _caught(script)
    return "\n".join(
        f"class {name}(Exception): pass" if name in caught else f"def {name}(*args, **kwargs): {body}"
        for name in script.names
    )


def shortcuts(suite: Suite, script: Script) -> Iterator[tuple[str, Sequence[str]]]:
    """What a wrong program might get away with here, and bodies that cannot all pass sound tests."""
    if caught := _caught(script):
        yield "returns any object", ["return object()"]
        yield from (("always raises", [f"raise {name}"]) for name in sorted(caught))
    statements = (node.value for node in ast.walk(script.tree) if isinstance(node, ast.Expr))
    calls = (call for call in statements if isinstance(call, ast.Call) and not judges(call))
    if any(read(argument) - {*script.names} for call in calls for argument in call.args):
        # One of the two may be what the problem asks for.
        yield "throws its input away", [f"del args[0][{kept}:]" for kept in (0, 1)]
    if suite.column == "test_list" and suite.first and len(values := {value for _, value in suite.examples}) == 1:
        yield "always returns the first test's value", [f"return {values.pop()}"]


def _caught(script: Script) -> set[str]:
    """The names of the exceptions that the tests expect."""
    names = set[str]()
    for node in ast.walk(script.tree):
        match node:
            case ast.ExceptHandler(kind):
                names |= {"Exception", *(read(kind) if kind else ())}
            case ast.Call(ast.Name(name) | ast.Attribute(_, name), [kind, *_]) if name.startswith(_EXPECTING):
                names |= {"Exception", *read(kind)}
    return names


def blame(script: Script, step: int, used: bool, failure: str, raised: Sequence[Any]) -> str | None:
    """Why a step's failure is not the program's doing, if it is not. `used` says that the program has been called."""
    nodes = [node for statement in script.steps[step] for node in ast.walk(statement)]
    if failure == "unsendable":
        return "they pass the program an object that cannot be copied"
    if failure == TESTS_TIMEOUT and (_may_loop(script, nodes) or (step and not used)):
        return "they run out of time or crash"
    if failure == "raised":
        kind, message, place = raised
        if not used or kind.endswith(("ImportError", "NotFoundError")) or _is_constant(script, place):
            return f"they raise {kind} {excerpt(message)}"
    if (
        failure == "wrong"
        and step
        and not (used and any(getattr(node, "id", "") in script.variables for node in nodes))
    ):
        return "an assertion fails whatever the program does"
    return None


def _is_constant(script: Script, place: Sequence[int]) -> bool:
    """Whether the expression at these lines and columns is the same under every program."""
    return any(
        isinstance(node, ast.expr)
        and [node.lineno, node.end_lineno, node.col_offset, node.end_col_offset] == place
        and not script.variables & read(node)
        for node in ast.walk(script.tree)
    )


def _may_loop(script: Script, nodes: Sequence[ast.AST]) -> bool:
    """Whether these could run long by themselves, whatever the program returns."""
    defined = {node.name for node in ast.walk(script.tree) if isinstance(node, DEFINITIONS)} | {"time", "range"}
    return any(
        isinstance(node, ast.While | ast.For | ast.comprehension) or getattr(node, "id", "") in defined
        for node in nodes
    )
