"""What a row gives `rlvr sft` to imitate as it is written: `messages`, or `prompt` and `completion`."""

import json
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

from rlvr.data.answers import answer_text
from rlvr.data.chats import Statement, as_messages, message_extras, role_and_content
from rlvr.data.damage import check_text
from rlvr.data.rows import BadCell, is_blank, structure, unpadded
from rlvr.errors import excerpt
from rlvr.models.chat import REASONING_KEYS
from rlvr.models.conversations import is_taught
from rlvr.types import Message, Schema


def conversation(value: Any, asked: Statement) -> tuple[Message, ...]:
    """Up to its last taught turn. A cell that does not start as a chat does is the reply to what was `asked`."""
    if is_blank(value) or value == []:
        raise BadCell("it has no response to imitate")
    given = as_messages([value] if isinstance(value, dict) else value)
    turns = list(map(_message, [{"role": "assistant", "content": answer_text(value)}] if given is None else given))
    if not _is_whole(turns, asked):
        context = [
            {"role": role, "content": content, **(asked.extras[at] if asked.extras else {})}
            for at, (role, content) in enumerate(asked.messages or [("user", asked.text)])
        ]
        context += [{"role": "assistant", "content": asked.reply}] if asked.reply else []
        turns = [*(turn | {"weight": 0} if turn["role"] == "assistant" else turn for turn in context), *turns]
    question = [turn["role"] for turn in turns].index("user")
    # A greeting answers no question, so no episode would ask the model for it.
    turns[:question] = [turn | {"weight": 0} if is_taught(turn) else turn for turn in turns[:question]]
    if not (taught := [at for at, turn in enumerate(turns) if is_taught(turn)]):
        raise BadCell("the chat has no turn of the assistant to imitate")
    for before, turn in pairwise(turns[taught[0] : taught[-1] + 1]):
        if before["role"] == turn["role"] == "assistant":
            raise BadCell("the assistant has two turns in a row; join them")
    for at, turn in enumerate(turns):
        check_text(turn["content"])
        if at in taught and not (turn["content"].strip() or turn.get("tool_calls")):
            raise BadCell("a turn of the assistant is empty")
    return tuple(_as_logged(turns[: taught[-1] + 1]))


def tool_schemas(value: Any) -> tuple[Schema, ...]:
    """Those of a `tools` cell."""
    if is_blank(value):
        return ()
    listed = structure(value) if isinstance(value, str) else value
    if isinstance(listed, list):
        listed = [structure(schema) if isinstance(schema, str) else unpadded(schema, "default") for schema in listed]
    if not isinstance(listed, list) or not all(map(_function, listed)):
        raise BadCell("its tools are not a list of JSON schemas, each with a name")
    return tuple(
        _as_logged([tool if "function" in tool else {"type": "function", "function": tool} for tool in listed])
    )


def _is_whole(turns: Sequence[Message], asked: Statement) -> bool:
    roles = [turn["role"] for turn in turns]
    return "user" in roles and (roles[0] != "assistant" or any(turn["content"] == asked.text for turn in turns))


def _message(given: Message) -> dict[str, Any]:
    role, content = role_and_content(given)
    message = {"role": role, "content": content, **message_extras(role, given)}
    if role != "assistant":
        return message
    if "tool_calls" in message:
        calls = message["tool_calls"]
        message["tool_calls"] = list(map(_call, calls if isinstance(calls, list) else [calls]))
    message |= {key: given[key] for key in REASONING_KEYS if isinstance(given.get(key), str) and given[key].strip()}
    return message | ({"weight": 0} if given.get("weight") == 0 else {})


def _call(given: Any) -> Message:
    """In the form that chat templates take."""
    if not (function := _function(given)):
        raise BadCell("a tool call has no name")
    if not isinstance(arguments := function.get("arguments") or {}, dict):
        raise BadCell(f"the arguments of its call to {excerpt(function['name'])} are not a JSON object")
    known_as = {"id": given["id"]} if given.get("id") else {}
    return {"type": "function", **known_as, "function": {"name": function["name"], "arguments": arguments}}


def _function(value: Any) -> Message | None:
    """Of a call or a schema, with or without its wrapper."""
    function = value.get("function", value) if isinstance(value, dict) else None
    return function if isinstance(function, dict) and isinstance(function.get("name"), str) else None


def _as_logged(value: Any) -> Any:
    """So that an audit, which reads the log, renders the same text."""
    return json.loads(json.dumps(value, default=str))
