"""The rubric judge by a language model: each item's score is the model's probability of yes against no."""

import math
from collections.abc import Sequence

import torch

from rlvr.config.inputs import PLACEHOLDER, PromptConfig
from rlvr.errors import RewardError, UserError, first_line
from rlvr.models.folder import content_sha256
from rlvr.models.tokenizer import Tokenizer
from rlvr.rewards.contracts import contract, digest
from rlvr.rewards.judges.reading import check_whole, final_states, load_judge, too_little_room
from rlvr.rewards.rubric import weighed
from rlvr.rewards.rubric_file import Item
from rlvr.types import Problem, Verdict

VERSION = 1
CASE = "Read the task and the response, then answer the question.\n\nTask:\n{}\n\nResponse:\n"
QUESTION = "\n\nQuestion: {}\nAnswer Yes or No."
PLAIN_CUE = "\nAnswer:"  # for a model with no chat template
YES, NO = ("Yes", "yes", " Yes", " yes"), ("No", "no", " No", " no")


class RubricModel:
    needs_reference = False
    reads_transcripts = True

    def __init__(self, items: Sequence[Item], name: str | None, device: torch.device, cap: int) -> None:
        """`cap` is the most tokens that a response may have."""
        if name is None:
            raise UserError("The reward rubric_model needs a language model. Name one with judge.model.")
        if lacking := [item for item in items if not item.question]:
            raise UserError(f"{lacking[0].origin}: the item {lacking[0].name} has no question for the model. Add one.")
        self._items, self._name, self._cap = items, name, cap
        self._folder, self._model = load_judge("judge.model", name, device)
        self._opening, closing = _frame(self._folder.tokenizer)
        self._questions = [[*self._text(QUESTION.format(item.question)), *closing] for item in items]
        # A first token that both answers share, such as a space, tells nothing.
        yes, no = ({first for word in words for first in self._text(word)[:1]} for words in (YES, NO))
        self._yes, self._no = sorted(yes - no), sorted(no - yes)
        if not (self._yes and self._no):
            raise UserError(f"The tokenizer of judge.model={name} cannot tell Yes from No. Choose another model.")
        self.contract = contract(
            "rubric_model",
            VERSION,
            [CASE, QUESTION, PLAIN_CUE, YES, NO],
            rubric=digest([(item.name, item.weight, item.question) for item in items]),
            weights=content_sha256(self._folder.path)[:16],
        )

    def fault(self, problem: Problem) -> str | None:
        return too_little_room(self._room(self._case(problem)), self._cap)

    @torch.no_grad()
    def score(self, response: str, problem: Problem) -> Verdict:
        case, read = self._case(problem), self._text(response)
        check_whole(len(read), self._room(case), problem)
        states = final_states(self._model, [*case, *read], self._questions)
        yes, no = ((states @ self._model.head[ids].T).double().logsumexp(1) for ids in (self._yes, self._no))
        chances = (yes - no).sigmoid().tolist()
        if not all(map(math.isfinite, chances)):
            raise RewardError(f"The logits of judge.model={self._name} on {problem.origin} are not finite. Replace it.")
        return weighed(self._items, chances, response)

    def _case(self, problem: Problem) -> list[int]:
        return [*self._opening, *self._text(CASE.format(problem.text))]

    def _room(self, case: Sequence[int]) -> int:
        return self._folder.spec.context - len(case) - max(map(len, self._questions))

    def _text(self, text: str) -> list[int]:
        """A special token that it spells stays text, so a response cannot end the turn and answer for the judge."""
        return self._folder.tokenizer.encode_text(text)


def _frame(tokenizer: Tokenizer) -> tuple[list[int], list[int]]:
    """The ids that open a user's turn, and those from its end to where the answer begins."""
    backend = tokenizer.backend
    if not backend.chat_template:
        start = tokenizer.encode(Problem("a", None, {}, ""), PromptConfig(PLACEHOLDER, chat=False)).ids[:1]
        cue = backend.encode(PLAIN_CUE, add_special_tokens=False)
        return [token for token in start if token == backend.bos_token_id], cue
    try:
        before, after = tokenizer.template.around_question(thinking=False, options={})
    except UserError as error:
        raise UserError(f"The chat template of judge.model fails: {first_line(error)}. Choose another.") from error
    return backend.encode(before, add_special_tokens=False), backend.encode(after, add_special_tokens=False)
