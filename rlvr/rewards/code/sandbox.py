"""Calls the functions of an untrusted program, and brings back plain data."""

import json
import marshal
import math
import os
import platform
import signal
import subprocess
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from importlib.resources import files
from tempfile import TemporaryDirectory, TemporaryFile
from typing import IO, Any

from rlvr.config.rewards import CodeConfig
from rlvr.errors import RewardError, UserError, excerpt, first_line
from rlvr.rewards.code.jail import OPT_OUT, bubblewrap, interpreter
from rlvr.rewards.code.returned import TooCostly, decode
from rlvr.rewards.code.syscalls import seccomp_filter
from rlvr.rewards.code.watch import end, watch

Call = tuple[str, Sequence[Any], Mapping[str, Any]]  # a function's name, and its arguments
_TRIES = 3
_READY = b"ready\n"
_FAILURES = ("memory", "exited", "syntax_error", "error")
_ENVIRONMENT = {"PYTHONHASHSEED": "0", "PYTHONUTF8": "1"}  # with this seed, a set's order repeats


@dataclass(frozen=True)
class Outcome:
    failure: str | None
    value: Any = None


class _Broken(Exception):
    """The runner failed, and nothing is known of the program."""


class Sandbox:
    def __init__(self, config: CodeConfig) -> None:
        self._config = config
        self._jail = bubblewrap() if config.sandbox == "bubblewrap" else None
        self._runner = files("rlvr.rewards.code").joinpath("runner.py").read_text(encoding="utf-8")
        try:
            self._run("", [])
        except (_Broken, OSError) as error:
            hint = f" Bubblewrap needs user namespaces, which a container or AppArmor may forbid. {OPT_OUT}"
            raise UserError(f"Code tests cannot run here: {first_line(error)}.{hint * bool(self._jail)}") from error

    def call(self, source: str, calls: Sequence[Call], origin: str) -> list[Outcome]:
        """All in one process and in order, under one allowance of time."""
        for tried in range(1, _TRIES + 1):
            try:
                return self._run(source, calls, last=tried == _TRIES)
            except (_Broken, OSError) as error:
                cause = first_line(error)
        raise RewardError(
            f"The code runner failed {_TRIES} times on {origin}: {cause}. Nothing was scored. "
            "Check the machine's load and free memory, then resume."
        )

    def _run(self, source: str, calls: Sequence[Call], last: bool = False) -> list[Outcome]:
        with ExitStack() as stack:
            (printed, printing), (results, reporting) = _pipe(stack), _pipe(stack)
            command = [str(interpreter()), "-S", "-B", "-P", "-c", self._runner, str(reporting.fileno())]
            passed = [reporting.fileno()]
            if self._jail:
                passed.append(_holding(stack, seccomp_filter(platform.machine())).fileno())
                command = [*self._jail, "--seccomp", str(passed[-1]), *command]
            process = subprocess.Popen(
                command,
                stdin=_holding(stack, marshal.dumps((source, list(calls), self._limits))),
                stdout=printing,
                stderr=printing,
                pass_fds=passed,
                cwd="/" if self._jail else stack.enter_context(TemporaryDirectory()),
                env=_ENVIRONMENT,
                start_new_session=True,
            )
            stack.callback(end, process)
            printing.close()
            reporting.close()
            limit, (output, report) = watch(process, [printed.fileno(), results.fileno()], self._config.seconds)
        if limit == "stalled":
            raise _Broken("it was given almost no CPU time")
        if not report.startswith(_READY):
            said = output.decode(errors="replace").strip().rpartition("\n")[2]
            raise _Broken(f"it did not start ({excerpt(said or limit or f'status {process.returncode}', 200)})")
        # Bubblewrap reports a kill as an exit status, which a program can choose too. Then it is the same every time.
        killed = process.returncode == -signal.SIGKILL or (process.returncode == 128 + signal.SIGKILL and not last)
        if killed and limit is None:
            raise _Broken("it was killed from outside")
        lines = [] if limit == "output_limit" else report.split(b"\n")[1:-1][: len(calls)]
        return [*map(_outcome, lines), *[Outcome(limit or "exited")] * (len(calls) - len(lines))]

    @property
    def _limits(self) -> dict[str, int]:
        return {
            "RLIMIT_AS": self._config.memory_mib * 2**20,
            "RLIMIT_CPU": math.ceil(self._config.seconds) + 2,  # in case the watch is held up
            "RLIMIT_NOFILE": 64,
            **dict.fromkeys(("RLIMIT_CORE", "RLIMIT_FSIZE", "RLIMIT_NPROC"), 0),
        }


def _pipe(stack: ExitStack) -> tuple[IO[bytes], IO[bytes]]:
    reading, writing = os.pipe()
    return stack.enter_context(os.fdopen(reading, "rb")), stack.enter_context(os.fdopen(writing, "wb"))


def _holding(stack: ExitStack, content: bytes) -> IO[bytes]:
    file = stack.enter_context(TemporaryFile())  # noqa: SIM115
    file.write(content)
    file.seek(0)
    return file


def _outcome(line: bytes) -> Outcome:
    """The program may have written the line itself, so it is read as data and no more."""
    try:
        status, value = json.loads(line)
        if status in _FAILURES:
            return Outcome(status)
        return Outcome(None, decode(value))
    except TooCostly:
        return Outcome("output_limit")
    except (ValueError, TypeError, KeyError, OverflowError, RecursionError):
        return Outcome("not_plain_data")
