"""Reads the tool calls in a model's turn. How they are written is learned from its chat template, by rendering some.

Every family writes an opening mark, one or more calls, and a closing mark. They differ in the marks, and in which of
four forms a call has: see `_readers`.
"""

import ast
import json
import re
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from os.path import commonprefix
from typing import Any

from rlvr.errors import UserError
from rlvr.models.chat import NO_TOOLS, ChatTemplate
from rlvr.types import REASONING_MARKS, Schema, ToolCall

MAX_CALLS, MAX_DEPTH = 128, 32  # in a turn; of a call's arguments

# From the text, a place in it and the tools, to the call that stands there, as a JSON object, and to where it ends.
_Reader = Callable[[str, int, Sequence[Schema]], tuple[Mapping[str, Any], int]]
_UNREADABLE = (ValueError, TypeError, SyntaxError, OverflowError, RecursionError, MemoryError)
_NAME = re.compile(r"\s*([\w.-]+)")
_PIECE = re.compile(r"<[^<>\n]*>|\[/?[A-Z_]+\]|<?[^<\s\[]+|\S")  # a tag, or else a word
_STRING = r"""'''(?:\\.|.)*?'''|\"\"\"(?:\\.|.)*?\"\"\"|'(?:\\.|[^\\'])*'|"(?:\\.|[^\\"])*\""""
_JSON_WORDS = {"true": "True", "false": "False", "null": "None"}

# What the template is asked to write. No template has these words.
_TOOL, _OTHER, _KEY, _TEXT, _SECOND_KEY, _NUMBER = "zqtool", "zqother", "zqa", "zqtext", "zqb", 7391
_PLAIN = {_KEY: _TEXT, _SECOND_KEY: _NUMBER}
_AWKWARD = {_KEY: "12 (\n  b", _SECOND_KEY: [1.5, {"c": True}]}
_TYPES = {_KEY: {"type": "string"}, _SECOND_KEY: {"type": "array"}}
_TOOLS = [{"function": {"name": name, "parameters": {"properties": _TYPES}}} for name in (_TOOL, _OTHER)]


@dataclass(frozen=True)
class CallSyntax:
    mark: re.Pattern[str]  # where this stands, the model has meant to call a tool
    opening: re.Pattern[str]  # from there to the first call
    call: _Reader
    separator: re.Pattern[str] | None  # between calls that share their marks
    closing: re.Pattern[str]

    def read(self, action: str, tools: Sequence[Schema], in_reasoning: bool = False) -> tuple[ToolCall, ...]:
        """A call in finished reasoning is only a thought. `in_reasoning` says that the prompt has opened some."""
        calls: list[ToolCall] = []
        at = _past_reasoning(action, in_reasoning)
        while mark := self.mark.search(action, at):
            try:
                found, at = self._between_marks(action, mark.start(), tools)
                calls += [_checked(call, mark.start()) for call in found]
            except _UNREADABLE:
                calls.append(ToolCall("", "{}", mark.start(), error="The tool call is malformed."))
                at = max(at, mark.end())
            if len(calls) > MAX_CALLS:
                return (ToolCall("", "{}", calls[0].start, error=f"A turn can have at most {MAX_CALLS} tool calls."),)
        return tuple(calls)

    def _between_marks(self, text: str, at: int, tools: Sequence[Schema]) -> tuple[list[Mapping[str, Any]], int]:
        calls, at = [], _expect(self.opening, text, at).end()
        while True:
            call, at = self.call(text, at, tools)
            calls.append(call)
            if closed := self.closing.match(text, at):
                return calls, closed.end()
            at = _expect(self.separator, text, at).end()


