"""Reads a row's test code without running it: its steps, and the names that it takes from the program."""

import ast
import builtins
import re
import sys
import textwrap
import warnings
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from importlib import import_module
from types import CodeType

from rlvr.errors import excerpt
from rlvr.rewards.code.program import free_names

_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
_DEFINITIONS = (*_FUNCTIONS, ast.ClassDef)
_IMPORTS = (ast.Import, ast.ImportFrom)
_GIVEN = frozenset({*dir(builtins), "_json_case", "exit", "quit"})
# Tests lean on their solution's imports. These come from the library, or a program could redefine an expected value.
_USUAL = {
    **dict.fromkeys(("Counter", "OrderedDict", "defaultdict", "deque", "namedtuple"), "collections"),
    **dict.fromkeys(("Any", "Dict", "List", "Optional", "Set", "Tuple", "Union"), "typing"),
    **dict.fromkeys(("inf", "isclose", "nan", "pi", "sqrt"), "math"),
    **dict.fromkeys(("date", "datetime", "timedelta"), "datetime"),
    "Decimal": "decimal",
    "Fraction": "fractions",
    "deepcopy": "copy",
}
_STARRED = "bisect collections copy datetime functools heapq itertools math operator random re string typing".split()  # noqa: SIM905


class BadTests(Exception):
    """The message is the cause, as it follows a row's name."""


@dataclass(frozen=True)
class Script:
    """The steps run in order, in one namespace. The first sets up, and the program's names are bound after it."""

    tree: ast.Module
    steps: Sequence[Sequence[ast.stmt]]
    counted: Sequence[bool]  # which of them are tests
    names: Sequence[str]  # of the program's; the first is the one to look for in a response
    prelude: str  # what the program may take for granted
    starter: str  # the problem's code, which the response may simply continue

    @cached_property
    def code(self) -> list[CodeType]:
        return [_compiled(step) for step in self.steps]

    @cached_property
    def classes(self) -> list[str]:
        """Those that the tests define."""
        return [node.name for node in ast.walk(self.tree) if isinstance(node, ast.ClassDef)]

    def asks_for_class(self, name: str, problem: str) -> bool:
        """By what the problem says, or because a name with a capital stands beside a function's."""
        said = re.search(rf"(?i:\bclass(?:es)?\W+)(?:called\W+|named\W+)?{name}\b|\b{name}\W+class\b", problem)
        helper = name != self.names[0] and name in _called(self.tree) and not self.names[0][0].isupper()
        return name[0].isupper() and bool(said or helper)

    def is_constant(self, place: Sequence[int]) -> bool:
        """Whether the expression at these lines and columns is the same under every program."""
        variables = {*self.names, *_bound(self.tree)}
        return any(
            isinstance(node, ast.expr)
            and [node.lineno, node.end_lineno, node.col_offset, node.end_col_offset] == place
            and not variables & _read(node)
            for node in ast.walk(self.tree)
        )

    @property
    def catches(self) -> bool:
        return any(isinstance(node, ast.Try) or getattr(node, "id", "") == "suppress" for node in ast.walk(self.tree))

    def depends(self, step: int) -> bool:
        """Whether the step has anything that a program could change."""
        return bool({*self.names, *_bound(self.tree)} & _read(ast.Module(list(self.steps[step]), [])))

    def may_loop(self, step: int) -> bool:
        """Whether the step could run long by itself, whatever the program returns."""
        defined = {node.name for node in ast.walk(self.tree) if isinstance(node, _DEFINITIONS)} | {"time", "range"}
        return any(
            isinstance(node, ast.While | ast.For | ast.comprehension) or getattr(node, "id", "") in defined
            for statement in self.steps[step]
            for node in ast.walk(statement)
        )


def parse(text: str) -> list[ast.stmt]:
    try:
        with warnings.catch_warnings(action="ignore"):  # about backslashes, which it keeps
            return ast.parse(textwrap.dedent(text.replace("\r\n", "\n")).strip()).body
    except (SyntaxError, ValueError) as error:
        line = getattr(error, "text", None) or text
        raise BadTests(f"{excerpt(line.strip())} is not valid Python ({error.args[0]})") from error


def read_script(tests: Sequence[str], setup: str, prompt: str, entry: str | None) -> Script:
    """`prompt` counts if it is code, as HumanEval's is. `entry` is a name, or an expression such as `Solution().f`."""
    wanted = re.findall(r"^\w+", entry or "")
    starter, helpers = _starter(prompt, wanted)
    prepared = parse(setup)
    body = [statement for text in tests for statement in parse(text) if not _is_boilerplate(statement)]
    body = _with_calls(body, entry, _stubs(parse(starter)))
    own = ast.Module([*helpers, *prepared, *body], [])
    _check(own)
    imports, names = _resolved(own, wanted)
    _protect_inputs(own, names)
    # Written out and read again, every expression has a place of its own.
    tree = ast.Module(parse(ast.unparse(ast.Module([*imports, *own.body], []))), [])
    first, rest = tree.body[: len(imports) + len(helpers)], tree.body[len(imports) + len(helpers) :]
    variables, judging = {*names, *_bound(tree)}, _judging(tree)
    # `assert True` is no test, or it would pay a share to every program.
    counted = [
        not isinstance(node, (*_DEFINITIONS, ast.Assign)) and _asserts(node, judging) and bool(variables & _read(node))
        for node in rest
    ]
    counted[: len(prepared)] = [False] * len(prepared)
    if not any(counted):
        raise BadTests("nothing is asserted, so every program would pass")
    shared = [ast.unparse(node) for node in prepared if isinstance(node, (*_IMPORTS, ast.ClassDef))]
    script = Script(tree, [first, *([node] for node in rest)], [False, *counted], names, "\n".join(shared), starter)
    script.code  # noqa: B018 - some mistakes, such as a stray return, show only when it is compiled
    return script


