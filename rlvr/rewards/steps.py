"""The step checker: each equation in a response scores 1 or 0, and the reward is their sum, minimum or mean."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from statistics import fmean

from rlvr.rewards import equations
from rlvr.rewards.boxed import LATEST, BoxedReward
from rlvr.rewards.contracts import contract
from rlvr.types import Problem, Verdict

VERSION = 1
AGGREGATES: Mapping[str, Callable[[Sequence[bool]], float]] = {"sum": sum, "min": min, "mean": fmean}
_CONCLUSION = re.compile(r"\b[A-Za-z] ?= ?(-?[0-9]+(?:[./][0-9]+)?)[$.\s]*\Z")  # "so n = 4"
_REASONS = {
    (True, True): "correct",
    (True, False): "right_answer_wrong_step",
    (False, True): "wrong_answer_right_steps",
    (False, False): "wrong_answer_wrong_step",
}
# What is found in these is part of the contract.
_RULINGS = (
    *("3*4+2 = 12", "x + 2 = 5", "2 + 3 = 5x", "1/3 = 0.33", "1/3 = 0.34", "1/0 = 0", "7 = 7", "-2^2 = -4"),
    *(r"\frac{1}{2} \times 1,000 = 500", "2 + 2 = 4 + 1 = 5", "3(4) = 12 apples", "1/4 = 25%", "9^9^9 = 1"),
)


class StepsReward:
    """The answer gives the reason and success, and is not paid for: add `boxed` as another component for that."""

    needs_reference = True

    def __init__(self, aggregate: str, version: int = LATEST) -> None:
        self._aggregate, self._boxed = AGGREGATES[aggregate], BoxedReward(version)
        found = [[holds for _, holds in equations.equations(ruling)] for ruling in _RULINGS]
        rules = [equations.MAX_SIDE_CHARACTERS, equations.MAX_POWER_BITS, _RULINGS, found]
        self.contract = contract(f"steps_{aggregate}", VERSION, rules, answers=self._boxed.contract["fingerprint"])

    def fault(self, problem: Problem) -> str | None:
        return self._boxed.fault(problem)

    def score(self, response: str, problem: Problem) -> Verdict:
        ending = self._boxed.scored_part(response, problem.in_reasoning)
        concluded = r"\boxed" not in ending and _CONCLUSION.search(ending.rstrip()[-100:])
        ending = rf"\boxed{{{concluded[1]}}}" if concluded else ending
        answer = self._boxed.score(ending, replace(problem, in_reasoning=False))
        if not (steps := [holds for _, holds in equations.equations(response)]):
            return Verdict(0.0, "no_steps", answer.extracted)
        reason = _REASONS[answer.right, all(steps)]
        return Verdict(float(self._aggregate(steps)), reason, answer.extracted, success=reason == "correct")
