"""The boxed-answer reward: 1 if the last box is equivalent to the reference, else 0."""

import hashlib
import json
from functools import cache

from rlvr.errors import RewardError, UserError, excerpt
from rlvr.rewards.extraction import MAX_ENCLOSING_GROUPS, after_reasoning, last_box
from rlvr.rewards.math import limits, vocabulary
from rlvr.rewards.math.judge import BadReference, check_reference, judge
from rlvr.rewards.math.rules import Rules
from rlvr.rewards.rulings import ORDER_RULINGS, RULINGS, VERSION_2_RULINGS
from rlvr.types import REASONING_MARKS, Problem, Verdict

VERSIONS = (1, 2)
LATEST = VERSIONS[-1]


class BoxedReward:
    needs_reference = True

    def __init__(self, version: int = LATEST, ordered: bool = False) -> None:
        if version not in VERSIONS:
            raise UserError(
                f"reward.version={version} is not a version of the boxed reward that this rlvr has. "
                f"Use {' or '.join(map(str, VERSIONS))}, or upgrade rlvr."
            )
        self._rules = Rules(version, ordered)

    @property
    def contract(self) -> dict[str, str]:
        name = "boxed_ordered" if self._rules.ordered else "boxed"
        return {"name": name, "version": str(self._rules.version), "fingerprint": fingerprint(self._rules)}

    def fault(self, problem: Problem) -> str | None:
        return self.objection(problem.reference)

    def objection(self, reference: str | None) -> str | None:
        if reference is None or not reference.strip():
            return "the answer is empty"
        try:
            check_reference(reference, self._rules)
        except BadReference as error:
            return f"the answer {excerpt(reference)} is not one that the verifier reads, as {error}"
        return None

    def score(self, response: str, problem: Problem) -> Verdict:
        try:
            return self.verdict(response, problem.reference or "", problem.in_reasoning)
        except BadReference as error:
            raise RewardError(
                f"{problem.origin}: {self.objection(problem.reference)}. Correct it, or set data.on_bad_row=drop."
            ) from error

    def same_answer(self, a: str, b: str) -> bool:
        """Whether two extracted answers are one vote. Neither is the reference, so either may settle a reading."""
        if self.objection(a) or self.objection(b):
            return False
        return judge(a, b, self._rules)[0] == "correct" or judge(b, a, self._rules)[0] == "correct"

    def scored_part(self, response: str, in_reasoning: bool) -> str:
        return response if self._rules.version == 1 else after_reasoning(response, in_reasoning)

    def verdict(self, response: str, reference: str, in_reasoning: bool = False) -> Verdict:
        """Raises `BadReference` whatever the response is: a fault of the data is never a reward of 0."""
        extracted = last_box(self.scored_part(response, in_reasoning))
        if extracted is None:
            check_reference(reference, self._rules)
            return Verdict(0.0, "no_answer", None)
        reason, unevaluated = judge(extracted, reference, self._rules)
        return Verdict(float(reason == "correct"), reason, extracted, unevaluated)


@cache
def fingerprint(rules: Rules) -> str:
    """A hash of the limits, the lists of words and the verdicts on the rulings. The code's form plays no part."""
    reward, later = BoxedReward(rules.version, rules.ordered), rules.version > 1
    cases = (*RULINGS, *VERSION_2_RULINGS * later, *ORDER_RULINGS * rules.ordered)
    parts = [
        rules.version,
        [MAX_ENCLOSING_GROUPS, limits.MAX_CHARACTERS, limits.MAX_DEPTH, limits.MAX_WORDS],
        [limits.MAX_EXACT_BITS, limits.MAX_PRECISION_BITS, limits.MAX_WORK],
        sorted(vocabulary.UNITS),
        sorted((answer, wanted, reward.verdict(rf"\boxed{{{answer}}}", wanted).reason) for answer, wanted, _ in cases),
        *(limits.MAX_WORK_ON_CELLS, *REASONING_MARKS, sorted(vocabulary.QUANTITIES)) * later,
    ]
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:16]
