"""Refuses test code that would pass a wrong program or fail a right one, where its form shows that."""

import ast
import re
from collections.abc import Iterator, Sequence

from rlvr.errors import excerpt
from rlvr.rewards.code.program import FUNCTIONS, other_libraries

_HOOKS = re.compile(r"(?i)test|runTest|set_?up|tear_?down|__")  # a harness calls these methods
_PREDICATE = re.compile(r"(math\.)?isclose|isinstance|all|any")
_TAKES_CODE = re.compile(r"(?i)raises|isinstance|issubclass|callable|suppress|check|test|^map$|partial|inspect\.")


class BadTests(Exception):
    """The message is the cause, as it follows a row's name."""


def check_form(tree: ast.Module) -> None:
    mocks = "mock" in ast.unparse(tree)
    expecting = {
        statement for node in ast.walk(tree) if isinstance(node, ast.With | ast.Try) for statement in node.body
    }
    for node in ast.walk(tree):
        if cause := _fault(node, mocks, node in expecting):
            raise BadTests(cause.replace("{}", excerpt(ast.unparse(node).partition("\n")[0])))


def _fault(node: ast.AST, mocks: bool, may_raise: bool) -> str | None:
    match node:
        case ast.Import() | ast.ImportFrom() if other := other_libraries(node):
            return f"they import {other[0]}, and the sandbox has only the standard library"
        case ast.Assert(ast.Tuple([_, *_]) | ast.GeneratorExp() | ast.Lambda()):
            return "{} asserts a tuple, generator or lambda, which is always true"
        case ast.Expr(ast.Compare() | ast.UnaryOp(ast.Not()) | ast.BoolOp(ast.And())) if not may_raise:
            return "{} checks nothing; put assert before it"
        case ast.Expr(ast.Call(function)) if not may_raise and _PREDICATE.fullmatch(ast.unparse(function)):
            return "{} checks nothing; put assert before it"
        case ast.FunctionDef(name) | ast.AsyncFunctionDef(name) if re.fullmatch(r"setup_(function|module)", name):
            return f"nothing calls {name}; call it in each test"
        case ast.FunctionDef(name, _, body) | ast.AsyncFunctionDef(name, _, body) if name.startswith("test"):
            if isinstance(node, ast.AsyncFunctionDef) or any(isinstance(inner, ast.Yield) for inner in ast.walk(node)):
                return f"{name} is async or yields, and no test can"
            if (
                not node.args.args[1:]
                and isinstance(last := body[-1], ast.Return)
                and isinstance(last.value, ast.Compare)
            ):
                return f"{name} returns its comparison; assert it"
        case ast.ClassDef(name, body=body):
            tests = [
                statement.name
                for statement in body
                if isinstance(statement, FUNCTIONS) and statement.name.startswith("test")
            ]
            if len(tests) > len({*tests}):
                return f"{name} has two tests of one name, and only the last would run; rename one"
        case ast.Try(body, handlers) if any(_swallows(handler, body) for handler in handlers):
            return "an except clause lets a program pass by raising; assert in it, or expect the exception by itself"
        case ast.With(items, body) if "suppress(" in ast.unparse(items[0]) and any(map(judges, ast.walk(node))):
            return "{} lets a program pass by raising; move the assertions out of it"
        case ast.Attribute(_, "skipTest" | "SkipTest" | "skipIf" | "skipUnless"):
            return "{} skips on a condition; remove that test, or the condition"
        case ast.Call(function) if mocks and re.search(r"\bpatch(\.\w+)?$|Mock$", ast.unparse(function)):
            if "'sys.stdout'" not in ast.unparse(node):
                return "{} cannot reach the program, which has a process of its own; test with arguments or input"
        case ast.Attribute(ctx=ast.Store()) if re.match(r"sys\.(stdin|argv)|builtins\.", ast.unparse(node)):
            return "setting {} cannot reach the program, which has a process of its own; test with arguments or input"
    return None


def _swallows(handler: ast.ExceptHandler, body: Sequence[ast.stmt]) -> bool:
    """`f(0)` and then `assert False` expects an exception, and is sound unless the handler catches that failure too."""
    if not all(
        re.match(r"(pass|continue|break|return|\.\.\.)$|print\(", ast.unparse(statement)) for statement in handler.body
    ):
        return False
    checks = [ast.unparse(node) for statement in body for node in ast.walk(statement) if judges(node)]
    if not handler.type or read(handler.type) & {"AssertionError", "Exception", "BaseException"}:
        return bool(checks) or isinstance(handler.body[-1], ast.Continue)
    skips = isinstance(handler.body[-1], ast.Continue | ast.Break) and isinstance(body[-1], ast.Assign)
    return skips or not all(re.match(r"assert (False|0)(,|$)|raise|\w+\.fail\(", check) for check in checks)


def check_use(tree: ast.Module, names: Sequence[str], wanted: Sequence[str]) -> None:
    """Every check of the program must run, and no value that the tests leave undefined may come from the program."""
    nodes = list(ast.walk(tree))
    used = read(tree) | {node.attr for node in nodes if isinstance(node, ast.Attribute)}
    methods = {member for node in nodes if isinstance(node, ast.ClassDef) for member in node.body}
    for node in nodes:
        if isinstance(node, FUNCTIONS) and node.name not in used and not (node in methods and _HOOKS.match(node.name)):
            reaches = {*names} & read(node) or {parameter.arg for parameter in node.args.args} & {*called(node)}
            if reaches and any(judges(inner) and not isinstance(inner, ast.Raise) for inner in ast.walk(node)):
                raise BadTests(f"nothing calls {node.name}, so its checks never run; call it")
    code = {*wanted, *called(tree)}
    for node in nodes:
        match node:
            case ast.Call(function, arguments):
                code |= {name for name in read(function) if name[0].isupper()}
                if _TAKES_CODE.search(ast.unparse(function)):
                    code |= {
                        name for argument in arguments if not isinstance(argument, ast.Call) for name in read(argument)
                    }
            case ast.ExceptHandler(ast.expr() as kind) | ast.Compare(ast.Call(ast.Name("type")), _, [kind]):
                code |= read(kind)
            case ast.Compare(ast.Name(name), _, [value]) if not read(value):
                code.add(name)
            case ast.FunctionDef() | ast.ClassDef():
                code |= {
                    name
                    for expression in (*node.decorator_list, *getattr(node, "bases", ()))
                    for name in read(expression)
                }
    if len(names) > 1 and (values := [name for name in names if name not in code]):
        raise BadTests(f"they never define {values[-1]}, so the program would choose its value; define it")


def judges(node: ast.AST) -> bool:
    callee = ast.unparse(node.func) if isinstance(node, ast.Call) and not isinstance(node.func, ast.Call) else ""
    return isinstance(node, ast.Assert | ast.Raise) or bool(
        re.search(r"\.(assert|fail)|^(sys\.)?exit$|^_json_case$", callee)
    )


def called(tree: ast.AST) -> Iterator[str]:
    """Outermost first."""
    for node in ast.walk(tree):
        match node:
            case ast.Call(ast.Name("_guarded"), [ast.Name(name), _]) | ast.Call(ast.Name(name)):
                yield name


def read(tree: ast.AST) -> set[str]:
    return {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}