def call_syntax(template: ChatTemplate, stops: re.Pattern[str]) -> CallSyntax:
    """`stops` finds the tokens at which sampling ends. The result has read the template's own calls back rightly."""

    def written(*calls: tuple[str, Mapping[str, Any]]) -> str:
        text = template.calling(calls)
        if not (stop := stops.search(text, text.rfind(_SECOND_KEY))):
            raise UserError(
                "After a tool call, the model's chat template writes no token at which the model stops. "
                "Add the one that ends a call to eos_token_id in its generation_config.json."
            )
        return text[: stop.start()]

    if not template.supports_tools():
        raise UserError(
            f"The model has no chat template with tool support, which would write tools, calls and results. {NO_TOOLS}"
        )
    one, two = written((_TOOL, _PLAIN)), ""
    with suppress(UserError):  # Llama 3 writes one call a turn
        two = written((_TOOL, _PLAIN), (_OTHER, _PLAIN))
    before_reply = {*_PIECE.findall(template.before_reply()), *(mark for pair in REASONING_MARKS for mark in pair)}
    for start, reader in _readers(one):
        with suppress(*_UNREADABLE):
            end = reader(one, start, _TOOLS)[1]
            pieces = [piece for piece in _PIECE.finditer(one[:start]) if piece[0] not in before_reply]
            first = next((piece for piece in pieces if _TOOL not in piece[0]), None)
            # With no mark, as in Llama 3, a call is told from other JSON by its keys.
            mark = re.escape(first[0]) if first else r'\{(?=\s*"(?:name|type)"[^{}]*"(?:parameters|arguments)")'
            second = two.rfind(one[start:end].replace(_TOOL, _OTHER)[: one.index(_KEY) - start])
            syntax = CallSyntax(
                re.compile(mark),
                re.compile(_loosely(one[first.start() : start] if first else "")),
                reader,
                re.compile(_loosely(two[end:second])) if second >= end else None,
                re.compile(_loosely(one[end:])),
            )
            calls: list[tuple[str, Any]] = [(_TOOL, _AWKWARD), *[(_OTHER, _PLAIN)] * (_OTHER in two)]
            read = syntax.read(written(*calls), _TOOLS)
            if [(call.name, json.loads(call.arguments)) for call in read] == calls:
                return syntax
    raise UserError(f"The model's chat template writes tool calls in a form that rlvr cannot read back. {NO_TOOLS}")


def _readers(text: str) -> Iterator[tuple[int, _Reader]]:
    """Each form that the call in `text` may have, with where it would start."""
    if not (parts := re.search(rf"(?s)(.*){_TOOL}(.*?){_KEY}(.*?){_TEXT}(.*?){_SECOND_KEY}(.*?){_NUMBER}", text)):
        return
    before, to_key, to_text, to_second_key, to_number = parts.groups()
    if "{" in before:  # {"name": "add", "arguments": {"a": 1}}
        yield before.rindex("{"), partial(_json_call, "".join(re.findall(r'"(\w+)"', to_key)[-1:]))
    # add[ARGS]{"a": 1}. Only the end of what stands between the two is insisted on.
    last = "".join(_PIECE.findall(to_key.rpartition("{")[0])[-1:])
    yield len(before), partial(_named_json, re.compile(rf"[^{{]{{0,80}}?{re.escape(last)}\s*" if last else r"\s*"))
    # add(a=1), or add{a:1} with quotes of the template's own
    quote = re.escape(mark) if len(mark := to_text.lstrip(":= ")) > 1 else "(?!)"
    token = rf"(?s)\s*(?:{quote}(?P<raw>.*?){quote}|(?P<string>{_STRING})|(?P<word>[\w.+-]+)|(?P<sign>[][(){{}},:=]))"
    yield len(before), partial(_named_literal, re.compile(token))
    # add<key>a</key><value>1</value>. A value is taken as it is, but for the line breaks that the template adds.
    if opening := commonprefix([to_key[::-1], to_second_key[::-1]])[::-1]:  # noqa: RUF071
        closing = to_second_key.removesuffix(opening)
        to_value = "|".join(f"{_loosely(gap)}(?:{gap[len(gap.rstrip()) :]})?" for gap in (to_text, to_number))
        after = f"(?:{closing[: -len(closing.lstrip())]})?" + _loosely(closing).removeprefix(r"\s*")
        argument = re.compile(rf"(?s){_loosely(opening)}(\w+)(?:{to_value})(.*?){after}")
        yield len(before), partial(_named_tags, re.compile(_loosely(to_key.removesuffix(opening))), argument)


