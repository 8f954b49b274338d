"""Finds the program in a response: the last code block that defines the function, with what it needs of the others."""

import ast
import builtins
import re
import symtable
import textwrap
import warnings
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import pairwise

from markdown_it import MarkdownIt

MAX_RESPONSE_CHARACTERS = 2**17  # of what follows the reasoning; only this much of its end is read
MAX_FENCES_IN_STRINGS = 8

# Models wrap code in tags such as <answer>, and indent fences freely. Neither hides a fence here.
_MARKDOWN = MarkdownIt("commonmark", {"html": False}).disable(["code", "inline"])
_GLUED_FENCE = re.compile(r"(?<=[^\s`>]) ?(?=```[\w+]*[ \t]*$)", re.MULTILINE)  # as in "Sure: ```python"
_HIDDEN = "\ue000"  # stands before a fence that is part of a string
_OTHER_LANGUAGES = frozenset("bash c c++ console cpp go java javascript js json output rust sh shell text txt".split())  # noqa: SIM905
_DEFINITIONS = (ast.Import, ast.ImportFrom, ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_UNPARSABLE = (SyntaxError, ValueError, RecursionError, MemoryError)


def program(response: str, names: Sequence[str]) -> str | None:
    """None if nothing defines the first of the `names`, or with no names, if nothing reads or prints.

    Fenced code comes before code that stands outside the fences.
    """
    blocks, between = _blocks(_tail(response))
    # An example may import the name or assign to it, so those count only if nothing has a def.
    forms = (r"(?:async +)?(?:def|class) +{0}\b", r"{0} *=|from \S+ import .*\b{0}\b")
    for defines in [form.format(names[0]) for form in forms] if names else [r".*\b(?:print *\(|stdout\b|os\.write)"]:
        pattern = re.compile(rf"(?m)^[ \t]*(?:{defines})")
        if found := [at for at, block in enumerate(blocks) if pattern.search(block)]:
            return _completed(blocks[found[-1]], blocks[: found[-1]], blocks[found[-1] + 1 :], names)
        if unfenced := next(filter(pattern.search, between), None):
            code = _before_prose(unfenced)
            return _completed(code if pattern.search(code) else unfenced, [], blocks, names)
    return None


def continued(response: str, starter: str, names: Sequence[str]) -> str | None:
    """As `program`, but where the problem is the start of a function, the response may be only the rest of it."""
    text, head = _tail(response).lstrip("\n"), starter.rstrip()
    if not re.search(rf"(?m)^def +{names[0]}\b", starter):
        return program(response, names)
    if text[:1] in (" ", "\t") and isinstance(_parsed(whole := _before_prose(f"{head}\n{text}")), ast.Module):
        return whole if whole != head.strip() else program(response, names)
    if (found := program(response, names)) is not None:
        return found
    blocks, between = _blocks(text)
    body = next(
        (code for code in (*reversed(blocks), between[0]) if re.search(r"(?m)^\s*(return|yield)\b", code)), None
    )
    return body and f"{head}\n{textwrap.indent(body, '    ')}"


def _tail(response: str) -> str:
    return response[-MAX_RESPONSE_CHARACTERS:].replace("\r\n", "\n").replace("\r", "\n")


def _blocks(text: str) -> tuple[list[str], list[str]]:
    """The fenced blocks that may be Python, and the stretches around the fences."""
    lines = _GLUED_FENCE.sub("\n", text).split("\n")
    for _ in range(MAX_FENCES_IN_STRINGS + 1):
        fences = [token for token in _MARKDOWN.parse("\n".join(lines)) if token.type == "fence"]
        spans = [(token.map[0], token.map[1]) for token in fences if token.map]
        edges = [0, *(line for span in spans for line in span), len(lines)]
        stretches = ["\n".join(lines[start:end]) for start, end in pairwise(edges)]
        stretches[1::2] = [token.content for token in fences]
        # To Markdown, a fence inside a docstring ends a block or starts one.
        cut = (edges[at + 1] - at % 2 for at in range(len(stretches) - 1) if _ends_in_string(stretches[at], at))
        line = next((line for line in cut if line < len(lines) and re.match(r"\s*(```|~~~)", lines[line])), None)
        if line is None:
            break
        lines[line] = _HIDDEN + lines[line]
    tidy = [textwrap.dedent(stretch.replace(_HIDDEN, "")).strip() for stretch in stretches]
    languages = [token.info.strip().lower() for token in fences]
    blocks = [block for block, name in zip(tidy[1::2], languages, strict=True) if name not in _OTHER_LANGUAGES]
    return blocks, tidy[::2]


def _ends_in_string(stretch: str, at: int) -> bool:
    """Of the stretches outside fences, only the first can be code that goes on."""
    if (at and not at % 2) or not re.search("'''|\"\"\"", stretch):
        return False
    error = _parsed(textwrap.dedent(stretch.replace(_HIDDEN, "")))
    return isinstance(error, SyntaxError) and "unterminated triple-quoted" in error.msg


def _before_prose(text: str) -> str:
    """With no fence to end it, code ends before the first line at the margin that is not Python."""
    error, lines = _parsed(text), text.split("\n")
    if isinstance(error, SyntaxError) and error.lineno and "".join(lines[error.lineno - 1 : error.lineno])[:1].strip():
        code = "\n".join(lines[: error.lineno - 1]).strip()
        return code if isinstance(_parsed(code), ast.Module) else text
    return text


def _completed(source: str, earlier: Sequence[str], later: Sequence[str], names: Sequence[str]) -> str:
    """Adds the imports, helpers and constants that it uses. Drafts and examples of its use stay out."""
    function = "".join(names[:1])
    if not (earlier or later) or not (needed := free_names("\n".join([source, *names[1:]]))):
        return source
    # What stands after the program fills only the gaps that are left, so it comes first and can be overridden.
    statements = [
        *(each for block in later for each in _statements(block) if isinstance(each[0], _DEFINITIONS)),
        *(each for block in earlier for each in _statements(block)),
    ]
    sets = [_names_set(node, function) for node, _ in statements]
    setters: dict[str, list[int]] = {}
    for at, bound in enumerate(sets):
        for name in bound:
            setters.setdefault(name, []).append(at)
    taken, pending = set[int](), list(needed)
    while pending:
        name = pending.pop()
        found = setters.pop(name, None) or ([] if hasattr(builtins, name) else setters.pop("*", []))
        for at in set(found) - taken:
            taken.add(at)
            pending += free_names(statements[at][1])
    futures = re.findall(r"(?m)^from __future__ import [\w, ]+$", source) if taken else []
    for future in futures:  # it must come first
        source = source.replace(future, "", 1).strip()
    return "\n".join([*futures, *(statements[at][1] for at in sorted(taken)), source])


def _statements(block: str) -> Iterator[tuple[ast.stmt, str]]:
    tree = _parsed(block)
    for node in tree.body if isinstance(tree, ast.Module) else ():
        with suppress(*_UNPARSABLE):
            yield node, ast.unparse(node)


def _names_set(statement: ast.stmt, function: str) -> set[str]:
    """What it binds or fills in. Nothing if it defines or tries out the function."""
    if isinstance(statement, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
        return {statement.name} - {function}
    names = set()
    for node in ast.walk(statement):
        match node:
            case ast.Name(name) | ast.alias(name) if name == function:
                return set()
            case ast.alias(name, alias):
                names.add(alias or name.partition(".")[0])
            case (
                ast.Name(name, ast.Store())
                | ast.Subscript(ast.Name(name), _, ast.Store())
                | ast.Expr(ast.Call(ast.Attribute(ast.Name(name))))
            ) if not hasattr(builtins, name):
                names.add(name)
    return names


def free_names(source: str) -> set[str]:
    """The global names that it reads and does not bind."""
    try:
        with warnings.catch_warnings(action="ignore"):
            module = symtable.symtable(source, "solution", "exec")
    except _UNPARSABLE:
        return set()
    tables, read = [module], set[str]()
    for table in tables:
        tables += table.get_children()
        read |= {symbol.get_name() for symbol in table.get_symbols() if symbol.is_global() and symbol.is_referenced()}
    return read - {symbol.get_name() for symbol in module.get_symbols() if symbol.is_assigned() or symbol.is_imported()}


def _parsed(source: str) -> ast.Module | BaseException:
    """Parsing runs none of it."""
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.parse(source)
    except _UNPARSABLE as error:
        return error
