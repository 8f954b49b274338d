"""The rewards for code: all of a suite's tests, or the share of them."""

import os
import re
import threading
from collections.abc import Iterator, Sequence
from typing import Any

from rlvr.config.inputs import PLACEHOLDER, PromptConfig
from rlvr.config.rewards import CodeConfig
from rlvr.console import warn
from rlvr.errors import RewardError, excerpt
from rlvr.rewards.cells import column_key, find_cell
from rlvr.rewards.code.cases import COLUMNS, FUNCTION_COLUMNS, OTHER_COLUMNS, Suite, read_suite, text_of
from rlvr.rewards.code.faults import BadTests
from rlvr.rewards.code.program import continued, program
from rlvr.rewards.code.sandbox import TESTS_ALLOWANCE, Sandbox
from rlvr.rewards.code.scripts import Script
from rlvr.rewards.code.syscalls import ALLOWED
from rlvr.rewards.code.watch import MAX_OUTPUT_BYTES, TESTS_TIMEOUT
from rlvr.rewards.code.wire import MAX_MESSAGE_BYTES
from rlvr.rewards.contracts import contract, digest
from rlvr.rewards.extraction import after_reasoning
from rlvr.types import NOT_APPLICABLE, Problem, Verdict

VERSION = 3
MAX_WORKERS = 16
_SUITES_KEPT = 64
_GIVES = ("==", "=", "->", "=>", "→", "is", "returns", "shouldreturn", "")  # the last as in a doctest


class CodeReward:
    needs_reference = False

    def __init__(self, suite: str, share: bool, config: CodeConfig, prompt: PromptConfig) -> None:
        self._suite, self._share, self._prompt, self._sandbox = suite, share, prompt, Sandbox(config)
        self._lock = threading.Lock()
        self._suites: dict[int, tuple[object, Suite]] = {}  # the latest, by the identity of the row that each holds
        self._locks: dict[str, threading.Lock] = {}
        self._soundness: dict[str, bool] = {}
        self.workers = min(os.cpu_count() or 1, MAX_WORKERS)
        limits = [MAX_OUTPUT_BYTES, MAX_MESSAGE_BYTES, TESTS_ALLOWANCE]
        rules = [COLUMNS[suite], OTHER_COLUMNS, FUNCTION_COLUMNS, sorted(ALLOWED), limits]
        name = f"code_{suite}{'_share' * share}"
        self.contract = contract(name, VERSION, rules, seconds=config.seconds, memory_mib=config.memory_mib)

    def note(self, problem: Problem) -> str:
        """What the prompt must add for the problem to be solvable. MBPP's never name their function."""
        try:
            suite = self._read(problem)
        except BadTests:
            return ""
        if not (missing := _unnamed(suite, self._shown(problem))):
            return ""
        if PLACEHOLDER not in self._prompt.of(problem.source).template:
            return ""
        if suite.column == "test_list" and suite.first:
            return f"Your code should pass this test:\n{suite.first}"
        if missing[0] in (starter := text_of(problem.row, "starter_code")):
            return f"Start from this code:\n{starter.strip()}"
        return f"Call the function {missing[0]}." if suite.script and missing == suite.script.names[:1] else ""

    def fault(self, problem: Problem) -> str | None:
        shown = self._shown(problem)
        try:
            suite = self._read(problem)
            if self._suite == "hidden":
                _check_hidden(suite, problem, shown, self._prompt.of(problem.source).names_in_braces)
        except BadTests as error:
            return str(error)
        for name in _unnamed(suite, f"{shown}\n{self.note(problem)}"):
            return f"its tests use {name}, a name that the prompt never gives; add it to the problem"
        return None

    def score(self, response: str, problem: Problem) -> Verdict:
        try:
            suite = self._read(problem)
        except BadTests as error:
            raise RewardError(f"{problem.origin}: {error}. Correct it, or set data.on_bad_row=drop.") from error
        if not self._is_sound(suite, problem):
            return NOT_APPLICABLE
        text, script = after_reasoning(response, problem.in_reasoning), suite.script
        source = continued(text, script.starter, script.names) if script else program(text, ())
        if source is None:
            return Verdict(0.0, "no_code")
        results = self._tested(source, script, problem) if script else [*self._ran(source, suite, problem)]
        failures = list(filter(None, results))
        reward = (len(results) - len(failures)) / len(results) if self._share else float(not failures)
        return Verdict(reward, failures[0] if failures else "correct", source)

    def _ran(self, source: str, suite: Suite, problem: Problem) -> Iterator[str | None]:
        """Each test's failure, or None. Where the rest cannot change the reward, or would only time out, they fail."""
        failure = None
        for exchange in suite.exchanges:
            if not failure or (self._share and failure not in ("timeout", "syntax_error")):
                outcome = self._sandbox.run(source, exchange.given, problem.origin)
                failure = outcome.failure or (None if exchange.passes(outcome.value, problem.text) else "wrong")
            yield failure

    def _tested(self, source: str, script: Script, problem: Problem, probing: bool = False) -> list[str | None]:
        classes = [name for name in script.names if script.asks_for_class(name, self._shown(problem))]
        lines, rest = self._sandbox.test(source, script, classes, problem.origin)
        return _results(script, lines, rest, probing)

    def _is_sound(self, suite: Suite, problem: Problem) -> bool:
        """Each row's tests are tried once, and never with a response, which could make them look broken."""
        if suite.script is None:
            return True
        key = digest([problem.origin, str(problem.row)])
        with self._locks.setdefault(key, threading.Lock()):
            if key not in self._soundness:
                try:
                    self._probe(suite.script, suite.column, problem)
                    self._soundness[key] = True
                except BadTests as error:
                    warn(f"The tests of {problem.origin} are broken: {error}. The row is not scored or trained on.")
                    self._soundness[key] = False
        return self._soundness[key]

    def _probe(self, script: Script, column: str, problem: Problem) -> None:
        """The row's solution must pass, or with none, the tests must not fail by themselves on an idle program."""

        def idle(body: str) -> str:
            return "\n".join(f"def {name}(*args, **kwargs): {body}" for name in script.names)

        for body in ("raise Exception", "return object()") * script.catches:
            if not any(self._tested(idle(body), script, problem)):
                raise BadTests("they pass a program that does nothing")
        solution = text_of(problem.row, "canonical_solution", *["code"] * (column == "test_list")).strip("\r\n")
        # A solution that the prompt shows is code to be repaired.
        source = None if solution.strip() in self._shown(problem) else continued(solution, script.starter, script.names)
        failures = [*filter(None, self._tested(source or idle("pass"), script, problem, probing=True))]
        if source and failures:
            raise BadTests(f"the row's own solution fails them ({failures[0]})")

    def _read(self, problem: Problem) -> Suite:
        """A group's rollouts share a row, and its tests may run to megabytes."""
        with self._lock:
            if id(problem.row) not in self._suites:
                self._suites[id(problem.row)] = problem.row, read_suite(problem.row, self._suite, problem.text)
                if len(self._suites) > _SUITES_KEPT:
                    del self._suites[next(iter(self._suites))]
            return self._suites[id(problem.row)][1]

    def _shown(self, problem: Problem) -> str:
        prompt = self._prompt.of(problem.source)
        examples = (text for example in prompt.examples for text in (example.problem, example.response))
        cells = (text_of(problem.row, column_key(name)) for name in prompt.names_in_braces)
        return "\n".join([*prompt.texts, *examples, *cells, problem.text, *(text for _, text in problem.messages)])


