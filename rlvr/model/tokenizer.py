"""Text to ids and back, the same way in training and evaluation."""

from collections.abc import Sequence
from typing import Any

from rlvr.config import PLACEHOLDER, PromptConfig
from rlvr.errors import UserError, first_line


class Tokenizer:
    def __init__(self, backend: Any, model_stop_ids: Sequence[int]) -> None:
        self.backend = backend
        # Base models and their tokenizers often disagree on the end token; any of them ends a rollout.
        self.stop_ids = tuple(sorted({*model_stop_ids, backend.eos_token_id} - {None}))

    def unused_ids(self, vocab: int) -> list[int]:
        """Rows of a padded output layer that no token maps to."""
        return sorted(set(range(vocab)) - set(self.backend.get_vocab().values()))

    def encode(self, problem: str, prompt: PromptConfig) -> tuple[int, ...]:
        text = prompt.template.replace(PLACEHOLDER, problem)
        if prompt.chat:
            text = self._as_chat(text, prompt)
        # A chat template writes its own special tokens, and so does a text that opens with BOS.
        bos = self.backend.bos_token
        complete = prompt.chat or (bos is not None and text.startswith(bos))
        ids = self.backend.encode(text, add_special_tokens=not complete, verbose=False)
        # Some tokenizers close every text with EOS, but a prompt is there to be continued.
        if len(ids) > 1 and ids[-1] == self.backend.eos_token_id and not text.endswith(self.backend.eos_token):
            ids.pop()
        return tuple(ids)

    def decode(self, ids: Sequence[int]) -> str:
        """The response that a completion spells, without its stop token."""
        body = ids[:-1] if ids and ids[-1] in self.stop_ids else ids
        return self.backend.decode(list(body), skip_special_tokens=True, clean_up_tokenization_spaces=False)

    def _as_chat(self, text: str, prompt: PromptConfig) -> str:
        turns = []
        for example in prompt.examples:
            turns.append({"role": "user", "content": prompt.template.replace(PLACEHOLDER, example.problem)})
            turns.append({"role": "assistant", "content": example.response})
        turns.append({"role": "user", "content": text})
        try:
            return self.backend.apply_chat_template(turns, tokenize=False, add_generation_prompt=True)
        except Exception as error:  # the template is the model's own program, and may raise anything
            cause = first_line(error) if self.backend.chat_template else "the model has no chat template"
            raise UserError(
                f"prompt.chat=true does not work: {cause}. Choose an instruct model, or set prompt=boxed."
            ) from error
