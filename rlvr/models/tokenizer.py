"""Text to ids and back, the same way in training and evaluation."""

from collections.abc import Sequence
from functools import cache
from typing import Any

from rlvr.config.inputs import PLACEHOLDER, PromptConfig
from rlvr.errors import UserError, excerpt, first_line

# Some chat templates write today's date, and prompts would change overnight.
FIXED_DATE = "{% macro strftime_now(form) %}26 Jul 2024{% endmacro %}"
_REPLY, _OBSERVATION = "\ue000", "\ue001"  # of private use, so no chat template has them


class Tokenizer:
    def __init__(self, backend: Any, model_stop_ids: Sequence[int]) -> None:
        self.backend = backend
        # Base models and their tokenizers often disagree on the end token; any of them ends a rollout.
        self.stop_ids = tuple(sorted({*model_stop_ids, backend.eos_token_id} - {None}))
        self._between_turns = cache(self._find_between_turns)

    @property
    def runs_past_its_turn(self) -> bool:
        """Whether the chat template closes a reply with a special token that is no stop token, as base models' do."""
        try:
            closing = self._between_turns(True)[0][:1]
        except UserError:  # it takes no second turn
            return False
        return bool({*closing} & {*self.backend.added_tokens_decoder} - {*self.stop_ids})

    def unused_ids(self, vocab: int) -> list[int]:
        """Rows of a padded output layer that no token maps to."""
        return sorted(set(range(vocab)) - set(self.backend.get_vocab().values()))

    def encode(self, problem: str, prompt: PromptConfig, messages: Sequence[tuple[str, str]] = ()) -> tuple[int, ...]:
        """With `messages`, the problem is their last turn, and the model's chat template applies if it has one."""
        turns = _turns(messages or [("user", problem)], prompt)
        chat = self.is_chat(prompt, messages)
        text = self._as_chat(turns, prompt.thinking) if chat else "\n\n".join(content for _, content in turns)
        # A chat template writes its own special tokens, and so does a text that opens with BOS.
        bos = self.backend.bos_token
        complete = chat or (bos is not None and text.startswith(bos))
        ids = self.backend.encode(text, add_special_tokens=not complete, verbose=False)
        # Some tokenizers close every text with EOS, but a prompt is there to be continued.
        if len(ids) > 1 and ids[-1] == self.backend.eos_token_id and not text.endswith(self.backend.eos_token):
            ids.pop()
        return tuple(ids)

    def is_chat(self, prompt: PromptConfig, messages: Sequence[tuple[str, str]]) -> bool:
        return prompt.chat or bool(messages and self.backend.chat_template)

    def encode_response(self, text: str, chat: bool) -> tuple[int, ...]:
        """As the model would have to write it, with the stop token that ends its turn."""
        closing = self._between_turns(True)[0][:1] if chat else []
        stop = next(each for each in (*closing, self.backend.eos_token_id, *self.stop_ids) if each in self.stop_ids)
        return (*self.encode_text(text), stop)

    def encode_observation(self, text: str, action: Sequence[int], chat: bool, thinking: bool = True) -> list[int]:
        """What follows `action` in an episode. In a chat it is a user's turn, and the opening of the model's next."""
        if not chat:
            return self.encode_text(text)
        before, after = self._between_turns(thinking)
        closed = action[-1] in self.stop_ids and before[:1] and before[0] in self.stop_ids
        return [*before[bool(closed) :], *self.encode_text(text), *after]

    def decode(self, ids: Sequence[int]) -> str:
        """The response that a completion spells, without its stop token."""
        body = ids[:-1] if ids and ids[-1] in self.stop_ids else ids
        return self.backend.decode(list(body), skip_special_tokens=True, clean_up_tokenization_spaces=False)

    def encode_text(self, text: str) -> list[int]:
        """A special token that the text spells stays text."""
        text = text.encode(errors="replace").decode()  # a lone surrogate would crash the tokenizer
        return self.backend.encode(text, add_special_tokens=False, split_special_tokens=True, verbose=False)

    def _find_between_turns(self, thinking: bool) -> tuple[list[int], list[int]]:
        """What the chat template writes between a reply and the user's next text, and after that text."""
        written = self._as_chat([("user", "?"), ("assistant", _REPLY), ("user", _OBSERVATION)], thinking)
        before, found, after = written.partition(_REPLY)[2].partition(_OBSERVATION)
        if not found:
            raise UserError("The model's chat template leaves out turns. Set prompt.chat=false, or change the model.")
        return self.backend.encode(before, add_special_tokens=False), self.backend.encode(
            after, add_special_tokens=False
        )

    def _as_chat(self, turns: Sequence[tuple[str, str]], thinking: bool) -> str:
        if not self.backend.chat_template:
            raise UserError(
                "prompt.chat=true does not work: the model has no chat template. "
                "Choose an instruct model, or set prompt=boxed."
            )
        messages = [{"role": role, "content": content} for role, content in turns]
        try:
            return self.backend.apply_chat_template(
                messages,
                chat_template=FIXED_DATE + self.backend.get_chat_template(),
                tokenize=False,
                add_generation_prompt=True,
                enable_thinking=thinking,
            )
        except Exception as error:  # the template is the model's own program, and may raise anything
            raise UserError(
                f"The model's chat template refuses the turns {excerpt(', '.join(role for role, _ in turns), 200)}: "
                f"{first_line(error)}. Change the turns, or choose another model."
            ) from error


def _turns(messages: Sequence[tuple[str, str]], prompt: PromptConfig) -> list[tuple[str, str]]:
    """The template goes around the problem and each example. Examples follow the system turns."""

    def asking(problem: str) -> tuple[str, str]:
        return "user", prompt.template.replace(PLACEHOLDER, problem)

    start = next(index for index, (role, _) in enumerate(messages) if role == "user")
    examples = [turn for each in prompt.examples for turn in (asking(each.problem), ("assistant", each.response))]
    return [*messages[:start], *examples, *messages[start:-1], asking(messages[-1][1])]
