"""Follows one running program to its end, or to a limit, and leaves no process behind."""

import os
import selectors
import signal
import time
from collections.abc import Sequence
from contextlib import suppress
from subprocess import Popen, TimeoutExpired

import psutil

MAX_OUTPUT_BYTES = 2**22  # of all its pipes together
TESTS_TIMEOUT = "tests_timeout"
_TICK = 0.05
_BUSY = (psutil.STATUS_RUNNING, psutil.STATUS_DISK_SLEEP)


def watch(
    process: Popen[bytes], pipes: Sequence[int], seconds: float, tests: tuple[Popen[bytes], float] | None = None
) -> tuple[str | None, list[bytes]]:
    """The limit that it reached, if any, and what each pipe carried.

    A program may compute for `seconds` and wait for as long again. Time spent queueing for a busy CPU is not its fault
    and does not count; after far too much of that, it has "stalled". Nor does time spent waiting for the process of
    its `tests`, which has seconds of its own.
    """
    received = {pipe: bytearray() for pipe in pipes}
    began = looked = time.monotonic()
    limit, waited = None, 0.0
    with selectors.DefaultSelector() as selector:
        for pipe in pipes:
            selector.register(pipe, selectors.EVENT_READ)
        while limit is None and _advance([process, *(tests or ())[:1]], selector, received):
            if sum(map(len, received.values())) > MAX_OUTPUT_BYTES:
                limit = "output_limit"
            elif (now := time.monotonic()) >= looked + _TICK:
                used, busy = _usage(process)
                # If we were held up ourselves, one look says little about all that time.
                looked, idle = now, 0 if busy else min(now - looked, 2 * _TICK)
                if tests:
                    computed, testing = _usage(tests[0])
                    limit, idle = TESTS_TIMEOUT if computed > tests[1] else None, 0 if testing else idle
                if max(used, waited := waited + idle) > seconds:
                    limit = "timeout"
                elif now > began + 120 + 100 * seconds:
                    limit = "stalled"
    return limit, [bytes(output) for output in received.values()]


def end(process: Popen[bytes]) -> None:
    """Its children first, so that bubblewrap reaps them."""
    if process.poll() is None:
        for child in _family(process)[1:]:
            with suppress(psutil.NoSuchProcess):
                child.kill()
        with suppress(TimeoutExpired):
            process.wait(1)
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()


def _advance(
    processes: Sequence[Popen[bytes]], selector: selectors.BaseSelector, received: dict[int, bytearray]
) -> bool:
    """Waits a tick at most. Returns whether there may be more to come."""
    alive = [process for process in processes if process.poll() is None]
    if not selector.get_map():
        with suppress(TimeoutExpired):
            for process in alive:
                process.wait(_TICK)
        return any(process.returncode is None for process in alive)
    for key, _ in (events := selector.select(_TICK)):
        received[key.fd] += (chunk := os.read(key.fd, 2**16))
        if not chunk:
            selector.unregister(key.fd)
    return bool(alive or events)


def _usage(process: Popen[bytes]) -> tuple[float, bool]:
    """CPU seconds so far, and whether it wants the CPU now."""
    with suppress(psutil.NoSuchProcess):
        family = _family(process)
        return sum(sum(process.cpu_times()[:2]) for process in family), any(
            process.status() in _BUSY for process in family
        )
    return 0.0, True


def _family(process: Popen[bytes]) -> list[psutil.Process]:
    with suppress(psutil.NoSuchProcess):
        parent = psutil.Process(process.pid)
        return [parent, *parent.children(recursive=True)]
    return []
