"""The program's end of the wire: it does what the tests ask of the program's objects.

The program can rewrite any of this, and gains nothing by it: no test, expected value or verdict is here.
"""

import builtins
import copy
import io
import operator
import os
import sys
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from types import ModuleType
from typing import Any

from rlvr.rewards.code.runner import confine, failure_of, new_module
from rlvr.rewards.code.wire import Wire, described, fields_of

# LeetCode imports these for every solution.
_LEETCODE = """
from typing import *
from bisect import *
from collections import *
from heapq import *
from itertools import *
from functools import cache, cmp_to_key, lru_cache, reduce
from math import ceil, comb, factorial, floor, gcd, inf, isqrt, log, log2, sqrt
import bisect, collections, functools, heapq, itertools, math, random, re, string, sys
"""


class _Classes(dict[str, Any]):
    """The program's classes, or for one that only the tests define, an empty class of that name."""

    def __init__(self, module: ModuleType) -> None:
        self._module = module

    def get(self, name: str, default: Any = None) -> Any:
        return vars(self._module).get(name, default)

    def __missing__(self, name: str) -> type:
        return self.setdefault(name, self.get(name) or type(name, (), {}))


class _Server(Wire):
    def __init__(self, pipes: tuple[int, int], module: ModuleType, copied: Collection[str]) -> None:
        super().__init__("p", os.fdopen(pipes[0], "rb"), os.fdopen(pipes[1], "wb"), _Classes(module))
        self._module, self._copied = module, copied
        self._printed = sys.stdout = io.StringIO()

    def is_copied(self, kind: type) -> bool:
        return kind.__name__ in self._copied

    def stand_in(self, handle: str, is_generator: bool) -> object:
        def callback(*args: object, **kwargs: object) -> Any:
            return self._ask("call", stand_in, args, tuple(kwargs.items()))

        def items() -> Any:
            with suppress(StopIteration):
                while True:
                    yield self._ask("next", stand_in)

        stand_in = items() if is_generator else callback
        return stand_in

    def serve(self) -> tuple[Any, ...]:
        """Until the tests answer a question of ours, or have ended."""
        while (message := self.receive())[0] not in ("returned", "raised"):
            try:
                self.tell("returned", self._operation(message[0])(*message[1:]))
            except BaseException as error:
                ordinary = isinstance(error, Exception) and failure_of(error) != "memory"
                self.tell(*("raised", *described(error)) if ordinary else ("failed", failure_of(error)))  # type: ignore[arg-type]
        return message

    def tell(self, *message: object) -> None:
        printed = self._printed.getvalue()
        self._printed.truncate(self._printed.seek(0))
        self.send((printed, *message), self.shared.values())

    def _ask(self, *question: object) -> Any:
        self.tell(*question)
        verb, *reply = self.serve()
        if verb == "raised":
            raise self.rebuilt(*reply)
        return reply[0]

    def _operation(self, name: str) -> Callable[..., Any]:
        operations: Mapping[str, Callable[..., Any]] = {
            "load": self._load,
            "find": self._find,
            "call": self._call,
            "fields": _state,
            "next": lambda items, sent=None: next(items) if sent is None else items.send(sent),
            "copy": copy.copy,
            "deepcopy": copy.deepcopy,
        }
        return operations.get(name) or getattr(builtins, name, None) or getattr(operator, name)

    def _load(self, *sources: str) -> None:
        if "class Solution" in sources[-1]:
            exec(_LEETCODE, vars(self._module))
        for source in sources:
            exec(source, vars(self._module))

    def _find(self, name: str) -> object:
        """LeetCode's functions are methods of a class, and an import or a helper may have the same name."""
        names = vars(self._module)
        if hasattr(names.get("Solution"), name):
            return lambda *args, **kwargs: getattr(names["Solution"](), name)(*args, **kwargs)
        return getattr(self._module, name)

    def _call(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: tuple[tuple[str, Any], ...]) -> Any:
        value = function(*args, **dict(kwargs))
        if type(value) is function and not isinstance(value, tuple):  # a copy of a list's subclass would lose methods
            self.hold(value)
        return value


def _state(value: Any) -> tuple[Any, ...]:
    items = value.items() if isinstance(value, dict) else value if isinstance(value, list | set) else ()
    return type(value).__qualname__, tuple(sorted(fields_of(value).items())), tuple(items)


def main(limits: Mapping[str, int], pipes: tuple[int, int], copied: Collection[str]) -> None:
    confine(limits)
    server = _Server(pipes, new_module("solution"), copied)
    server.tell("ready")
    with suppress(EOFError):
        server.serve()
    os._exit(0)  # without whatever the program has left to run at exit
