"""What a person sees: lines, with a progress bar under them in a terminal or a notebook."""

import errno
import os
import re
import shutil
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Self, TextIO

from rich.console import Console
from rich.text import Text
from tqdm import tqdm

_CONTROL = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def printable(text: str) -> str:
    """Control characters spelt out, so that data and model text cannot steer the terminal."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)


def encodable(text: str, stream: TextIO) -> str:
    """Characters that the stream's encoding lacks are spelt out too."""
    encoding = getattr(stream, "encoding", None) or "utf-8"
    return text.encode(encoding, "backslashreplace").decode(encoding)


def say(text: str) -> None:
    _write(printable(text) + "\n", sys.stdout)


def warn(text: str) -> None:
    console = Console(stderr=True, soft_wrap=True, force_jupyter=False)
    with console.capture() as styled:
        console.print(Text(f"warning: {printable(text)}", style="bold yellow"))
    _write(styled.get(), sys.stderr)


def _write(text: str, stream: TextIO) -> None:
    with _even_if_closed(stream), _Bar.external_write_mode(stream):
        print(encodable(text, stream), end="", file=stream, flush=True)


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


class _Bar(tqdm):  # type: ignore[misc]
    """A bar of plain text, which a notebook shows with no widget. Piped output gets none."""

    monitor_interval = 0  # or tqdm would leave a thread behind

    def __init__(self, unit: str, done: int, total: int) -> None:
        in_notebook = type(sys.stdout).__module__.startswith(("ipykernel", "google.colab"))
        self._first, self._began = done, time.monotonic()
        width, height = shutil.get_terminal_size()
        super().__init__(
            initial=done,
            total=total,
            unit=unit,
            file=sys.stdout,
            ncols=width - 1,
            nrows=height,
            miniters=1,
            leave=False,
            disable=not (in_notebook or sys.stdout.isatty()),
        )

    def reach(self, done: int) -> None:
        self.update(done - self.n)

    def time_left(self, done: int) -> str:
        elapsed = time.monotonic() - self._began
        return self.format_meter(done, self.total, elapsed, initial=self._first, bar_format="{remaining} left")


class RolloutProgress:
    """Where there is no bar, a line now and then shows that a long evaluation is alive."""

    def __init__(self, total: int) -> None:
        self._total, self._bar, self._shown = total, _Bar("rollout", 0, total), time.monotonic()

    def show(self, done: int) -> None:
        self._bar.reach(done)
        if done >= self._total:
            self._bar.close()
        elif done and self._bar.disable and time.monotonic() > self._shown + 20:
            self._shown = time.monotonic()
            # Rollouts run side by side, so the first few to end say little of the rest.
            left = f" | {self._bar.time_left(done)}" if done >= self._total / 4 else ""
            say(f"{done}/{self._total} rollouts{left}")


class StepProgress:
    def __init__(self, done: int, total: int) -> None:
        self._total, self._bar = total, _Bar("step", done, total)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._bar.close()

    def show(self, step: int, text: str) -> None:
        self._bar.reach(step)
        say(f"step {step}/{self._total} | {text} | {self._bar.time_left(step)}")
