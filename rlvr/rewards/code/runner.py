"""What runs first in a sandbox: it sets the limits, and may run the program as a script.

The program can rewrite any of this, and gains nothing by it: no expected value is here.
"""

import builtins
import os
import random
import sys
from collections.abc import Mapping
from types import ModuleType

FAILURES = ("memory", "exited", "syntax_error", "error")  # what `failure_of` gives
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
    sys.set_int_max_str_digits(0)  # the problems are older than this limit, and the one on time does its job
    # A deep recursion through C, as with lru_cache, gets the stack that a contest program asks a thread for.
    resource.setrlimit(resource.RLIMIT_STACK, (resource.getrlimit(resource.RLIMIT_STACK)[1],) * 2)
    for name, limit in limits.items():
        resource.setrlimit(getattr(resource, name), (limit, limit))


def new_module(name: str) -> ModuleType:
    module = sys.modules[name] = ModuleType(name)
    vars(module).update(exit=sys.exit, quit=sys.exit)  # Python has them from `site`, which is not loaded
    return module


def failure_of(error: BaseException) -> str:
    failures = {MemoryError: "memory", SystemExit: "exited", SyntaxError: "syntax_error"}
    return next((failure for kind, failure in failures.items() if isinstance(error, kind)), "error")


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
        os.write(reporting, failure_of(error).encode() + b"\n")
        os._exit(1)
