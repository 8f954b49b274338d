"""Finds the calls whose expected value comes from their own argument, as in `f(items) == sorted(items)`.

If the tests saw what such a call does to its argument, f could empty the list and return another empty one.
"""

import ast
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import permutations

from rlvr.errors import excerpt
from rlvr.rewards.code.faults import BadTests, called, judges, read
from rlvr.rewards.code.program import FUNCTIONS, free_names

_Links = Sequence[tuple[set[str], set[str]]]  # whatever has one of the first names passes it on to all the second


def guard_arguments(tree: ast.Module, names: Sequence[str]) -> None:
    """Wraps those calls' functions in `_guarded`. The tree's line numbers must be in order."""
    functions = [node for node in ast.walk(tree) if isinstance(node, FUNCTIONS)]
    definitions = [(free_names(ast.unparse(node)), {node.name}) for node in functions]
    outer = list(_own(tree))
    shared = _spread(names, [*definitions, *_links(outer)])
    for scope in (tree, *functions):
        nodes = list(_own(scope))
        passed = {node.arg for node in nodes if isinstance(node, ast.arg)}
        results = _spread(shared - passed | passed & {*called(scope)}, _links(nodes))
        pairs = [(node, *pair) for node in nodes for pair in _operands(node, results)]
        _check_expected(nodes, outer, pairs, names)
        if not (beside := [(node, other) for node, one, other in pairs if _names(one) & results]):
            continue
        oracles = [(node, used) for node, other in beside if (used := _names(other)) and not used & results]
        discarded = {node.value for node in nodes if isinstance(node, ast.Expr)}
        aliases = _aliases([*outer, *nodes]) if oracles else []
        for call in nodes if oracles else ():
            if isinstance(call, ast.Call) and call not in discarded and _names(call.func) & results:
                if not (given := {name for argument in _given(call) for name in _names(argument)} - {*names}):
                    continue
                later = _while_bound(call, given, nodes)
                derived = _spread(_spread(given, aliases), [*definitions, *_links(later)])
                if any(used & derived and node in later for node, used in oracles):
                    _guard(call, given, later, results)


def _guard(call: ast.Call, given: set[str], later: Collection[ast.AST], results: set[str]) -> None:
    """Tests that also say what the argument must be afterwards are checking the change, and need no guard."""
    arguments, strict, partly = {ast.unparse(argument) for argument in _given(call)}, False, None
    checks = [node.test if isinstance(node, ast.Assert) else node for node in later if judges(node)]
    for node in (part for check in checks for part in ast.walk(check)):
        sides = _compared(node)
        for one, other in permutations(sides, 2):
            whole, text = ast.unparse(one) in arguments, ast.unparse(node)
            if whole and re.search(r" is not (?!None)|assertIsNot\(", text):
                strict = True
            elif whole and re.search(r" is (?!not|None)|assertIs\(", text):
                return
            elif not _names(other) & results and re.search(r" == |Equal\(", text):
                parts = [part for part in ast.walk(one) if isinstance(part, ast.Subscript)]
                if whole or any(
                    ast.unparse(part.value) in arguments and _names(part.slice) & results for part in parts
                ):
                    return
                if _names(one) & given and not _names(one) & results:
                    partly = text
    if partly:
        raise BadTests(
            f"{excerpt(partly)} checks a part of an argument that an expected value is also computed from; "
            "compute that value before the call"
        )
    call.func = ast.Call(ast.Name("_guarded"), [call.func, ast.Constant(strict)], [])


def _check_expected(
    nodes: Sequence[ast.AST],
    outer: Sequence[ast.AST],
    pairs: Iterable[tuple[ast.AST, ast.expr, ast.expr]],
    names: Sequence[str],
) -> None:
    """In `f(1) == Point(1, 2)`, a Point of the program's would tell it the expected value."""
    functions = {name for name in names if not name[0].isupper()}
    if not (functions and (classes := {*names} - functions)):
        return
    returned, made = _spread(functions | {"candidate"}, _columns(nodes)), _spread(classes, _columns([*outer, *nodes]))
    calls = [node for node in nodes if isinstance(node, ast.Call) and _names(node.func) & returned]
    # The function may know what it is passed, but `case[0]` passes nothing of `case[1]`.
    passed = (part for call in calls for part in (call.func, *_given(call)) if not isinstance(part, ast.Subscript))
    made -= {name for part in passed for name in _names(part)} - classes
    for node, one, other in pairs:
        by_identity = re.search(r"(?i)isinstance|issubclass|raises|type\(| is |assertIs", text := ast.unparse(node))
        compares = (isinstance(node, ast.Compare) or judges(node)) and not by_identity
        if compares and _names(one) & returned and _names(other) & made and not _names(other) & returned:
            raise BadTests(
                f"{excerpt(text)} has the program build the expected value; "
                f"define {min(classes & _names(other) or classes)} in test_setup_code, or compare its fields"
            )


