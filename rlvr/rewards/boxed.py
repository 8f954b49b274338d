"""The boxed-answer reward: 1 if the last box equals the reference exactly, else 0."""

from rlvr.errors import excerpt
from rlvr.rewards.extraction import last_box
from rlvr.rewards.numbers import parse_number
from rlvr.types import Problem, Verdict


class BoxedReward:
    def __init__(self, version: int = 1) -> None:
        self._version = version

    @property
    def contract(self) -> dict[str, str]:
        return {"name": "boxed", "version": "0"}

    def objection(self, reference: str | None) -> str | None:
        if reference is None:
            return "the answer is empty"
        if parse_number(reference) is None:
            return f"the answer {excerpt(reference)} is not a number or fraction that the verifier reads"
        return None

    def score(self, response: str, problem: Problem) -> Verdict:
        expected = parse_number(problem.reference or "")
        if expected is None:
            raise ValueError(f"{problem.origin}: {self.objection(problem.reference)}")
        extracted = last_box(response)
        if extracted is None:
            return Verdict(0.0, "no_answer", None)
        value = parse_number(extracted)
        if value is None:
            return Verdict(0.0, "unsupported", extracted)
        return Verdict(1.0, "correct", extracted) if value == expected else Verdict(0.0, "wrong", extracted)
