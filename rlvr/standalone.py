"""The boxed reward for use outside rlvr's trainer: `rlvr.verify` and `rlvr.boxed_reward`."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from rlvr.data.answers import answer_text, check_answer, final_answer
from rlvr.data.rows import BadCell, is_blank
from rlvr.errors import UserError
from rlvr.rewards.boxed import LATEST, BoxedReward
from rlvr.rewards.cells import column_key
from rlvr.rewards.extraction import ends_in_reasoning, last_box
from rlvr.types import Verdict

Text = str | Sequence[Mapping[str, Any]]  # plain, or a chat

# As in training, the first tier that a data set has is used.
_REFERENCE_TIERS = (("reference", "answer", "final_answer"), ("ground_truth", "reward_model"), ("solution",))


@dataclass(frozen=True)
class Unscored:
    """Stands in for a verdict when the reference is outside the contract."""

    extracted: str | None
    objection: str
    reward: None = None
    reason: str = "bad_reference"
    unevaluated: bool = False


def verify(
    response: str, reference: object, version: int = LATEST, *, in_reasoning: bool = False, ordered: bool = False
) -> Verdict | Unscored:
    """Score the last box after a response's reasoning, under the boxed contract.

    Args:
        response: What the model wrote.
        reference: The right answer, as text, a number or a worked solution.
        version: The version of the contract. The default is the newest.
        in_reasoning: Whether the prompt ends inside an open `<think>`.
        ordered: Whether the order of a list counts.

    Returns:
        A verdict, whose `reward` is 1 or 0. If the reference cannot be used, `reward` is None, `reason` is
            `"bad_reference"`, and `objection` says why.
    """
    reward = BoxedReward(version, ordered)
    if not isinstance(response, str):
        raise TypeError(f"The response must be text, not {type(response).__name__}.")
    text = final_answer(answer_text(reference)) or ""
    try:
        check_answer(reference)
        objection = reward.objection(text)
    except BadCell as error:
        objection = str(error)
    if objection:
        return Unscored(last_box(reward.scored_part(response, in_reasoning)), objection)
    return reward.verdict(response, text, in_reasoning)


def boxed_reward(
    completions: Sequence[Text],
    *,
    prompts: Sequence[Text] | None = None,
    version: int | Sequence[object] = LATEST,
    in_reasoning: bool | Sequence[bool] = False,
    **columns: Any,
) -> list[float | None]:
    """The boxed reward as a function for TRL's `GRPOTrainer`. Set its options with `functools.partial`.

    Args:
        completions: Texts, or chats of which the model's last turn is scored.
        prompts: Their prompts, which show whether a completion starts inside the reasoning.
        version: The version of the contract. The default is the newest.
        in_reasoning: Set it if the chat template opens `<think>`, which TRL's `prompts` do not show.
        **columns: The data set's columns. The references are in `reference`, `answer` or `final_answer`, else in
            `ground_truth` or verl's `reward_model`, else in `solution`.

    Returns:
        1 or 0 for each completion, or None, which TRL passes over, where the reference cannot be used.
    """
    chosen = version if isinstance(version, int) else LATEST  # a data set may have a column of that name
    told = in_reasoning if isinstance(in_reasoning, Iterable) else [in_reasoning] * len(completions)
    samples = zip(prompts or [""] * len(completions), completions, _references(columns), told, strict=True)
    rewards = []
    for prompt, completion, reference, opened in samples:
        turn = _last_turn(completion)
        # Where TRL has parsed the reasoning out, the content is what follows it.
        parsed = any(turn.get(key) is not None for key in ("reasoning_content", "thinking"))
        prefill = _last_turn(prompt if isinstance(prompt, str) else prompt[-1:])
        inside = not parsed and (bool(opened) or ends_in_reasoning(_content(prefill)))
        rewards.append(verify(_content(turn), reference, chosen, in_reasoning=inside).reward)
    return rewards


def _references(columns: Mapping[str, Any]) -> list[object]:
    tiers = ([name for name in columns if column_key(name) in tier] for tier in _REFERENCE_TIERS)
    if not (names := next(filter(None, tiers), None)):
        usual = " or ".join(name for tier in _REFERENCE_TIERS for name in tier if name != "reward_model")
        raise UserError(f"The data set has no column called {usual}. Rename its answers.")
    references = []
    for cells in zip(*(columns[name] for name in names), strict=True):
        values = [cell.get("ground_truth", cell) if isinstance(cell, dict) else cell for cell in cells]  # as in verl
        filled = [value for value in values if not is_blank(answer_text(value))]
        if len({final_answer(answer_text(value)) for value in filled}) > 1:
            raise UserError(f"The columns {' and '.join(names)} differ. Keep the one that holds the references.")
        references.append(filled[0] if filled else None)
    return references


def _last_turn(text: Text) -> Mapping[str, Any]:
    """In a chat, only the model's last turn counts: a tool's output is not its answer."""
    if isinstance(text, str):
        return {"content": text}
    return next((message for message in reversed(text) if message.get("role", "assistant") == "assistant"), {})


def _content(message: Mapping[str, Any]) -> str:
    content = message.get("content") or ""
    if isinstance(content, str):
        return content
    return "".join(part.get("text") or "" for part in content if part.get("type") not in ("thinking", "reasoning"))
