"""A model's chat template: what it writes around turns, and where its reasoning opens and closes."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from rlvr.errors import UserError, excerpt, first_line
from rlvr.types import REASONING_MARKS

Message = Mapping[str, Any]

# Some templates write today's date, and prompts would change overnight.
_FIXED_DATE = "{% macro strftime_now(form) %}26 Jul 2024{% endmacro %}"
_QUESTION, _REPLY, _OBSERVATION = "\ue002", "\ue000", "\ue001"  # of private use, so no template has them
REASONING_TAGS = {  # a template that knows one of these is a reasoning model's
    "<think>": "</think>",
    "<thinking>": "</thinking>",
    "<seed:think>": "</seed:think>",
    "[THINK]": "[/THINK]",
}


def final_tag(text: str) -> str:
    """The reasoning tag that `text` ends with, if any."""
    return next((tag for tag, _ in REASONING_MARKS if text.rstrip().endswith(tag)), "")


def open_reasoning(text: str) -> str | None:
    """The tag with which `text` has opened a reasoning block and not closed it. A mention in a sentence opens none."""
    for opening, closing in REASONING_MARKS:
        before, found, after = text.rpartition(opening)
        if found and closing not in after and (not after.strip() or re.search(r"(\A|[\n>:\]])[ \t]*\Z", before[-80:])):
            return opening
    return None


class ChatTemplate:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer

    def render(self, messages: Sequence[Message], thinking: bool, options: Mapping[str, Any]) -> str:
        """Up to where the assistant's next words go. Without `thinking`, that is past its reasoning."""
        text = self._applied(messages, thinking, options)
        if thinking:
            return text
        # Some templates open a block whatever they are told. Others leave that to a model that always does.
        template = self._tokenizer.get_chat_template()
        for opening, closing in REASONING_MARKS:
            if (opening in REASONING_TAGS and closing in template) or final_tag(text) == opening:
                opened = text if final_tag(text) else f"{text}{opening}\n"
                return text if text.rstrip().endswith(closing) else f"{opened}\n{closing}\n\n"
        return text

    def around_question(self, thinking: bool, options: Mapping[str, Any]) -> tuple[str, str]:
        """What comes before a user's only turn, and after it."""
        before, _, after = self.render([_message("user", _QUESTION)], thinking, options).partition(_QUESTION)
        return before, after

    def between_turns(self, thinking: bool, options: Mapping[str, Any]) -> tuple[str, str]:
        """What comes between a reply and the user's next text, and after that text."""
        turns = [_message("user", "?"), _message("assistant", _REPLY), _message("user", _OBSERVATION)]
        before, found, after = self.render(turns, thinking, options).partition(_REPLY)[2].partition(_OBSERVATION)
        if not found:
            raise UserError("The model's chat template leaves out turns. Set prompt.chat=false, or change the model.")
        return before, after

    def _applied(self, messages: Sequence[Message], thinking: bool, options: Mapping[str, Any]) -> str:
        if not self._tokenizer.chat_template:
            raise UserError(
                "prompt.chat=true does not work: the model has no chat template. "
                "Choose an instruct model, or set prompt=boxed."
            )
        try:
            return self._tokenizer.apply_chat_template(
                list(messages),
                chat_template=_FIXED_DATE + self._tokenizer.get_chat_template(),
                tokenize=False,
                add_generation_prompt=True,
                **{"enable_thinking": thinking, **options},
            )
        except Exception as error:  # the template is the model's own program, and may raise anything
            roles = excerpt(", ".join(message["role"] for message in messages), 200)
            raise UserError(
                f"The model's chat template refuses the turns {roles}: {first_line(error)}. "
                "Change the turns, or choose another model."
            ) from error


def _message(role: str, content: str) -> Message:
    return {"role": role, "content": content}
