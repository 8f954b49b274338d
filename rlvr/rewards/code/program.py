"""Finds the program in a response: the last code block that defines the function, with what it needs of the others."""

import ast
import builtins
import keyword
import re
import symtable
import sys
import textwrap
import warnings
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import pairwise

from markdown_it import MarkdownIt

MAX_RESPONSE_CHARACTERS = 2**17  # of what follows the reasoning; only this much of its end is read
MAX_FENCES_IN_STRINGS = 8
MAX_PROSE_CUTS = 64
FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
DEFINITIONS = (*FUNCTIONS, ast.ClassDef)
IMPORTS = (ast.Import, ast.ImportFrom)

# Models wrap code in tags such as <answer>, and indent fences freely. Neither hides a fence here.
_MARKDOWN = MarkdownIt("commonmark", {"html": False}).disable(["code", "inline"])
_GLUED_FENCE = re.compile(r"(?<=[^\s`>]) ?(?=```[\w+]*[ \t]*$)", re.MULTILINE)  # as in "Sure: ```python"
_FENCE_BEFORE_PROSE = re.compile(r"(?m)^([ \t]*```+)(?! ?(?i:py))(?=[^`\n]*(?:\w \w|[.!:]$))")
# Only at the edge of a line or of the code, so that one inside a string stays.
_TAG = re.compile(r"(?m)^[ \t]*</?answer>|</?answer>(?=[ \t]*$|```|def )|(?<=```)</answer>|^\[(?:BEGIN|DONE)\]")
_READS_INPUT = re.compile(r"\b(?:input|stdin|fileinput)\b|(?:open|read)\(0\b")
_HIDDEN = "\ue000"  # stands before a fence that is part of a string
_OTHER_LANGUAGES = frozenset("bash c c++ console cpp go java javascript js json output rust sh shell text txt".split())  # noqa: SIM905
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
            last = ([at for at in found if not names and _READS_INPUT.search(blocks[at])] or found)[-1]
            return _completed(_without_usage(blocks[last], names), blocks[:last], blocks[last + 1 :], names)
        if unfenced := next(filter(pattern.search, between), None):
            return _completed(_without_usage(_without_prose(unfenced, pattern), names), [], blocks, names)
    return None


def continued(response: str, starter: str, names: Sequence[str]) -> str | None:
    """As `program`, but where the problem is the start of a function, the response may be only the rest of it."""
    text, head = _tail(response).lstrip("\n"), starter.rstrip()
    if not (pattern := re.compile(rf"(?m)^def +{names[0]}\b")).search(starter):
        return program(response, names)
    if text[:1] in (" ", "\t") and isinstance(_parsed(whole := _without_prose(f"{head}\n{text}", pattern)), ast.Module):
        return _without_usage(whole, names) if whole != head.strip() else program(response, names)
    if (found := program(response, names)) is not None:
        return found
    blocks, between = _blocks(text)
    body = next(
        (code for code in (*reversed(blocks), between[0]) if re.search(r"(?m)^\s*(return|yield)\b", code)), None
    )
    return body and f"{head}\n{textwrap.indent(body, '    ')}"


def _tail(response: str) -> str:
    return _TAG.sub("\n", response[-MAX_RESPONSE_CHARACTERS:].replace("\r\n", "\n").replace("\r", "\n"))


def _blocks(text: str) -> tuple[list[str], list[str]]:
    """The fenced blocks that may be Python, and the stretches around the fences."""
    lines = _GLUED_FENCE.sub("\n", _FENCE_BEFORE_PROSE.sub("\\1\n", text)).split("\n")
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


def _without_prose(text: str, pattern: re.Pattern[str]) -> str:
    """With no fence around it, code ends before the first statement after the `pattern` that is not Python.

    Before the pattern, lines that are not Python are left out.
    """
    lines = text.split("\n")
    anchor = next((at for at, line in enumerate(lines) if pattern.search(line)), 0)
    for _ in range(MAX_PROSE_CUTS):
        if not isinstance(error := _parsed(code := "\n".join(lines)), SyntaxError):
            return code.strip()
        line = min(error.lineno or 1, len(lines)) - 1
        start = next((at for at in range(line, anchor, -1) if lines[at][:1].strip()), None)
        if start is not None:
            del lines[start:]
        elif line < anchor and lines[line][:1].strip() and not keyword.iskeyword(re.split(r"\W", lines[line])[0]):
            lines[line] = ""
        else:
            break
    return text


def _without_usage(source: str, names: Sequence[str]) -> str:
    """Leaves out what only tries the function out, libraries that nothing else uses, and words that happen to parse."""
    statements = list(_statements(source))
    defined = [text for node, text in statements if isinstance(node, DEFINITIONS)]
    needed = {*names, "Solution", *(name for text in defined for name in free_names(text))}
    trying, kept = {*names, "Solution", "input", "unittest", "doctest", "pytest"}, []
    for node, text in statements:
        tries = bool(names and trying & free_names(text))
        stored = (inner for inner in ast.walk(node) if isinstance(getattr(inner, "ctx", None), ast.Store))
        bound = (
            {node.name}
            if isinstance(node, DEFINITIONS)
            else {re.split(r"\W", ast.unparse(target))[0] for target in stored}
        )
        is_helper = isinstance(node, DEFINITIONS) and not node.name.lower().startswith("test")
        is_usage = tries and not is_helper and not bound & needed
        if is_usage or (tries and isinstance(node, DEFINITIONS)):
            trying |= bound
        if not (is_usage or re.fullmatch(r"[A-Z]\w*(: [^=\n]*)?", text)):
            kept.append((node, text))
    if libraries := [node for node, _ in kept if isinstance(node, IMPORTS) and other_libraries(node)]:
        used = {"*", *names, *(name for _, text in kept for name in free_names(text))}
        kept = [(node, text) for node, text in kept if node not in libraries or used & _names_set(node, "")]
    return source if len(kept) == len(statements) else "\n".join(text for _, text in kept)


def other_libraries(node: ast.Import | ast.ImportFrom) -> list[str]:
    """The modules that it imports and the sandbox lacks."""
    modules = [node.module or "."] if isinstance(node, ast.ImportFrom) else [alias.name for alias in node.names]
    return [name for name in modules if name.partition(".")[0] not in sys.stdlib_module_names]


def _completed(source: str, earlier: Sequence[str], later: Sequence[str], names: Sequence[str]) -> str:
    """Adds the imports, helpers and constants that it uses. Drafts and examples of its use stay out."""
    function = "".join(names[:1])
    if not (earlier or later) or not (needed := free_names("\n".join([source, *names[1:]]))):
        return source
    # What stands after the program fills only the gaps that are left, so it comes first and can be overridden.
    statements = [
        *(
            statement
            for block in later
            for statement in _statements(block)
            if isinstance(statement[0], DEFINITIONS + IMPORTS)
        ),
        *(statement for block in earlier for statement in _statements(block)),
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
    if isinstance(statement, DEFINITIONS):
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
