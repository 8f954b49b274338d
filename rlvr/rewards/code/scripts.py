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
from rlvr.rewards.code.arguments import guard_arguments
from rlvr.rewards.code.faults import BadTests, called, check_form, check_use, judges, read
from rlvr.rewards.code.program import DEFINITIONS, FUNCTIONS, IMPORTS, free_names

_GIVEN = frozenset({*dir(builtins), "_json_case", "_test_method", "exit", "quit"})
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


@dataclass(frozen=True)
class Script:
    """The steps run in order, in one namespace. The first sets up, and the program's names are bound after it."""

    tree: ast.Module
    steps: Sequence[Sequence[ast.stmt]]
    code: Sequence[CodeType]  # of each
    counted: Sequence[bool]  # which of them are tests
    names: Sequence[str]  # of the program's; the first is the one to look for in a response
    variables: set[str]  # those, and all that the tests bind
    prelude: str  # what the program may take for granted
    starter: str  # the problem's code, which the response may simply continue

    @cached_property
    def classes(self) -> list[str]:
        """Those that the tests define."""
        return [node.name for node in ast.walk(self.tree) if isinstance(node, ast.ClassDef)]

    def asks_for_class(self, name: str, problem: str) -> bool:
        """By what the problem says, or because a name with a capital stands beside a function's."""
        said = re.search(rf"(?i:\bclass(?:es)?\W+)(?:called\W+|named\W+)?{name}\b|\b{name}\W+class\b", problem)
        helper = name != self.names[0] and name in called(self.tree) and not self.names[0][0].isupper()
        return name[0].isupper() and bool(said or helper)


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
    check_form(ast.Module([*helpers, *prepared, *(body := _unskipped(body))], []))
    own = ast.Module(parse(ast.unparse(ast.Module([*helpers, *prepared, *_with_calls(body, entry, starter)], []))), [])
    imports, names = _resolved(own, wanted)
    guard_arguments(own, names)
    # Written out and read again, every expression has a place of its own.
    tree = ast.Module(parse(ast.unparse(ast.Module([*imports, *own.body], []))), [])
    first, rest = tree.body[: len(imports) + len(helpers)], tree.body[len(imports) + len(helpers) :]
    variables, judging = {*names, *_bound(tree)}, _judging(tree)
    # `assert True` is no test, or it would pay a share to every program.
    counted = [
        not isinstance(node, (*DEFINITIONS, ast.Assign)) and _asserts(node, judging) and bool(variables & read(node))
        for node in rest
    ]
    counted[: len(prepared)] = [False] * len(prepared)
    if not any(counted):
        raise BadTests("nothing is asserted, so every program would pass")
    check_use(ast.Module(rest, []), names, wanted)
    shared = [ast.unparse(node) for node in prepared if isinstance(node, (*IMPORTS, ast.ClassDef))]
    steps = [first, *([node] for node in rest)]
    return Script(
        tree, steps, [*map(_compiled, steps)], [False, *counted], names, variables, "\n".join(shared), starter
    )


def _starter(prompt: str, wanted: Sequence[str]) -> tuple[str, list[ast.stmt]]:
    """The prompt, if it is code, and what it has that is finished. The tests use their own copy of that."""
    for code in (prompt, f"{prompt.rstrip()}\n        pass\n"):
        try:
            statements = parse(code)
        except BadTests:
            continue
        if code[:1] != " " and any(isinstance(node, (*DEFINITIONS, *IMPORTS)) for node in statements):
            defined = [node.name for node in statements if isinstance(node, DEFINITIONS)]
            unfinished = {*wanted, *_stubs(statements)} or {*defined}  # with no sign of which, all are to be repaired
            return code, [node for node in statements if getattr(node, "name", None) not in unfinished]
    return "", []


def _stubs(statements: Iterable[ast.stmt]) -> list[str]:
    def is_stub(node: ast.stmt) -> bool:
        if isinstance(node, ast.ClassDef):
            return any(map(is_stub, node.body))
        return isinstance(node, FUNCTIONS) and all(
            isinstance(line, ast.Pass | ast.Raise)
            or (isinstance(line, ast.Expr) and isinstance(line.value, ast.Constant))
            for line in node.body
        )

    return [node.name for node in statements if isinstance(node, DEFINITIONS) and is_stub(node)]


def _is_boilerplate(statement: ast.stmt) -> bool:
    if isinstance(statement, ast.ImportFrom):
        return statement.module in ("solution", "__future__") and not any(name.asname for name in statement.names)
    return bool(re.fullmatch(r"(if __name__ == '__main__':\s+)?unittest\.main\(.*\)", ast.unparse(statement)))


def _unskipped(body: list[ast.stmt]) -> list[ast.stmt]:
    marks = re.compile(r"(unittest\.)?(skip|expectedFailure)\b")
    kept = [
        node
        for node in body
        if not any(marks.match(ast.unparse(decorator)) for decorator in getattr(node, "decorator_list", ()))
    ]
    for node in kept:
        if isinstance(node, ast.ClassDef):
            node.body = _unskipped(node.body) or [ast.Pass()]
    return kept


