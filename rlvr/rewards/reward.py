"""What the loop asks of a reward."""

from typing import Protocol

from rlvr.types import Problem, Verdict


class Reward(Protocol):
    @property
    def contract(self) -> dict[str, str]:
        """Identifies the rules. A run stores it, and resumes only under the same one."""

    def objection(self, reference: str | None) -> str | None:
        """Why a problem with this reference cannot be scored, or None if it can."""

    def score(self, response: str, problem: Problem) -> Verdict: ...
