"""Runs an untrusted program: as a script, or beside its tests. Only data comes back."""

import json
import marshal
import math
import os
import platform
import signal
import subprocess
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import cache, partial
from importlib.resources import files
from tempfile import TemporaryDirectory, TemporaryFile
from types import CodeType
from typing import IO, Any, TypeVar

from rlvr.config.rewards import CodeConfig
from rlvr.errors import RewardError, UserError, excerpt, first_line
from rlvr.rewards.code.jail import OPT_OUT, bubblewrap, interpreter
from rlvr.rewards.code.runner import FAILURES
from rlvr.rewards.code.scripts import Script
from rlvr.rewards.code.syscalls import seccomp_filter
from rlvr.rewards.code.watch import TESTS_TIMEOUT, end, watch

T = TypeVar("T")
TESTS_ALLOWANCE = 5  # the tests' process has this many times the program's seconds
_TRIES = 3
_READY = b"ready\n"
_ENVIRONMENT = {"PYTHONHASHSEED": "0", "PYTHONUTF8": "1"}  # with this seed, a set's order repeats
# A sandbox cannot see rlvr's files, so the modules that it needs are handed to it.
_START = """
import marshal, sys
with open(int(sys.argv.pop()), "rb") as file:
    modules, function, arguments = marshal.loads(file.read())
for name, code in modules:
    module = sys.modules[name] = type(sys)(name)
    exec(code, vars(module))
getattr(module, function)(*arguments)
"""


class _Broken(Exception):
    """The runner failed, and nothing is known of the program."""


class Sandbox:
    def __init__(self, config: CodeConfig) -> None:
        self._config = config
        self._jail = bubblewrap() if config.sandbox == "bubblewrap" else None
        try:
            self._run("", "", last=False)
        except (_Broken, OSError) as error:
            hint = f" Bubblewrap needs user namespaces, which a container or AppArmor may forbid. {OPT_OUT}"
            raise UserError(f"Code tests cannot run here: {first_line(error)}.{hint * bool(self._jail)}") from error

    def run(self, source: str, given: str, origin: str) -> tuple[str | None, str]:
        """As a script that reads `given`. Returns its failure, or None and what it prints."""
        return _tried(partial(self._run, source, given), origin)

    def test(self, source: str, script: Script, classes: Sequence[str], origin: str) -> tuple[list[list[Any]], str]:
        """The lines of `tester.py`'s report, and the failure of the steps that it does not reach."""
        return _tried(partial(self._test, source, script, classes), origin)

    def _run(self, source: str, given: str, last: bool) -> tuple[str | None, str]:
        with ExitStack() as stack:
            (printed, printing), (logged, logging), (results, reporting) = (_pipe(stack) for _ in range(3))
            stdin, arguments = _holding(stack, given.encode(errors="replace")), (reporting.fileno(), source)
            process = self._start(stack, ["runner"], "script", arguments, [reporting], logging, stdin, printing)
            printing.close()
            logging.close()
            pipes = [pipe.fileno() for pipe in (printed, logged, results)]
            limit, (output, log, report) = watch(process, pipes, self._config.seconds)
        lines = _checked(report, log, limit, [process], last)
        if limit or process.returncode:
            # The program may have written the line itself.
            return limit or next((failure for failure in FAILURES if failure.encode() in lines), "exited"), ""
        return None, output.decode(errors="replace")

    def _test(self, source: str, script: Script, classes: Sequence[str], last: bool) -> tuple[list[list[Any]], str]:
        """Two sandboxes, joined by a pipe each way. The program's has no test, and no way to the report."""
        with ExitStack() as stack:
            (printed, printing), (results, reporting), (asked, asking), (told, telling) = (
                _pipe(stack) for _ in range(4)
            )
            arguments: tuple[Any, ...] = (asked.fileno(), telling.fileno()), script.classes
            program = self._start(stack, ["runner", "wire", "served"], "main", arguments, [asked, telling], printing)
            sources, names = [script.starter, script.prelude, source], {name: name in classes for name in script.names}
            arguments = (told.fileno(), asking.fileno()), reporting.fileno(), sources, names, script.code
            modules, pipes = ["runner", "comparison", "wire", "remote", "tester"], [told, asking, reporting]
            tests = self._start(stack, modules, "main", arguments, pipes, printing, share=TESTS_ALLOWANCE)
            printing.close()
            seconds = self._config.seconds
            watched = [printed.fileno(), results.fileno()], seconds, (tests, TESTS_ALLOWANCE * seconds)
            limit, (output, report) = watch(program, *watched)
        lines = _checked(report, output, limit, [program, tests], last)
        return list(map(json.loads, lines)), limit or TESTS_TIMEOUT

    def _start(
        self,
        stack: ExitStack,
        modules: Sequence[str],
        function: str,
        arguments: tuple[Any, ...],
        pipes: Sequence[IO[bytes]],
        stderr: IO[bytes],
        stdin: IO[bytes] | None = None,
        stdout: IO[bytes] | None = None,
        share: int = 1,
    ) -> "subprocess.Popen[bytes]":
        """Calls a function of the last module. `pipes` become the new process's alone."""
        limits = {
            "RLIMIT_AS": self._config.memory_mib * 2**20,
            "RLIMIT_CPU": math.ceil(share * self._config.seconds) + 2,  # in case the watch is held up
            "RLIMIT_NOFILE": 64,
            **dict.fromkeys(("RLIMIT_CORE", "RLIMIT_FSIZE", "RLIMIT_NPROC"), 0),
        }
        work = _holding(stack, marshal.dumps((list(map(_module, modules)), function, (limits, *arguments))))
        command, passed = [str(interpreter()), "-S", "-B", "-P", "-c", _START, str(work.fileno())], [*pipes, work]
        if self._jail:
            passed.append(_holding(stack, seccomp_filter(platform.machine())))
            command = [*self._jail, "--seccomp", str(passed[-1].fileno()), *command]
        process = subprocess.Popen(
            command,
            stdin=stdin or subprocess.DEVNULL,
            stdout=stdout or stderr,
            stderr=stderr,
            pass_fds=[file.fileno() for file in passed],
            cwd="/" if self._jail else stack.enter_context(TemporaryDirectory()),
            env=_ENVIRONMENT,
            start_new_session=True,
        )
        stack.callback(end, process)
        for file in passed:
            file.close()
        return process


