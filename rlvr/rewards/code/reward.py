"""The rewards for code: all of a suite's tests, or the share of them."""

import os
import threading
from collections.abc import Iterator, Sequence
from typing import Any

from rlvr.config.inputs import PLACEHOLDER, PromptConfig
from rlvr.config.rewards import CodeConfig
from rlvr.console import warn
from rlvr.errors import RewardError
from rlvr.rewards.cells import column_key
from rlvr.rewards.code.cases import COLUMNS, FUNCTION_COLUMNS, OTHER_COLUMNS, Suite, read_suite, text_of
from rlvr.rewards.code.comparison import same_output
from rlvr.rewards.code.faults import BadTests
from rlvr.rewards.code.probes import blame, shortcuts, solutions, trivial
from rlvr.rewards.code.program import continued, program
from rlvr.rewards.code.sandbox import TESTS_ALLOWANCE, Sandbox
from rlvr.rewards.code.scripts import Script
from rlvr.rewards.code.shown import check_hidden, is_only_a_word, unnamed
from rlvr.rewards.code.syscalls import ALLOWED
from rlvr.rewards.code.watch import MAX_OUTPUT_BYTES, TESTS_TIMEOUT
from rlvr.rewards.code.wire import MAX_MESSAGE_BYTES
from rlvr.rewards.contracts import contract, digest
from rlvr.rewards.extraction import after_reasoning
from rlvr.types import NOT_APPLICABLE, Problem, Verdict

VERSION = 3
MAX_WORKERS = 16
_SUITES_KEPT = 64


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
        shown, function = self._shown(problem), suite.script.names[:1] if suite.script else []
        missing = unnamed(suite, shown) or [name for name in function if is_only_a_word(name, shown)]
        if not missing or PLACEHOLDER not in self._prompt.of(problem.source).template:
            return ""
        if suite.column == "test_list" and suite.first:
            return f"Your code should pass this test:\n{suite.first}"
        if missing[0] in (starter := text_of(problem.row, "starter_code")):
            return f"Start from this code:\n{starter.strip()}"
        return f"Call the function {missing[0]}." if missing == function else ""

    def fault(self, problem: Problem) -> str | None:
        shown = self._shown(problem)
        try:
            suite = self._read(problem)
            if self._suite == "hidden":
                check_hidden(suite, problem, shown, self._prompt.of(problem.source).names_in_braces)
        except BadTests as error:
            return str(error)
        for name in unnamed(suite, f"{shown}\n{self.note(problem)}"):
            return f"its tests use {name}, a name that the prompt never gives; add it to the problem"
        return None

    def score(self, response: str, problem: Problem) -> Verdict:
        try:
            suite = self._read(problem)
        except BadTests as error:
            raise RewardError(f"{problem.origin}: {error}. Correct it, or set data.on_bad_row=drop.") from error
        if not self._is_sound(suite, problem):
            return NOT_APPLICABLE
        if (source := _extracted(after_reasoning(response, problem.in_reasoning), suite)) is None:
            return Verdict(0.0, "no_code")
        results = list(self._failures(source, suite, problem))
        failures = list(filter(None, results))
        reward = (len(results) - len(failures)) / len(results) if self._share else float(not failures)
        return Verdict(reward, failures[0] if failures else "correct", source)

    def _failures(self, source: str, suite: Suite, problem: Problem, probing: bool = False) -> Iterator[str | None]:
        """Each test's failure, or None. Where the rest cannot change the reward, or would only time out, they fail."""
        if script := suite.script:
            classes = [name for name in script.names if script.asks_for_class(name, self._shown(problem))]
            yield from _results(script, *self._sandbox.test(source, script, classes, problem.origin), probing)
        failure = None
        for exchange in suite.exchanges:
            if not failure or (self._share and failure not in ("timeout", "syntax_error")):
                failure, printed = self._sandbox.run(source, exchange.given, problem.origin)
                if not (failure or same_output(printed, exchange.expected, exchange.given, problem.text)):
                    failure = "wrong"
            yield failure

    def _is_sound(self, suite: Suite, problem: Problem) -> bool:
        """Each row's tests are tried once, and never with a response, which could make them look broken."""
        key = digest([problem.origin, str(problem.row)])
        with self._locks.setdefault(key, threading.Lock()):
            if key not in self._soundness:
                try:
                    self._probe(suite, problem)
                    self._soundness[key] = True
                except BadTests as error:
                    warn(f"The tests of {problem.origin} are broken: {error}. The row is not scored or trained on.")
                    self._soundness[key] = False
        return self._soundness[key]

    def _probe(self, suite: Suite, problem: Problem) -> None:
        """One of the row's solutions must pass, if it has any, and no trivial program may."""

        def reason(source: str, probing: bool = False) -> str:
            return next(filter(None, self._failures(source, suite, problem, probing)), "correct")

        reasons = set[str]()
        for solution in solutions(problem.row, suite.column):
            # A solution that the prompt shows is code to be repaired.
            untried = "correct" not in reasons and solution.strip() not in self._shown(problem)
            if untried and (source := _extracted(solution, suite)):
                reasons.add(reason(source, probing=True))
        if "correct" not in reasons and (failures := reasons - {"syntax_error"}):
            raise BadTests(f"the row's own solution fails them ({min(failures)})")
        if not (script := suite.script):
            return
        if reason(trivial(script, "pass"), probing="correct" not in reasons) == "correct" and self._suite == "hidden":
            raise BadTests("they pass a program that does nothing")
        for deed, bodies in shortcuts(suite, script):
            if all(reason(trivial(script, body)) == "correct" for body in bodies):
                raise BadTests(f"they pass a program that {deed}")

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


def _extracted(text: str, suite: Suite) -> str | None:
    return continued(text, suite.script.starter, suite.script.names) if suite.script else program(text, ())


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
            and (cause := blame(script, step, step >= used_from, failure, raised))
        ):
            raise BadTests(cause)
        failure = {"raised": "error", "unsendable": "error", TESTS_TIMEOUT: "timeout"}.get(failure, failure)
        if failure and not counted:  # what follows was not set up
            return [*results, *[failure] * max(1, sum(script.counted[step:]))]
        results += [failure] * counted
    if probing and used_from == len(script.steps) and not any(results):
        raise BadTests("they never use the program")
    return results