def _own(scope: ast.AST) -> Iterator[ast.AST]:
    """Its nodes, without those of the functions inside it."""
    pending = [scope]
    for node in pending:
        pending += (child for child in ast.iter_child_nodes(node) if not isinstance(child, FUNCTIONS))
        yield node


def _while_bound(call: ast.Call, given: set[str], nodes: Sequence[ast.AST]) -> set[ast.AST]:
    """The nodes from the call's line on, until all the names in its arguments have been assigned anew."""
    assigned = [node for node in nodes if isinstance(node, ast.Assign) and node.lineno > call.lineno]
    ends = [
        min((node.lineno for node in assigned if name in map(ast.unparse, node.targets)), default=0) for name in given
    ]
    last = max(ends) if all(ends) else float("inf")
    lines = ((node, getattr(node.iter if isinstance(node, ast.comprehension) else node, "lineno", 0)) for node in nodes)
    return {node for node, line in lines if call.lineno <= line <= last}


def _operands(node: ast.AST, results: set[str]) -> Iterator[tuple[ast.expr, ast.expr]]:
    """Each two values that the tests bring together here."""
    match node:
        case ast.Compare(left, _, others):
            yield from permutations([left, *others], 2)
        case ast.BinOp(left, _, right):
            yield from permutations([left, right])
        case ast.Call(function) if not _names(function) & results or hasattr(set, getattr(function, "attr", "")):
            yield from permutations([function, *_given(node)][:6], 2)


def _compared(node: ast.AST) -> list[ast.expr]:
    if isinstance(node, ast.Compare):
        return [node.left, *node.comparators]
    return node.args[:2] if isinstance(node, ast.Call) and judges(node) else []


def _given(call: ast.Call) -> list[ast.expr]:
    return [*call.args, *(keyword.value for keyword in call.keywords)]


def _bindings(nodes: Iterable[ast.AST]) -> Iterator[tuple[ast.expr, ast.expr]]:
    for node in nodes:
        match node:
            case ast.Assign(targets, value):
                yield from ((value, target) for target in targets)
            case ast.For(target, value) | ast.comprehension(target, value) | ast.NamedExpr(target, value):
                yield value, target
            case ast.AugAssign(target, _, value) | ast.AnnAssign(target, _, ast.expr() as value):
                yield value, target
            case ast.Call(ast.Attribute(target, "append" | "add" | "extend"), [value]):
                yield value, target


def _links(nodes: Iterable[ast.AST]) -> _Links:
    return [(_names(value), _names(target)) for value, target in _bindings(nodes)]


def _columns(nodes: Sequence[ast.AST]) -> _Links:
    """As `_links`, for variables alone. One that unpacks the rows of a table is linked to its own column."""
    tables = {target.id: value for value, target in _bindings(nodes) if isinstance(target, ast.Name)}
    pairs: list[tuple[ast.expr, ast.expr]] = []
    for value, target in _bindings(nodes):
        if isinstance(target, ast.Name) or read(target) == {"self"}:
            pairs.append((value, target))
        elif isinstance(target, ast.Tuple):
            table = tables.get(getattr(value, "id", ""), value)
            items = table.args if isinstance(table, ast.Call) else getattr(table, "elts", [])  # the first as in zip
            rows = [getattr(item, "elts", []) for item in items]
            fitting = (candidate for candidate in (rows, [items]) if {*map(len, candidate)} == {len(target.elts)})
            for row in next(fitting, [[value] * len(target.elts)]):
                pairs += zip(row, target.elts, strict=True)
    return [(_names(value), _names(target)) for value, target in pairs]


def _aliases(nodes: Iterable[ast.AST]) -> _Links:
    """Names for one object, or for it and a part of it."""
    groups = [
        _names(value) | {target.id}
        for value, target in _bindings(nodes)
        if isinstance(target, ast.Name)
        and not any(isinstance(part, ast.Call | ast.Slice | ast.BinOp | ast.comprehension) for part in ast.walk(value))
    ]
    return [(group, group) for group in groups if len(group) > 1]


def _spread(names: Iterable[str], links: _Links) -> set[str]:
    found = set(names)
    while more := {name for sources, targets in links if sources & found for name in targets} - found:
        found |= more
    return found


def _names(tree: ast.AST) -> set[str]:
    """Each attribute of `self` is a variable of its own."""
    fields = (node for node in ast.walk(tree) if isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name))
    return read(tree) - {"self"} | {f"self.{node.attr}" for node in fields if read(node) == {"self"}}
