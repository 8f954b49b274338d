"""A model's chat template: what it writes around turns and tool calls, and where its reasoning opens and closes."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from rlvr.errors import RewardError, UserError, excerpt, first_line
from rlvr.types import REASONING_MARKS, TEMPLATE_MARKS, Message, Schema

# Some templates write today's date, and prompts would change overnight.
_FIXED_DATE = "{% macro strftime_now(form) %}26 Jul 2024{% endmacro %}"
_REPLY, _OBSERVATION, _QUESTION, _THOUGHT = "\ue000", "\ue001", "\ue002", "\ue003"  # no template has these
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")  # each family's template reads one of them
_TOOL = "unnamed_tool"
NO_TOOLS = (
    "Choose a model that can call tools, or give a template as model.chat_template=FILE.jinja, "
    'in Python as settings={"model.chat_template": "FILE.jinja"}.'
)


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
        """Up to where the assistant's next words go. Without `thinking`, that is past its reasoning.

        `options` are the template's variables, such as `tools`.
        """
        text = self._applied(messages, thinking, options)
        if thinking:
            return text
        # Some templates open a block whatever they are told. Others leave that to a model that always does.
        template = self._tokenizer.get_chat_template(tools=options.get("tools"))
        for opening, closing in REASONING_MARKS:
            if (opening in TEMPLATE_MARKS and closing in template) or final_tag(text) == opening:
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

    def last_turn(self, turn: Message, options: Mapping[str, Any]) -> str:
        """All that follows a question, if the chat ends with this answer to it."""
        turns = [_message("user", _QUESTION), turn]
        return self.render(turns, True, {**options, "add_generation_prompt": False}).partition(_QUESTION)[2]

    def end_of_turn(self) -> str:
        """What follows a reply, and so holds the token with which the model ends one."""
        between = self.between_turns(True, {})[0]
        with suppress(UserError):
            reasoned = self.last_turn({**_message("assistant", _REPLY), **dict.fromkeys(REASONING_KEYS, _THOUGHT)}, {})
            after_thought, _, after_reply = reasoned.partition(_THOUGHT)[2].partition(_REPLY)
            # gpt-oss ends an earlier turn with the tag that also ends its reasoning. Only a last turn shows its stop.
            if (tag := re.match(r"<[^<>]+>", between)) and tag[0] in after_thought:
                return after_reply
        return between

    def after_action(self, replies: Sequence[Message], thinking: bool, options: Mapping[str, Any]) -> tuple[str, bool]:
        """What follows the model's turn, up to its next one; and whether that begins inside a call, and not after text.

        The model's own turn is never rendered, so a stand-in has its place: for a tool's result, a call to that tool.
        """
        replies = [
            {"tool_call_id": f"call{index:05}", **reply, "name": _tool_name(reply.get("name", ""))}
            if reply["role"] == "tool"
            else reply
            for index, reply in enumerate(replies)
        ]
        results = [reply for reply in replies if reply["role"] == "tool"]

        def calling(results: Sequence[Message]) -> Message:
            values = [*"a" * (len(results) - 1), _REPLY]
            pairs = zip(results, values, strict=True)
            return _calling([_call(result["name"], {"a": value}, result["tool_call_id"]) for result, value in pairs])

        # Some templates take one call a turn. Others take a tool's turn, and know nothing of calls.
        stand_ins = [calling(results), calling(results[:1])] if results else []
        blanks = [{**reply, "content": _OBSERVATION} for reply in replies]
        for action in (*stand_ins, _message("assistant", _REPLY)):
            variables = {"tools": [_schema(_TOOL)], **options} if "tool_calls" in action else options
            with suppress(UserError):
                asked = [_message("user", "?"), action]
                following = self.render([*asked, *blanks], thinking, variables).partition(_REPLY)[2]
                if following.count(_OBSERVATION) >= len(blanks):
                    return self.render([*asked, *replies], thinking, variables).partition(_REPLY)[
                        2
                    ], "tool_calls" in action
        roles = excerpt(", ".join(reply["role"] for reply in replies), 200)
        raise RewardError(
            f"The model's chat template refuses or leaves out the turns {roles} after the assistant's. "
            "Make the environment answer with the user's turn, or give another template as model.chat_template."
        )

    def lists_tools(self) -> bool:
        """Whether it tells the model which tools there are."""
        with suppress(UserError):
            return _TOOL in self.render([_message("user", "?")], True, {"tools": [_schema(_TOOL)]})
        return False

    def supports_tools(self) -> bool:
        """Whether it also writes a call and its result."""
        called = self.calling([(_TOOL, {"a": "argument_text"})]) if self.lists_tools() else ""
        return "argument_text" in called and _OBSERVATION in called

    def calling(self, calls: Sequence[tuple[str, Mapping[str, Any]]]) -> str:
        """All that follows a question, if the model answers it with these calls, by name and arguments."""
        made = [_call(name, arguments, f"call{index:05}") for index, (name, arguments) in enumerate(calls)]
        results = [
            {**_message("tool", _OBSERVATION), "name": call["function"]["name"], "tool_call_id": call["id"]}
            for call in made
        ]
        turns = [_message("user", _QUESTION), _calling(made), *results]
        return self.render(turns, True, {"tools": [_schema(name) for name, _ in calls]}).partition(_QUESTION)[2]

    def before_reply(self) -> str:
        """What comes between a question and an answer that calls none of the tools."""
        turns = [_message("user", _QUESTION), _message("assistant", _REPLY)]
        return self.render(turns, True, {"tools": [_schema(_TOOL)]}).partition(_QUESTION)[2].partition(_REPLY)[0]

    def _applied(self, messages: Sequence[Message], thinking: bool, options: Mapping[str, Any]) -> str:
        if not self._tokenizer.chat_template:
            raise UserError(
                "prompt.chat=true does not work: the model has no chat template. "
                "Choose an instruct model, or set prompt=boxed."
            )
        try:
            return self._tokenizer.apply_chat_template(
                list(messages),
                chat_template=_FIXED_DATE + self._tokenizer.get_chat_template(tools=options.get("tools")),
                tokenize=False,
                **{"add_generation_prompt": True, "enable_thinking": thinking, **options},
            )
        except Exception as error:  # the template is the model's own program, and may raise anything
            roles = excerpt(", ".join(message["role"] for message in messages), 200)
            raise UserError(
                f"The model's chat template refuses the turns {roles}: {first_line(error)}. "
                "Change the turns, or choose another model."
            ) from error


def _message(role: str, content: str) -> Message:
    return {"role": role, "content": content}


def _tool_name(name: str) -> str:
    """A model may ask for any."""
    return name if re.fullmatch(r"[\w.-]{1,64}", name) else _TOOL


def _calling(calls: Sequence[Message]) -> Message:
    return {**_message("assistant", ""), "tool_calls": list(calls)}


def _call(name: str, arguments: Mapping[str, Any], call_id: str) -> Message:
    return {"type": "function", "id": call_id, "function": {"name": name, "arguments": dict(arguments)}}


def _schema(name: str) -> Schema:
    parameters = {"type": "object", "properties": {"a": {"type": "string", "description": "A"}}, "required": ["a"]}
    return {"type": "function", "function": {"name": name, "description": "A tool", "parameters": parameters}}
