"""What a prompt shows of a row's tests. It must give the names that they use, and not the answers."""

import re
from collections.abc import Sequence

from rlvr.errors import excerpt
from rlvr.rewards.cells import column_key, find_cell
from rlvr.rewards.code.cases import COLUMNS, Suite, read_suite
from rlvr.rewards.code.faults import BadTests
from rlvr.types import Problem

_GIVES = ("==", "=", "->", "=>", "→", "is", "returns", "shouldreturn", "")  # the last as in a doctest


def unnamed(suite: Suite, shown: str) -> list[str]:
    names = suite.script.names if suite.script else ()
    # In ASCII, as Chinese has no space before a name.
    return [name for name in names if not re.search(rf"(?a)(?<!\w){name}(?!\w)", shown)]


def is_only_a_word(name: str, shown: str) -> bool:
    """As `find` is in "Write a function to find the quotient", which does not tell the model what to call it."""
    leads = r"(?i:\b(?:def|class|function|method|named|called|call it|name it|write|implement|define) )"
    as_code = re.search(rf"(?a)\b{name}\(|[`'\"]{name}[`'\"]|{leads}{name}\b", shown)
    return bool(re.fullmatch("[A-Za-z][a-z]+", name)) and not as_code


def check_hidden(suite: Suite, problem: Problem, shown: str, columns: Sequence[str]) -> None:
    """A hidden suite may repeat the public tests, and must have others. `columns` are those that the prompt shows."""
    text = _squeezed(shown)
    if suite.column in map(column_key, columns) or _squeezed(str(suite.cell)) in text:
        raise BadTests(f"the prompt shows the column {suite.column}, whose tests are hidden; keep them apart")
    if _only_examples(suite, shown):
        raise BadTests("every test is an example in the prompt, so copying the answers would pass; add others")
    if suite.column not in COLUMNS["hidden"]:
        return
    public = read_suite(problem.row, "public") if find_cell(problem.row, COLUMNS["public"]) else Suite("", None)
    known = {call for call, _ in public.examples}
    secret = [(call, value) for call, value in suite.examples if call not in known]
    if not (secret or {*suite.exchanges} - {*public.exchanges}) and (known or public.exchanges):
        raise BadTests("every hidden test is also public; add some that the model cannot see")
    for call, value in secret:
        if _quotes(text, call, value):
            raise BadTests(f"the prompt shows the hidden test {excerpt(call)}; move it to public_tests")


def _only_examples(suite: Suite, shown: str) -> bool:
    if suite.exchanges:
        text = _on_lines(re.sub(r"(?i)(?<=input:)|(?<=output:)", "\n", shown))
        return all(
            _on_lines(exchange.given) in text and _on_lines(exchange.expected) in text for exchange in suite.exchanges
        )
    if not suite.script or len(suite.examples) < sum(suite.script.counted):
        return False

    def bare(text: str) -> str:
        """LeetCode's examples read `Input: s = "ab", k = 2` and `Output: true`."""
        return re.sub(r"\w+=|'", "", _squeezed(text)).casefold()

    text, bared = _squeezed(shown), bare(shown)
    return all(
        (suite.column not in COLUMNS["hidden"] and _quotes(text, call, value))
        or bare(f"input:{call.partition('(')[2][:-1]}output:{value}") in bared
        for call, value in suite.examples
    )


def _quotes(text: str, call: str, value: str) -> bool:
    spellings = [f"assert{call}", f"assertnot{call}", *(call + gives + value for gives in _GIVES)]
    return any(_squeezed(spelling) in text for spelling in spellings)


def _on_lines(text: str) -> str:
    return "\n" + "".join(f"{' '.join(line.split())}\n" for line in text.splitlines() if line.strip())


def _squeezed(text: str) -> str:
    return "".join(text.split()).replace('"', "'").replace("`", "")