def _with_calls(body: list[ast.stmt], entry: str | None, starter: str) -> list[ast.stmt]:
    """Adds the calls that a harness would make. Where a name is defined anew, the tests so far run first."""
    parts, defined = [list[ast.stmt]()], set[str]()
    for node in body:
        if isinstance(node, DEFINITIONS):
            if node.name in defined:
                parts.append([])
                defined.clear()
            defined.add(node.name)
        parts[-1].append(node)
    function, classes = entry or "".join(_stubs(parse(starter))[-1:]), dict[str, list[ast.ClassDef]]()
    return [statement for part in parts for statement in _harnessed(part, function, classes)]


def _harnessed(body: list[ast.stmt], function: str, classes: dict[str, list[ast.ClassDef]]) -> list[ast.stmt]:
    """With the calls of `check(candidate)`, and of test functions and classes. `classes` holds their ancestry."""
    used, calls = {name for statement in body for name in read(statement)}, list[ast.stmt]()
    for node in body:
        if isinstance(node, ast.ClassDef):
            family = classes[node.name] = [
                node,
                *(ancestor for base in node.bases for ancestor in classes.get(ast.unparse(base), ())),
            ]
            if any("TestCase" in ast.unparse(base) for kind in family for base in kind.bases):
                calls += parse(
                    f"import unittest\nunittest.defaultTestLoader.loadTestsFromTestCase({node.name}).debug()"
                )
            elif node.name.startswith("Test") or node.name not in used:
                methods = {member.name for kind in family for member in kind.body if isinstance(member, FUNCTIONS)}
                tests = sorted(name for name in methods if name.startswith("test"))
                calls += parse("\n".join(f"_test_method({node.name}, {name!r})" for name in tests))
        elif not isinstance(node, ast.FunctionDef) or node.name in used:
            continue
        elif (node.name.startswith("test") or node.name == "check") and not node.args.args:
            calls += parse(f"{node.name}()")
        elif node.name == "check":
            if not function:
                raise BadTests("check(candidate) needs the function's name; put it in the column entry_point")
            if all(isinstance(line, ast.Assert) for line in node.body):  # then each is a test of its own
                calls += [*parse(f"{node.args.args[0].arg} = {function}"), *node.body]
                body = [statement for statement in body if statement is not node]
            else:
                calls += parse(f"check({function})")
        elif node.name.startswith("test"):
            raise BadTests(f"{node.name} takes arguments, and nothing supplies them")
    return [*body, *calls]


def _resolved(tree: ast.Module, wanted: Sequence[str]) -> tuple[list[ast.stmt], list[str]]:
    """The imports that the tests lack, and the names that are left for the program to define."""
    free, nodes = free_names(ast.unparse(tree)), list(ast.walk(tree))
    for node in nodes:
        if isinstance(node, ast.ImportFrom) and node.names[0].name == "*":
            if node.module not in _STARRED:
                raise BadTests(f"they import * from {node.module}; import each name")
            free -= {*dir(import_module(node.module))} - {*wanted}
    dotted = {node.value.id for node in nodes if isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name)}
    invoked = [name for name in called(tree) if name in free]
    modules = (free & dotted & sys.stdlib_module_names) - {*invoked, *wanted}
    free -= modules
    # A function may be called like one of Python's, as in `assert sum(10, 15) == 6`.
    tiers = (free - _GIVEN - _USUAL.keys() | free & {*wanted}, (free - _GIVEN) & {*invoked}, set(invoked[-1:]))
    if not (taken := next(filter(None, tiers[: 1 if wanted else None]), None)):
        raise BadTests("they never use the program")
    lines = [f"import {name}" for name in sorted(modules)]
    lines += [f"from {_USUAL[name]} import {name}" for name in sorted(free & _USUAL.keys() - taken)]
    order = list(dict.fromkeys([*wanted, *sorted(invoked, key=lambda name: name[0].isupper()), *sorted(taken)]))
    return parse("\n".join(lines)), [name for name in order if name in taken]


def _judging(tree: ast.Module) -> set[str]:
    """The functions and classes that assert something, themselves or through others."""
    definitions, found = [node for node in tree.body if isinstance(node, DEFINITIONS)], set[str]()
    while more := {node.name for node in definitions if node.name not in found and _asserts(node, found)}:
        found |= more
    return found


def _asserts(statement: ast.stmt, judging: set[str]) -> bool:
    return any(map(judges, ast.walk(statement))) or bool(judging & read(statement))


def _bound(tree: ast.AST) -> Iterator[str]:
    for node in ast.walk(tree):
        match node:
            case ast.Name(name, ast.Store()) | ast.arg(name) | ast.FunctionDef(name) | ast.ClassDef(name):
                yield name
            case ast.ExceptHandler(name=str(name)) | ast.MatchAs(name=str(name)):
                yield name


def _compiled(statements: Sequence[ast.stmt]) -> CodeType:
    """Some mistakes, such as a stray return, show only here."""
    try:
        with warnings.catch_warnings(action="ignore"):
            return compile(ast.Module(list(statements), []), "<tests>", "exec", dont_inherit=True, optimize=0)
    except SyntaxError as error:
        raise BadTests(f"they are not valid Python ({error.msg})") from error
