"""What runs in the sandbox, as `python -c SOURCE DESCRIPTOR`. It calls the program, and reports what came back.

The program can rewrite any of this, and gains nothing by it: no expected value is here.
"""

import json
import marshal
import os
import random
import sys
from collections.abc import Callable
from functools import partial
from types import ModuleType

_COLLECTIONS = (list, tuple, set, frozenset)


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
    except MemoryError:
        return "memory", None
    except SystemExit:
        return "exited", None
    except SyntaxError:
        return "syntax_error", None
    except BaseException:
        return "error", None


def main() -> None:
    import resource

    source, calls, limits = marshal.loads(sys.stdin.buffer.read())
    os.close(0)
    module = sys.modules["solution"] = ModuleType("solution")
    random.seed(0)
    for name, limit in limits.items():
        resource.setrlimit(getattr(resource, name), (limit, limit))

    def call(name: str, args: list[object], kwargs: dict[str, object]) -> object:
        return getattr(module, name)(*args, **kwargs)

    with os.fdopen(int(sys.argv[1]), "w", buffering=1, encoding="ascii") as results:
        results.write("ready\n")
        loaded = attempt(lambda: exec(source, vars(module)))
        for each in calls:
            results.write(json.dumps(attempt(partial(call, *each)) if loaded[0] == "returned" else loaded) + "\n")
    os._exit(0)  # without whatever the program has left to run at exit


if __name__ == "__main__":
    main()