def _tried(work: Callable[[bool], T], origin: str) -> T:
    for tried in range(1, _TRIES + 1):
        try:
            return work(tried == _TRIES)
        except (_Broken, OSError) as error:
            cause = first_line(error)
    raise RewardError(
        f"The code runner failed {_TRIES} times on {origin}: {cause}. Nothing was scored. "
        "Check the machine's load and free memory, then resume."
    )


def _checked(
    report: bytes, output: bytes, limit: str | None, processes: Sequence["subprocess.Popen[bytes]"], last: bool
) -> list[bytes]:
    """The report's lines, unless the runner has failed."""
    if limit == "stalled":
        raise _Broken("it was given almost no CPU time")
    if not report.startswith(_READY):
        said = output.decode(errors="replace").strip().rpartition("\n")[2]
        raise _Broken(f"it did not start ({excerpt(said or limit or f'status {processes[0].returncode}', 200)})")
    # Bubblewrap reports a kill as an exit status, which a program can choose too. Then it is the same every time.
    kills = {-signal.SIGKILL, *[128 + signal.SIGKILL] * (not last)}
    if limit is None and any(process.returncode in kills for process in processes):
        raise _Broken("it was killed from outside")
    return [] if limit == "output_limit" else report.split(b"\n")[1:-1]


@cache
def _module(name: str) -> tuple[str, CodeType]:
    source = files(__package__).joinpath(f"{name}.py").read_text(encoding="utf-8")
    return f"{__package__}.{name}", compile(source, name, "exec", optimize=0)


def _pipe(stack: ExitStack) -> tuple[IO[bytes], IO[bytes]]:
    reading, writing = os.pipe()
    return stack.enter_context(os.fdopen(reading, "rb")), stack.enter_context(os.fdopen(writing, "wb"))


def _holding(stack: ExitStack, content: bytes) -> IO[bytes]:
    file = stack.enter_context(TemporaryFile())  # noqa: SIM115
    file.write(content)
    file.seek(0)
    return file
