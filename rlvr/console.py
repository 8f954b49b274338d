"""The terminal: a progress bar under the log when someone is watching, plain lines when piped."""

import errno
import os
import re
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Self, TextIO

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from rich.text import Text

_CONTROL = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def printable(text: str) -> str:
    """Control characters spelt out, so that data and model text cannot steer the terminal."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)


def say(text: str) -> None:
    with _even_if_closed(sys.stdout):
        print(printable(text), flush=True)


def warn(text: str) -> None:
    console = Console(stderr=True, soft_wrap=True)
    with console.capture() as styled:
        console.print(Text(f"warning: {printable(text)}", style="bold yellow"))
    with _even_if_closed(sys.stderr):
        print(styled.get(), end="", file=sys.stderr, flush=True)


def discard(stream: TextIO) -> None:
    """Once its reader has gone: later writes, and Python's last flush at exit, must not fail too."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


@contextmanager
def _even_if_closed(stream: TextIO) -> Iterator[None]:
    """Ctrl-C also ends a `| tee`, and a lost connection its terminal. Neither may keep a run from being saved."""
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.EPIPE, errno.EIO):
            raise
        discard(stream)


class _Countdown:
    def __init__(self, done: int, total: int) -> None:
        self._first, self._total, self._began = done, total, time.monotonic()

    def left(self, done: int) -> str:
        pace = (time.monotonic() - self._began) / (done - self._first)
        return f"{timedelta(seconds=round(pace * (self._total - done)))} left"


class RolloutProgress:
    """A line now and then, so that a long evaluation is seen to be alive."""

    def __init__(self, total: int) -> None:
        self._total, self._countdown, self._shown = total, _Countdown(0, total), time.monotonic()

    def show(self, done: int) -> None:
        if 0 < done < self._total and time.monotonic() > self._shown + 20:
            self._shown = time.monotonic()
            # Rollouts run side by side, so the first few to end say little of the rest.
            left = f" | {self._countdown.left(done)}" if done >= self._total / 4 else ""
            say(f"{done}/{self._total} rollouts{left}")


class StepProgress:
    def __init__(self, done: int, total: int) -> None:
        self._total, self._countdown = total, _Countdown(done, total)
        columns = TextColumn("step"), MofNCompleteColumn(), BarColumn(), TimeElapsedColumn()
        self._bar = Progress(
            *columns,
            TextColumn("{task.description}"),
            console=Console(),
            refresh_per_second=1,
            transient=True,
            disable=not sys.stdout.isatty(),
        )
        self._task = self._bar.add_task("", total=total, completed=done)

    def __enter__(self) -> Self:
        self._bar.__enter__()
        return self

    def __exit__(self, *_: object) -> None:
        self._bar.__exit__(None, None, None)

    def show(self, step: int, text: str) -> None:
        left = self._countdown.left(step)
        self._bar.update(self._task, completed=step, description=left)
        say(f"step {step}/{self._total} | {text} | {left}")
