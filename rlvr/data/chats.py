"""The problem in a cell: text, or a list of chat messages."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from rlvr.data.damage import check_text
from rlvr.data.rows import BadCell, structure, unpadded
from rlvr.errors import excerpt
from rlvr.rewards.extraction import last_box
from rlvr.types import Message

_ROLES = ("system", "developer", "user", "assistant", "tool")
_CHAT_AS_TEXT = re.compile(
    r"""\s*\[\s*\{\s*["'](?:(?:role|content)["']\s*:|.*["']role["']\s*:\s*["']user["'])""", re.IGNORECASE | re.DOTALL
)
_FINAL_ANSWER = re.compile(r"^#### \S+\s*\Z|</answer>", re.MULTILINE)
_OPENING_TAG = re.compile(r"<(think|thinking|reasoning|answer|tool_call)>")
_OPEN_END = re.compile(r"(?:[:,=(\[{]|\.\.\.|</think>|<\w+>|\b(?:is|are|equals|that|the|so))\Z")
_LEAD_IN = re.compile(r"(?:let|first|ok|okay|alright|sure|to solve|i will|i'll|we need)\b[^\d.!\n]{0,120}[.!]?", re.I)
_STEP_NUMBER = re.compile(r"step \d+", re.IGNORECASE)


@dataclass(frozen=True)
class Statement:
    text: str  # of a chat, the last user turn
    messages: tuple[tuple[str, str], ...] = ()  # up to that turn, or to the last tool result after it
    extras: tuple[Mapping[str, Any], ...] = ()  # what else a chat template needs of each, if any has something
    reply: str | None = None  # what the assistant says after them: the answer, or a prefill
    is_unfinished: bool = False  # the reply is there to be continued
    goes_on: bool = False  # the chat has turns after `messages`


def statement(value: Any) -> Statement:
    if (messages := as_messages(value)) is None:
        if not isinstance(value, str):
            raise BadCell("the problem is not text, nor a list of chat messages")
        return Statement(value)
    turns = [role_and_content(message) for message in messages]
    last = max((index for index, (role, _) in enumerate(turns) if role == "user"), default=None)
    if last is None or not turns[last][1].strip():
        raise BadCell("the chat has no user turn that states a problem")
    if any(role in ("system", "developer") for role, _ in turns[last:]):
        raise BadCell("the chat has a system turn after its last user turn; put it first")
    end = max(index for index, (role, _) in enumerate(turns) if role != "assistant") + 1
    extras = tuple(message_extras(role, message) for (role, _), message in zip(turns[:end], messages, strict=False))
    stated = Statement(turns[last][1], tuple(turns[:end]), extras if any(extras) else (), goes_on=end < len(turns))
    if end == len(turns) or messages[-1].get("tool_calls") or not turns[-1][1].strip():
        return stated
    reply = turns[-1][1]
    unfinished = messages[-1].get("prefix") is True or _breaks_off(reply.strip())
    return replace(stated, reply=reply, is_unfinished=unfinished and end == len(turns) - 1)


def as_messages(value: Any) -> list[Message] | None:
    """Those of a cell that holds a chat."""
    if isinstance(value, str) and _CHAT_AS_TEXT.match(value) and (value := structure(value)) is None:
        raise BadCell("the problem looks like a list of chat messages, but is not valid JSON")
    if not isinstance(value, list) or not all(isinstance(message, dict) for message in value):
        return None
    messages: list[Message] = [{str(key).casefold(): item for key, item in message.items()} for message in value]
    # Only a chat that was exported from an Arrow table has a null for the calls of a user's turn.
    is_padded = any(turn.get("role") == "user" and turn.get("tool_calls", ()) is None for turn in messages)
    return list(map(unpadded, messages)) if is_padded else messages


def with_prefill(stated: Statement, reference: str | None, whole_conversation: bool) -> Statement:
    """The reply joins the prompt if it is the start of a response, and gives no answer away."""
    reply = stated.reply
    if reply is None or last_box(reply) or _FINAL_ANSWER.search(reply) or _mentions(reply, reference):
        return stated
    if stated.is_unfinished:
        check_text(reply)
        extras = (*stated.extras, {}) if stated.extras else ()
        return replace(stated, messages=(*stated.messages, ("assistant", reply)), extras=extras, reply=None)
    if reference is not None and not whole_conversation:
        raise BadCell(
            f"the prompt ends with the assistant turn {excerpt(reply)}, which may be an answer or the start of one; "
            'remove the turn, or add "prefix": true to it for the model to continue it'
        )
    return stated


def _breaks_off(reply: str) -> bool:
    if last_box(reply) or _FINAL_ANSWER.search(reply):
        return False
    unclosed = any(f"</{tag}>" not in reply for tag in set(_OPENING_TAG.findall(reply))) or reply.count("```") % 2 == 1
    return unclosed or bool(_OPEN_END.search(reply[-40:]) or _LEAD_IN.fullmatch(reply))


def _mentions(reply: str, reference: str | None) -> bool:
    if not reference:
        return False
    return bool(re.search(rf"(?<![\w.<]){re.escape(reference)}(?![\w>]|\.\d)", _STEP_NUMBER.sub("", reply)))


def role_and_content(message: Mapping[str, Any]) -> tuple[str, str]:
    role, content = str(message.get("role")).strip().casefold(), message.get("content")
    if content is None and message.get("tool_calls"):
        content = ""
    if isinstance(content, list) and all(
        isinstance(part, dict) and isinstance(part.get("text"), str) for part in content
    ):
        content = "".join(part["text"] for part in content)
    if role == "tool" and isinstance(content, int | float | dict | list):
        content = json.dumps(content, ensure_ascii=False, default=str)
    if role not in _ROLES or not isinstance(content, str):
        raise BadCell(f"each chat message needs a role ({', '.join(_ROLES)}) and text as its content")
    return role, content


def message_extras(role: str, message: Mapping[str, Any]) -> dict[str, Any]:
    names = {"assistant": ("tool_calls",), "tool": ("name", "tool_call_id")}.get(role, ())
    return {name: _for_template(name, message[name]) for name in names if message.get(name)}


def _for_template(name: str, value: Any) -> Any:
    """Templates take a call's arguments as a mapping, where OpenAI's logs have JSON. A null among them stays."""
    if name in ("tool_calls", "arguments") and isinstance(value, str) and (parsed := structure(value)) is not None:
        value = parsed
    if name == "arguments":
        return value
    if isinstance(value, dict):
        return {key: _for_template(key, item) for key, item in value.items() if item is not None}
    return [_for_template("", item) for item in value] if isinstance(value, list) else value