def _json_call(key: str, text: str, at: int, _: Sequence[Schema]) -> tuple[Mapping[str, Any], int]:
    call, end = json.JSONDecoder().raw_decode(text, _expect(re.compile(r"\s*(?=\{)"), text, at).end())
    arguments = call.get(key, call.get("arguments", call.get("parameters", {})))
    return {**call, "arguments": json.loads(arguments) if isinstance(arguments, str) else arguments}, end


def _named_json(gap: re.Pattern[str], text: str, at: int, _: Sequence[Schema]) -> tuple[Mapping[str, Any], int]:
    name = _expect(_NAME, text, at)
    arguments, end = json.JSONDecoder().raw_decode(text, _expect(gap, text, name.end()).end())
    return {"name": name[1], "arguments": arguments}, end


def _named_literal(token: re.Pattern[str], text: str, at: int, _: Sequence[Schema]) -> tuple[Mapping[str, Any], int]:
    """The arguments are spelt again as a Python dict."""
    name, words, depth = _expect(_NAME, text, at), list[str](), 0
    at = name.end()
    while depth > 0 or not words:
        found = _expect(token, text, at)
        at, word = found.end(), found[found.lastgroup or 0]
        if found.lastgroup == "raw":
            word = repr(word)
        elif found.lastgroup == "word":
            word = _JSON_WORDS.get(word, word)
        elif word in (":", "=") and words and words[-1][-1] not in "'\"":
            words[-1], word = repr(words[-1]), ":"
        depth += (word in ("(", "[", "{")) - (word in (")", "]", "}"))
        words.append(word.replace("\n", r"\n"))
    if words[0] + words[-1] not in ("()", "{}"):
        raise ValueError
    return {"name": name[1], "arguments": _literal("{" + " ".join(words[1:-1]) + "}")}, at


def _named_tags(
    gap: re.Pattern[str], argument: re.Pattern[str], text: str, at: int, tools: Sequence[Schema]
) -> tuple[Mapping[str, Any], int]:
    """Text has no quotes here, so only the tool's schema tells "7" from 7."""
    name, arguments = _expect(_NAME, text, at), {}
    functions = (tool["function"] for tool in tools if tool["function"]["name"] == name[1])
    types: Mapping[str, Any] = next((function["parameters"]["properties"] for function in functions), {})
    at = _expect(gap, text, name.end()).end()
    while found := argument.match(text, at):
        (key, value), at = found.groups(), found.end()
        arguments[key], kind = value, types.get(key, {})
        if kind.get("type") != "string" or (kind.get("nullable") and value in ("null", "None")):
            for read in (_literal, json.loads):
                with suppress(*_UNREADABLE):
                    arguments[key] = read(value.strip())
    return {"name": name[1], "arguments": arguments}, at


def _checked(call: Mapping[str, Any], start: int) -> ToolCall:
    name, arguments, own_id = call.get("name"), call["arguments"], call.get("id")
    if not (name and isinstance(name, str) and isinstance(arguments, dict)) or _depth(arguments) > MAX_DEPTH:
        raise ValueError
    text = json.dumps(arguments, ensure_ascii=False, allow_nan=False)
    (name + text).encode()  # half of a surrogate pair is no text
    usable = isinstance(own_id, str) and re.fullmatch("[A-Za-z0-9]{9}", own_id)  # Mistral's models choose their own
    return ToolCall(name, text, start, id=own_id if usable else None)


def _depth(value: object) -> int:
    items = value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else None
    return 0 if items is None else 1 + max(map(_depth, items), default=0)


def _literal(source: str) -> Any:
    with warnings.catch_warnings(action="ignore"):  # of escapes that Python does not know
        return ast.literal_eval(source)


def _past_reasoning(action: str, in_reasoning: bool) -> int:
    closings = (closing for opening, closing in REASONING_MARKS if in_reasoning or action.lstrip().startswith(opening))
    return min((action.index(closing) + len(closing) for closing in closings if closing in action), default=0)


def _loosely(text: str) -> str:
    """A pattern for `text` with any white space before each of its tags and words."""
    return "".join(rf"\s*{re.escape(piece)}" for piece in _PIECE.findall(text))


def _expect(pattern: re.Pattern[str] | None, text: str, at: int) -> re.Match[str]:
    if not (found := pattern and pattern.match(text, at)):
        raise ValueError
    return found
