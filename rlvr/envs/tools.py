"""Python functions that the model may call. A call that fails is the model's mistake, and it is shown the error."""

import inspect
import json
from collections import deque
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, get_type_hints

from pydantic import TypeAdapter, ValidationError

from rlvr.concurrency import Job
from rlvr.console import warn
from rlvr.errors import UserError, excerpt, first_line
from rlvr.types import Schema, ToolCall
from rlvr.user_code import Call

MAX_RESULT_CHARACTERS = 250_000
_WATCHED, _FEWEST, _NEARLY_ALL = 256, 4, 0.9  # of the latest calls: how many, how few will do, and the share that fails


@dataclass(frozen=True)
class Tool:
    function: Callable[..., Any]
    schema: Schema
    types: Mapping[str, TypeAdapter[Any]]  # of its parameters
    contract: Mapping[str, Any]

    @property
    def name(self) -> str:
        return self.schema["function"]["name"]

    def arguments(self, written: str) -> dict[str, Any]:
        """Raises `ValueError` unless they fit the schema. They stay as written, but for an enum or a tuple."""
        given, parameters = json.loads(written), self.schema["function"]["parameters"]
        if odd := [key for key in given if key not in self.types]:
            raise ValueError(f"{self.name} has no argument {excerpt(odd[0])}. It has: {', '.join(self.types)}.")
        if missing := [key for key in parameters.get("required", ()) if key not in given]:
            raise ValueError(f"{self.name} needs the argument {missing[0]}.")
        for key, value in given.items():
            wanted = {name: rule for name, rule in parameters["properties"][key].items() if name != "description"}
            wrong = ValueError(f"The argument {key} of {self.name} must fit {json.dumps(wanted)}.")
            if value is not None and value not in wanted.get("enum", [value]):
                raise wrong
            try:
                typed = self.types[key].validate_json(json.dumps(value), strict=True)
            except ValidationError:
                raise wrong from None
            if typed != value or (isinstance(value, str) and type(typed) is not str):
                given[key] = typed
        return given


def make_tool(label: str, function: Callable[..., Any], contract: Mapping[str, Any]) -> Tool:
    """`label` is what a message calls it. The schema is transformers', so it is what TRL would show the model."""
    from transformers.utils.chat_template_utils import get_json_schema

    def refusal(cause: str) -> UserError:
        return UserError(
            f"The tool {label} has no usable schema: {cause}. Write it as a function with a type hint for each "
            'argument, and a docstring that says what it does and describes each argument under "Args:".'
        )

    if not (inspect.isroutine(inspect.unwrap(function)) and getattr(function, "__name__", "").isidentifier()):
        raise refusal("it is not a function with a name")
    try:
        schema, hints, parameters = get_json_schema(function), get_type_hints(function), inspect.signature(function)
        types = {name: TypeAdapter(hints[name]) for name in parameters.parameters}
        json.dumps(schema)
    except Exception as error:  # a type hint is evaluated, and may raise anything
        raise refusal(first_line(error)) from error
    for parameter in parameters.parameters.values():
        if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
            raise refusal(f"its argument {parameter.name} cannot be given by name")
    if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
        raise refusal("it yields, and a tool must return its result")
    return Tool(function, schema, types, contract)


class Toolbox:
    def __init__(self, tools: Sequence[Tool]) -> None:
        self._tools = {tool.name: tool for tool in tools}
        if twice := [tool.name for tool in tools if self._tools[tool.name] is not tool]:
            raise UserError(f"Two tools are called {twice[0]}, and the model could not tell them apart. Rename one.")
        self.schemas = tuple(tool.schema for tool in tools)
        self.contract = {tool.name: tool.contract for tool in tools}
        self._latest: deque[ToolCall] = deque(maxlen=_WATCHED)
        self._warned: set[str] = set()

    def job(self, call: ToolCall, case: str) -> Job:
        """Its reply is the call with its result."""
        return Call(f"The tool {excerpt(call.name)}", case), partial(self._run, call)

    def watch(self, calls: Iterable[ToolCall]) -> None:
        """Warns once if nearly every call fails, of all tools or of one: a broken tool looks like a clumsy model."""
        self._latest += calls
        for name in ("", *self._tools):
            matching = [call for call in self._latest if name in ("", call.name)]
            failed = [call for call in matching if call.error is not None]
            if (
                len(matching) >= _FEWEST
                and len(failed) >= _NEARLY_ALL * len(matching)
                and not self._warned & {"", name}
            ):
                self._warned.add(name)
                warn(
                    f"Nearly every tool call fails: {len(failed)} of the last {len(matching)}{name and f' to {name}'}, "
                    f"such as with {excerpt(failed[-1].error or '', 200)}. If the tool is at fault, fix it. "
                    "If the model is, teach it the calls with rlvr sft."
                )

    def _run(self, call: ToolCall) -> ToolCall | Awaitable[ToolCall]:
        if not call.name:
            return _failed(call, ValueError(call.error))
        if not (tool := self._tools.get(call.name)):
            return _failed(call, ValueError(f"Tool {call.name[:100]} not found."))
        try:
            result = tool.function(**tool.arguments(call.arguments))
            return _awaited(call, result) if inspect.isawaitable(result) else _answered(call, result)
        except Exception as error:
            return _failed(call, error)


async def _awaited(call: ToolCall, result: Awaitable[Any]) -> ToolCall:
    try:
        return _answered(call, await result)
    except Exception as error:
        return _failed(call, error)


def _answered(call: ToolCall, result: object) -> ToolCall:
    return replace(call, result=_as_text(result), error=None)


def _failed(call: ToolCall, error: Exception) -> ToolCall:
    """In TRL's words. A `UserError` says that the fault is not the model's, and stops the run."""
    if isinstance(error, UserError):
        raise error
    message = _as_text(error) or type(error).__name__
    return replace(call, result=_as_text({"error": message}), error=message)


def _as_text(value: object) -> str:
    return str(value)[:MAX_RESULT_CHARACTERS].encode(errors="replace").decode()
