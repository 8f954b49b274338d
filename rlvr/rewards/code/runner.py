"""What runs in the sandbox to call a program's functions, or to run it as a script.

The program can rewrite any of this, and gains nothing by it: no expected value is here.
"""

import builtins
import json
import os
import random
import sys
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from types import ModuleType

_COLLECTIONS = (list, tuple, set, frozenset)
_STREAMS = {"/dev/stdin": 0, "/dev/stdout": 1, "/dev/stderr": 2}
# Contest programs start a thread only for its larger stack, and the sandbox allows none.
_NO_THREADS = """
import threading
threading.Thread.start = lambda self: self.run()
threading.Thread.join = threading.stack_size = lambda *args, **kwargs: None
"""


def confine(limits: Mapping[str, int]) -> None:
    import resource

    random.seed(0)
    for name, limit in limits.items():
        resource.setrlimit(getattr(resource, name), (limit, limit))


def new_module(name: str) -> ModuleType:
    module = sys.modules[name] = ModuleType(name)
    vars(module).update(exit=sys.exit, quit=sys.exit)  # Python has them from `site`, which is not loaded
    return module


def failure_of(error: BaseException) -> str:
    failures = {MemoryError: "memory", SystemExit: "exited", SyntaxError: "syntax_error"}
    return next((failure for kind, failure in failures.items() if isinstance(error, kind)), "error")


def encode(value: object) -> object:
    """Plain data as JSON that keeps its types. Any other object, such as one that equals everything, is only named."""
    if value is None or isinstance(value, bool | float | str):
        return value
    if isinstance(value, int):
        return ["int", hex(value)]  # decimal digits are limited, and slow to read
    if isinstance(value, complex):
        return ["complex", [value.real, value.imag]]
    if isinstance(value, bytes | bytearray):
        return ["bytes", value.hex()]
    if isinstance(value, dict):
        return ["dict", [encode(pair) for pair in value.items()]]
    if kind := next((each for each in _COLLECTIONS if isinstance(value, each)), None):
        return [kind.__name__, [encode(each) for each in value]]  # type: ignore[attr-defined]
    return ["object", None]


def attempt(work: Callable[[], object]) -> tuple[str, object]:
    try:
        return "returned", encode(work())
    except BaseException as error:
        return failure_of(error), None


def call(
    limits: Mapping[str, int], reporting: int, source: str, calls: Sequence[tuple[str, list[object], dict[str, object]]]
) -> None:
    confine(limits)
    module = new_module("solution")

    def called(name: str, args: list[object], kwargs: dict[str, object]) -> object:
        return getattr(module, name)(*args, **kwargs)

    with os.fdopen(reporting, "w", buffering=1, encoding="ascii") as results:
        results.write("ready\n")
        loaded = attempt(lambda: exec(source, vars(module)))
        for each in calls:
            results.write(json.dumps(attempt(partial(called, *each)) if loaded[0] == "returned" else loaded) + "\n")
    os._exit(0)  # without whatever the program has left to run at exit


def script(limits: Mapping[str, int], reporting: int, source: str) -> None:
    """It ends as any script does, since some print only at exit."""
    confine(limits)
    os.write(reporting, b"ready\n")
    opening = builtins.open

    def open_file(file: str, *args: object, **kwargs: object) -> object:
        """The sandbox has no /dev."""
        return opening(os.dup(_STREAMS[file]) if file in _STREAMS else file, *args, **kwargs)  # type: ignore[call-overload]

    builtins.open = open_file  # type: ignore[assignment]
    try:
        exec(_NO_THREADS * ("threading" in source), {})
        exec(source, vars(new_module("__main__")))
    except Exception as error:
        os.write(reporting, json.dumps([failure_of(error), None]).encode() + b"\n")
        os._exit(1)
