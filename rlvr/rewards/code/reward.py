"""The rewards for code: all of a suite's tests, or the share of them."""

import os
import re
from collections.abc import Sequence

from rlvr.config.inputs import PromptConfig
from rlvr.config.rewards import CodeConfig
from rlvr.errors import RewardError, excerpt
from rlvr.rewards.code import returned
from rlvr.rewards.code.cases import COLUMNS, FUNCTION_COLUMNS, BadTests, Case, find_cell, read_cases
from rlvr.rewards.code.program import program
from rlvr.rewards.code.sandbox import Sandbox
from rlvr.rewards.code.syscalls import ALLOWED
from rlvr.rewards.code.watch import MAX_OUTPUT_BYTES
from rlvr.rewards.contracts import contract
from rlvr.rewards.extraction import after_reasoning
from rlvr.types import Problem, Verdict

VERSION = 2
MAX_WORKERS = 16
_GIVES = ("==", "=", "->", "=>", "→", "is", "returns", "shouldreturn", "")  # the last as in a doctest


class CodeReward:
    needs_reference = False

    def __init__(self, suite: str, share: bool, config: CodeConfig, prompt: PromptConfig) -> None:
        self._suite, self._share, self._sandbox = suite, share, Sandbox(config)
        self._frame = [*prompt.texts, *(text for each in prompt.examples for text in (each.problem, each.response))]
        self.workers = min(os.cpu_count() or 1, MAX_WORKERS)
        rules = [
            COLUMNS[suite],
            FUNCTION_COLUMNS,
            MAX_OUTPUT_BYTES,
            sorted(ALLOWED),
            returned.MAX_DEPTH,
            returned.MAX_ALIKE,
        ]
        name = f"code_{suite}{'_share' * share}"
        self.contract = contract(name, VERSION, rules, seconds=config.seconds, memory_mib=config.memory_mib)

    def fault(self, problem: Problem) -> str | None:
        shown = "\n".join([*self._frame, problem.text, *(content for _, content in problem.messages)])
        try:
            cases = read_cases(problem.row, self._suite)
            if self._suite == "hidden":
                _check_hidden(cases, problem, shown)
        except BadTests as error:
            return str(error)
        for name in dict.fromkeys(case.function for case in cases):
            if not re.search(rf"(?a)(?<!\w){name}(?!\w)", shown):  # in ASCII, as Chinese has no space before a name
                return f"its tests call {name}, a name that the prompt never gives; add it to the problem"
        return None

    def score(self, response: str, problem: Problem) -> Verdict:
        try:
            cases = read_cases(problem.row, self._suite)
        except BadTests as error:
            raise RewardError(f"{problem.origin}: {error}. Correct it, or set data.on_bad_row=drop.") from error
        if (source := program(after_reasoning(response, problem.in_reasoning), cases[0].function)) is None:
            return Verdict(0.0, "no_code")
        calls = [(case.function, case.args, case.kwargs) for case in cases]
        outcomes = self._sandbox.call(source, calls, problem.origin)
        found = (outcome.failure or case.failure(outcome.value) for case, outcome in zip(cases, outcomes, strict=True))
        failures = list(filter(None, found))
        reward = (len(cases) - len(failures)) / len(cases) if self._share else float(not failures)
        return Verdict(reward, failures[0] if failures else "correct", source)


def _check_hidden(cases: Sequence[Case], problem: Problem, shown: str) -> None:
    """A hidden suite may repeat the public tests. It must have others, and no prompt may spell one of those."""
    public = read_cases(problem.row, "public") if find_cell(problem.row, COLUMNS["public"]) else []
    known, text = {case.call for case in public}, _squeezed(shown)
    if not (secret := [case for case in cases if case.call not in known]):
        raise BadTests("every hidden test is also public; add some that the model cannot see")
    if (found := find_cell(problem.row, COLUMNS["hidden"])) and _squeezed(str(found[1])) in text:
        raise BadTests(f"the prompt shows the column {found[0]}, whose tests are hidden; keep them apart")
    for case in secret:
        call, value = _squeezed(case.call), _squeezed(repr(case.expected))
        spellings = [f"assert{call}", f"assertnot{call}", *(call + gives + value for gives in _GIVES)]
        if any(each in text for each in spellings):
            raise BadTests(f"the prompt shows the hidden test {excerpt(case.call)}; move it to public_tests")


def _squeezed(text: str) -> str:
    return "".join(text.split()).replace('"', "'").replace("`", "")
