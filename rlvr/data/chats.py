"""The problem in a cell: text, or a list of chat messages."""

import re
from dataclasses import dataclass
from typing import Any

from rlvr.data.rows import BadCell, structure

_ROLES = ("system", "developer", "user", "assistant", "tool")
_CHAT_AS_TEXT = re.compile(r"""\s*\[\s*\{\s*["'](?:role|content)["']\s*:""", re.IGNORECASE)


@dataclass(frozen=True)
class Statement:
    text: str  # of a chat, the last user turn
    messages: tuple[tuple[str, str], ...] = ()  # up to that turn
    reply: str | None = None  # what the assistant says after it, which is kept out of the prompt


def statement(value: Any) -> Statement:
    if isinstance(value, str) and _CHAT_AS_TEXT.match(value) and (value := structure(value)) is None:
        raise BadCell("the problem looks like a list of chat messages, but is not valid JSON")
    if isinstance(value, str):
        return Statement(value)
    if not isinstance(value, list) or not all(isinstance(each, dict) for each in value):
        raise BadCell("the problem is not text, nor a list of chat messages")
    turns = [_turn(each) for each in value]
    last = max((index for index, (role, _) in enumerate(turns) if role == "user"), default=None)
    if last is None or not turns[last][1].strip():
        raise BadCell("the chat has no user turn that states a problem")
    if any(role in ("system", "developer") for role, _ in turns[last:]):
        raise BadCell("the chat has a system turn after its last user turn; put it first")
    return Statement(turns[last][1], tuple(turns[: last + 1]), turns[-1][1] if turns[last + 1 :] else None)


def _turn(message: dict[Any, Any]) -> tuple[str, str]:
    fields = {str(key).casefold(): value for key, value in message.items()}
    role, content = str(fields.get("role")).strip().casefold(), fields.get("content")
    if isinstance(content, list) and all(isinstance(p, dict) and isinstance(p.get("text"), str) for p in content):
        content = "".join(part["text"] for part in content)
    if role not in _ROLES or not isinstance(content, str):
        raise BadCell(f"each chat message needs a role ({', '.join(_ROLES)}) and text as its content")
    return role, content