def _starter(prompt: str, wanted: Sequence[str]) -> tuple[str, list[ast.stmt]]:
    """The prompt, if it is code, and what it has that is finished. The tests use their own copy of that."""
    for code in (prompt, f"{prompt.rstrip()}\n        pass\n"):
        try:
            statements = parse(code)
        except BadTests:
            continue
        if code[:1] != " " and any(isinstance(node, (*_DEFINITIONS, *_IMPORTS)) for node in statements):
            defined = [node.name for node in statements if isinstance(node, _DEFINITIONS)]
            unfinished = {*wanted, *_stubs(statements)} or {*defined}  # with no sign of which, all are to be repaired
            return code, [node for node in statements if getattr(node, "name", None) not in unfinished]
    return "", []


def _stubs(statements: Iterable[ast.stmt]) -> list[str]:
    def is_stub(node: ast.stmt) -> bool:
        if isinstance(node, ast.ClassDef):
            return any(map(is_stub, node.body))
        return isinstance(node, _FUNCTIONS) and all(
            isinstance(line, ast.Pass | ast.Raise)
            or (isinstance(line, ast.Expr) and isinstance(line.value, ast.Constant))
            for line in node.body
        )

    return [node.name for node in statements if isinstance(node, _DEFINITIONS) and is_stub(node)]


def _is_boilerplate(statement: ast.stmt) -> bool:
    if isinstance(statement, ast.ImportFrom):
        return statement.module in ("solution", "__future__") and not any(name.asname for name in statement.names)
    return bool(re.fullmatch(r"(if __name__ == '__main__':\s+)?unittest\.main\(.*\)", ast.unparse(statement)))


def _with_calls(body: list[ast.stmt], entry: str | None, stubs: Sequence[str]) -> list[ast.stmt]:
    """Adds the calls that a harness would make: of `check(candidate)`, of test functions and of unittest's cases."""
    used, calls = {name for statement in body for name in _read(statement)}, list[ast.stmt]()
    for node in body:
        if isinstance(node, ast.ClassDef) and any("TestCase" in ast.unparse(base) for base in node.bases):
            calls += parse(f"import unittest\nunittest.defaultTestLoader.loadTestsFromTestCase({node.name}).debug()")
        elif not isinstance(node, _DEFINITIONS) or node.name in used:
            continue
        elif isinstance(node, ast.ClassDef):
            methods = [own.name for own in node.body if isinstance(own, _FUNCTIONS) and own.name.startswith("test")]
            calls += parse("\n".join(f"{node.name}().{method}()" for method in methods))
        elif (node.name.startswith("test") or node.name == "check") and isinstance(node, ast.AsyncFunctionDef):
            raise BadTests(f"{node.name} is async, and no test can be")
        elif (node.name.startswith("test") or node.name == "check") and not node.args.args:
            calls += parse(f"{node.name}()")
        elif node.name == "check":
            if not (function := entry or "".join(stubs[-1:])):
                raise BadTests("check(candidate) needs the function's name; put it in the column entry_point")
            if all(isinstance(line, ast.Assert) for line in node.body):  # then each is a test of its own
                calls += [*parse(f"{node.args.args[0].arg} = {function}"), *node.body]
            else:
                calls += parse(f"check({function})")
        elif node.name.startswith("test"):
            raise BadTests(f"{node.name} takes arguments, and nothing supplies them")
    return [*body, *calls]


def _check(whole: ast.Module) -> None:
    for node in ast.walk(whole):
        if isinstance(node, _IMPORTS):
            modules = [node.module or "."] if isinstance(node, ast.ImportFrom) else [own.name for own in node.names]
            if other := [name for name in modules if name.partition(".")[0] not in sys.stdlib_module_names]:
                raise BadTests(f"they import {other[0]}, and the sandbox has only the standard library")
        elif isinstance(node, ast.Assert) and isinstance(node.test, ast.Tuple) and node.test.elts:
            raise BadTests(f"{excerpt(ast.unparse(node))} asserts a tuple, which is always true")


