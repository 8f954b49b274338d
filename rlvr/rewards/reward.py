"""What the loop asks of a reward."""

from typing import Any, Protocol, runtime_checkable

from rlvr.types import Problem, Verdict


@runtime_checkable
class Reward(Protocol):
    """It may also have `workers`, how many threads may score, `reads_transcripts`, to see whole episodes, and
    `note(problem)`, a text that the prompt must add to the problem.
    """

    @property
    def contract(self) -> dict[str, Any]:
        """Identifies the rules. A run stores it, and resumes only under the same one."""

    @property
    def needs_reference(self) -> bool:
        """Whether the data must have a column of answers."""

    def fault(self, problem: Problem) -> str | None:
        """Why the problem cannot be scored, or None if it can. It is asked when the data loads."""

    def score(self, response: str, problem: Problem) -> Verdict:
        """Raises `RewardError` where it has measured nothing: a 0 would train on our ignorance."""
