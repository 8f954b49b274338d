"""The boxed reward for use outside rlvr's trainer: `rlvr.verify` and `rlvr.boxed_reward`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

from rlvr.errors import UserError
from rlvr.rewards.boxed import BoxedReward, verdict
from rlvr.rewards.extraction import last_box
from rlvr.rewards.math.judge import BadReference
from rlvr.rewards.math.limits import MAX_CHARACTERS
from rlvr.types import Verdict

_REFERENCE_COLUMNS = ("reference", "answer", "final_answer", "ground_truth", "solution")


@dataclass(frozen=True)
class Unscored:
    """Stands in for a verdict when the reference is outside the contract."""

    extracted: str | None
    objection: str
    reward: None = None
    reason: str = "bad_reference"
    unevaluated: bool = False


def verify(response: str, reference: object, version: int = 1) -> Verdict | Unscored:
    """Scores the last box of `response`. The reference may be text, a number, or a worked solution."""
    reward, text = BoxedReward(version), reference_text(reference)
    if not isinstance(response, str):
        raise TypeError(f"The response must be text, not {type(response).__name__}.")
    try:
        return verdict(response, text)
    except BadReference:
        return Unscored(last_box(response), reward.objection(text) or "")


def boxed_reward(completions: Sequence[str | Sequence[Mapping[str, Any]]], **columns: Any) -> list[float | None]:
    """A reward function for TRL's `GRPOTrainer`, which passes each column of the data set as a keyword.

    A reference outside the contract gives None, TRL's mark for a sample that a reward does not apply to.
    """
    name = next((name for name in _REFERENCE_COLUMNS if name in columns), None)
    if name is None:
        raise UserError(f"The data set has no column called {' or '.join(_REFERENCE_COLUMNS)}. Rename its answers.")
    pairs = zip(completions, columns[name], strict=True)
    return [verify(_response(completion), reference).reward for completion, reference in pairs]


def reference_text(value: object) -> str:
    """The final answer in a data set's cell: a number in full, the tail after `####`, the last box, or the cell."""
    if isinstance(value, list | tuple) and len(value) == 1:
        value = value[0]
    if hasattr(value, "item") and getattr(value, "ndim", None) == 0:  # a NumPy or torch scalar
        value = value.item()
    if isinstance(value, int | float | Decimal) and not isinstance(value, bool):
        digits = Decimal(repr(value) if isinstance(value, float) else value)
        if not digits.is_finite():
            return ""  # pandas marks an empty cell with NaN
        return format(digits, "f" if abs(digits.adjusted()) < MAX_CHARACTERS else "E")
    if value is None or isinstance(value, list | tuple | Mapping | bytes):
        return ""  # a list may hold alternatives or parts
    tail = str(value).rpartition("####")[2]
    return (last_box(tail) or tail).strip()


def _response(completion: str | Sequence[Mapping[str, Any]]) -> str:
    """In a chat, only the model's last turn counts: a tool's output is not its answer."""
    if isinstance(completion, str):
        return completion
    turns = [message.get("content") for message in completion if message.get("role", "assistant") == "assistant"]
    content = (turns[-1] if turns else None) or ""
    return content if isinstance(content, str) else "".join(part.get("text") or "" for part in content)