def _results(script: Script, lines: Sequence[list[Any]], rest: str, probing: bool) -> list[str | None]:
    """Each test's failure, or None. If `probing`, raises `BadTests` for a failure that is not the program's doing."""
    used_from = lines.index(["used"]) if ["used"] in lines else len(script.steps)
    reported = [line for line in lines if line != ["used"]]
    results: list[str | None] = []
    for step, counted in enumerate(script.counted):
        failure, *raised = reported[step] if step < len(reported) else [rest]
        if (
            failure
            and probing
            and step <= len(reported)
            and (cause := _blame(script, step, step >= used_from, failure, raised))
        ):
            raise BadTests(cause)
        failure = {"raised": "error", "unsendable": "error", TESTS_TIMEOUT: "timeout"}.get(failure, failure)
        if failure and not counted:  # what follows was not set up
            return [*results, *[failure] * max(1, sum(script.counted[step:]))]
        results += [failure] * counted
    if probing and used_from == len(script.steps) and not any(results):
        raise BadTests("they never use the program")
    return results


def _blame(script: Script, step: int, used: bool, failure: str, raised: Sequence[Any]) -> str | None:
    if failure == "unsendable":
        return "they pass the program an object that cannot be copied"
    if failure == TESTS_TIMEOUT and (script.may_loop(step) or (step and not used)):
        return "they run out of time or crash"
    if failure == "raised" and (
        not used or raised[0].endswith(("ImportError", "NotFoundError")) or script.is_constant(raised[2])
    ):
        return f"they raise {raised[0]} {excerpt(raised[1])}"
    if failure == "wrong" and step and not (used and script.depends(step)):
        return "an assertion fails whatever the program does"
    return None


def _unnamed(suite: Suite, shown: str) -> list[str]:
    names = suite.script.names if suite.script else ()
    # In ASCII, as Chinese has no space before a name.
    return [name for name in names if not re.search(rf"(?a)(?<!\w){name}(?!\w)", shown)]


def _check_hidden(suite: Suite, problem: Problem, shown: str, columns: Sequence[str]) -> None:
    """A hidden suite may repeat the public tests. It must have others, and no prompt may spell one of those."""
    text = _squeezed(shown)
    if suite.column in map(column_key, columns) or _squeezed(str(suite.cell)) in text:
        raise BadTests(f"the prompt shows the column {suite.column}, whose tests are hidden; keep them apart")
    if suite.column not in COLUMNS["hidden"]:
        return
    public = read_suite(problem.row, "public") if find_cell(problem.row, COLUMNS["public"]) else Suite("", None)
    known = {call for call, _ in public.examples}
    secret = [(call, value) for call, value in suite.examples if call not in known]
    if not (secret or {*suite.exchanges} - {*public.exchanges}) and (known or public.exchanges):
        raise BadTests("every hidden test is also public; add some that the model cannot see")
    for call, value in secret:
        spellings = [f"assert{call}", f"assertnot{call}", *(call + gives + value for gives in _GIVES)]
        if any(_squeezed(spelling) in text for spelling in spellings):
            raise BadTests(f"the prompt shows the hidden test {excerpt(call)}; move it to public_tests")


def _squeezed(text: str) -> str:
    return "".join(text.split()).replace('"', "'").replace("`", "")
