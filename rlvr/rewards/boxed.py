"""The boxed-answer reward: 1 if the last box is equivalent to the reference, else 0."""

import hashlib
import json
from functools import cached_property

from rlvr.errors import RewardError, UserError, excerpt
from rlvr.rewards.extraction import MAX_ENCLOSING_GROUPS, last_box
from rlvr.rewards.math import limits, vocabulary
from rlvr.rewards.math.judge import BadReference, check_reference, judge
from rlvr.rewards.rulings import RULINGS
from rlvr.types import Problem, Verdict

VERSIONS = (1,)


class BoxedReward:
    needs_reference = True

    def __init__(self, version: int = 1) -> None:
        if version not in VERSIONS:
            raise UserError(
                f"reward.version={version} is not a version of the boxed reward that this rlvr has. "
                f"Use {' or '.join(map(str, VERSIONS))}, or upgrade rlvr."
            )
        self._version = version

    @property
    def contract(self) -> dict[str, str]:
        return {"name": "boxed", "version": str(self._version), "fingerprint": self._fingerprint}

    @cached_property
    def _fingerprint(self) -> str:
        """A hash of the limits, the list of units and the verdicts on the rulings. The code's form plays no part."""
        rules = [
            self._version,
            [MAX_ENCLOSING_GROUPS, limits.MAX_CHARACTERS, limits.MAX_DEPTH, limits.MAX_WORDS],
            [limits.MAX_EXACT_BITS, limits.MAX_PRECISION_BITS, limits.MAX_WORK],
            sorted(vocabulary.UNITS),
            sorted((answer, wanted, verdict(rf"\boxed{{{answer}}}", wanted).reason) for answer, wanted, _ in RULINGS),
        ]
        return hashlib.sha256(json.dumps(rules).encode()).hexdigest()[:16]

    def fault(self, problem: Problem) -> str | None:
        return self.objection(problem.reference)

    def objection(self, reference: str | None) -> str | None:
        if reference is None or not reference.strip():
            return "the answer is empty"
        try:
            check_reference(reference)
        except BadReference as error:
            return f"the answer {excerpt(reference)} is not one that the verifier reads, as {error}"
        return None

    def score(self, response: str, problem: Problem) -> Verdict:
        try:
            return verdict(response, problem.reference or "")
        except BadReference as error:
            raise RewardError(
                f"{problem.origin}: {self.objection(problem.reference)}. Correct it, or set data.on_bad_row=drop."
            ) from error

    def same_answer(self, a: str, b: str) -> bool:
        """Whether two extracted answers are one vote. Neither is the reference, so either may settle a reading."""
        if self.objection(a) or self.objection(b):
            return False
        return judge(a, b)[0] == "correct" or judge(b, a)[0] == "correct"


def verdict(response: str, reference: str) -> Verdict:
    """Raises `BadReference` whatever the response is: a fault of the data is never a reward of 0."""
    extracted = last_box(response)
    if extracted is None:
        check_reference(reference)
        return Verdict(0.0, "no_answer", None)
    reason, unevaluated = judge(extracted, reference)
    return Verdict(float(reason == "correct"), reason, extracted, unevaluated)