def _resolved(tree: ast.Module, wanted: Sequence[str]) -> tuple[list[ast.stmt], list[str]]:
    """The imports that the tests lack, and the names that are left for the program to define."""
    free, nodes = free_names(ast.unparse(tree)), list(ast.walk(tree))
    for node in nodes:
        if isinstance(node, ast.ImportFrom) and node.names[0].name == "*":
            if node.module not in _STARRED:
                raise BadTests(f"they import * from {node.module}; import each name")
            free -= {*dir(import_module(node.module))} - {*wanted}
    dotted = {node.value.id for node in nodes if isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name)}
    called = [name for name in _called(tree) if name in free]
    modules = (free & dotted & sys.stdlib_module_names) - {*called, *wanted}
    free -= modules
    # A function may be called like one of Python's, as in `assert sum(10, 15) == 6`.
    tiers = (free - _GIVEN - _USUAL.keys() | free & {*wanted}, (free - _GIVEN) & {*called}, set(called[-1:]))
    if not (taken := next(filter(None, tiers[: 1 if wanted else None]), None)):
        raise BadTests("they never use the program")
    lines = [f"import {name}" for name in sorted(modules)]
    lines += [f"from {_USUAL[name]} import {name}" for name in sorted(free & _USUAL.keys() - taken)]
    order = list(dict.fromkeys([*wanted, *sorted(called, key=lambda name: name[0].isupper()), *sorted(taken)]))
    return parse("\n".join(lines)), [name for name in order if name in taken]


def _protect_inputs(tree: ast.Module, names: Sequence[str]) -> None:
    """In `f(items) == sorted(items)`, f gets a copy, or it could empty the list and return another empty one.

    Where the tests look at an argument by itself, they are checking what was done to it, and it stays shared.
    """
    nodes = list(ast.walk(tree))
    checks = (node for node in nodes if isinstance(node, ast.FunctionDef) and node.name == "check")
    functions = {*names, *(argument.arg for check in checks for argument in check.args.args)}
    assigned = {name: node.value for node in nodes if isinstance(node, ast.Assign) for name in _read(node.targets[0])}

    def parts(side: ast.expr) -> list[ast.AST]:
        return [part for own in (side, *filter(None, map(assigned.get, _read(side)))) for part in ast.walk(own)]

    def calls(side: ast.expr) -> list[ast.Call]:
        return [part for part in parts(side) if isinstance(part, ast.Call) and _read(part.func) & functions]

    def places(nodes: Iterable[ast.AST]) -> set[str]:
        return {ast.unparse(node) for node in nodes if isinstance(node, ast.Name | ast.Subscript | ast.Attribute)}

    compared, inspected = list[tuple[list[ast.Call], set[str]]](), set[str]()
    for node in nodes:
        match node:
            case ast.Compare(left, [ast.Eq()], [right]) | ast.Call(ast.Attribute(_, "assertEqual"), [left, right, *_]):
                results, oracle = (calls(left), right) if calls(left) else (calls(right), left)
                if not results:
                    inspected |= places(ast.walk(node))
                elif not calls(oracle):
                    compared.append((results, places(parts(oracle)) - places([oracle])))

    def protected(argument: ast.expr, read: set[str]) -> ast.expr:
        if isinstance(argument, ast.Starred):
            return ast.Starred(protected(argument.value, read))
        return ast.Call(ast.Name("_unshared"), [argument], []) if places([argument]) & read - inspected else argument

    for results, read in compared:
        for call in results:
            call.args = [protected(argument, read) for argument in call.args]
            call.keywords = [ast.keyword(keyword.arg, protected(keyword.value, read)) for keyword in call.keywords]


def _judging(tree: ast.Module) -> set[str]:
    """The functions and classes that assert something, themselves or through others."""
    definitions, found = [node for node in tree.body if isinstance(node, _DEFINITIONS)], set[str]()
    while more := {node.name for node in definitions if node.name not in found and _asserts(node, found)}:
        found |= more
    return found


def _asserts(statement: ast.stmt, judging: set[str]) -> bool:
    return any(map(_judges, ast.walk(statement))) or bool(judging & _read(statement))


def _judges(node: ast.AST) -> bool:
    callee = ast.unparse(node.func) if isinstance(node, ast.Call) and not isinstance(node.func, ast.Call) else ""
    return isinstance(node, ast.Assert | ast.Raise) or bool(
        re.search(r"\.(assert|fail)|^(sys\.)?exit$|^_json_case$", callee)
    )


def _called(tree: ast.AST) -> Iterator[str]:
    """Outermost first."""
    return (node.func.id for node in ast.walk(tree) if isinstance(node, ast.Call) and isinstance(node.func, ast.Name))


def _read(tree: ast.AST) -> set[str]:
    return {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}


def _bound(tree: ast.AST) -> Iterator[str]:
    for node in ast.walk(tree):
        match node:
            case ast.Name(name, ast.Store()) | ast.arg(name) | ast.FunctionDef(name) | ast.ClassDef(name):
                yield name
            case ast.ExceptHandler(name=str(name)) | ast.MatchAs(name=str(name)):
                yield name


def _compiled(statements: Sequence[ast.stmt]) -> CodeType:
    try:
        with warnings.catch_warnings(action="ignore"):
            return compile(ast.Module(list(statements), []), "<tests>", "exec", dont_inherit=True, optimize=0)
    except SyntaxError as error:
        raise BadTests(f"they are not valid Python ({error.msg})") from error
