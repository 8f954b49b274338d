"""Ctrl-C and SIGTERM end a run at once where that is safe, and otherwise at the next point where it is."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any, Self

from rlvr.distributed import Ranks
from rlvr.errors import Stopped


class StopSignals:
    def __init__(self, ranks: Ranks) -> None:
        self._ranks = ranks
        self._received: int | None = None
        self._safe = self._raised = False
        self._previous: dict[signal.Signals, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():  # no other thread may set a handler
            numbers = [signal.SIGINT, signal.SIGTERM]
            if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as under nohup
                numbers.append(signal.SIGHUP)
            self._previous = {each: signal.signal(each, self._handle) for each in numbers}
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)

    @contextmanager
    def safe(self) -> Iterator[None]:
        """Around work that changes neither the weights nor the logs, and so can be abandoned."""
        self._safe = self._ranks.size == 1  # several must all stop at the same point
        try:
            self.check()
            yield
        finally:
            self._safe = False
        if self._raised and self._received:  # a user's `except:` has swallowed it, and what it returned is not trusted
            raise Stopped(self._received)

    def check(self) -> None:
        if received := max(self._ranks.gather(lambda: self._received or 0)):
            raise Stopped(received)

    def _handle(self, number: int, frame: FrameType | None) -> None:
        # Only a second Ctrl-C insists. Schedulers repeat their SIGTERM, and have SIGKILL for that.
        if self._received == number == signal.SIGINT:
            raise KeyboardInterrupt
        self._received = number
        if self._safe:
            self._safe, self._raised = False, True
            raise Stopped(number)
