"""Calls `worker.py`. In a process of its own a checker that hangs can be ended, and the order of a set repeats."""

import json
import os
import signal
import subprocess
import sys
import threading
import weakref
from importlib.metadata import version
from pathlib import Path
from typing import Any

from rlvr.errors import UserError, require_extra

RELEASE = "0.1.25"  # the one whose checkers `reward.py` knows


class Failed(Exception):
    """The package raised or crashed."""


class TookTooLong(Failed):
    pass


class Worker:
    """It starts on the first call, and again after a call that ended it."""

    def __init__(self) -> None:
        require_extra("reasoning_gym", "reasoning_gym", "reasoning-gym")
        if (found := version("reasoning-gym")) != RELEASE:
            raise UserError(
                f"reasoning-gym {found} is installed, and rlvr knows which checkers are safe only in {RELEASE}. "
                f"Run: pip install reasoning-gym=={RELEASE}"
            )
        self._process: subprocess.Popen[str] | None = None
        self._lock = threading.Lock()

    def call(self, function: str, *arguments: Any, seconds: float) -> Any:
        """`seconds` are of CPU time, so a busy machine changes no result."""
        request = json.dumps([function, seconds, arguments], default=str) + "\n"
        with self._lock:
            process, self._process = self._process or self._start(), None
            assert process.stdin and process.stdout
            line = ""
            try:
                process.stdin.write(request)
                process.stdin.flush()
                line = process.stdout.readline()
            except BrokenPipeError:
                pass
            finally:  # after an interruption too, or this call's reply would be taken for the next one's
                if line.endswith("\n"):
                    self._process = process
                else:
                    _end(process)
        if process.returncode == -signal.SIGPROF:
            raise TookTooLong(f"it took over {seconds:g} seconds")
        reply = json.loads(line) if line.endswith("\n") else {"error": f"its process ended ({process.returncode})"}
        if "error" in reply:
            raise Failed(reply["error"])
        return reply["result"]

    def _start(self) -> "subprocess.Popen[str]":
        process = subprocess.Popen(
            [sys.executable, "-P", str(Path(__file__).with_name("worker.py"))],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            text=True,
            env={**os.environ, "PYTHONHASHSEED": "0", "OMP_NUM_THREADS": "1", "MPLBACKEND": "agg"},
            start_new_session=True,  # Ctrl-C is for the run, which may still have rollouts to score
        )
        weakref.finalize(self, _end, process)
        return process


def _end(process: "subprocess.Popen[str]") -> None:
    if process.returncode is None:
        process.kill()
        process.communicate()
