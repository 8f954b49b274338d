"""Ctrl-C, SIGTERM and SIGHUP end a run at once where that is safe, and otherwise at the next point where it is."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any, Self

from rlvr.distributed import Ranks
from rlvr.errors import Stopped
from rlvr.user_code import AFTER_EACH_CALL


class StopSignals:
    def __init__(self, ranks: Ranks) -> None:
        self._ranks, self._process = ranks, os.getpid()
        self._received: int | None = None
        self._raised: KeyboardInterrupt | None = None
        self._safe = False
        self._previous: dict[int, Any] = {}

    def __enter__(self) -> Self:
        self._token = AFTER_EACH_CALL.set(self._raise_again)
        if threading.current_thread() is threading.main_thread():  # no other thread may set a handler
            numbers = [signal.SIGINT, signal.SIGTERM]
            if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as under nohup
                numbers.append(signal.SIGHUP)
            self._previous = {number: signal.signal(number, self._handle) for number in numbers}
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)
        AFTER_EACH_CALL.reset(self._token)

    @contextmanager
    def safe(self) -> Iterator[None]:
        """Around work that changes neither the weights nor the logs. If a signal comes, its result is never used.

        The signal may have been caught by a user's `except:`, or have killed a process that a reward had started.
        """
        self._safe = self._ranks.size == 1  # several must all stop at the same point
        try:
            self.check()
            yield
        finally:
            self._safe = False
            self._raise_again()
        self.check()

    def check(self) -> None:
        if received := max(self._ranks.gather(lambda: self._received or 0)):
            raise Stopped(received)

    def _raise_again(self) -> None:
        if self._raised:
            raise self._raised

    def _handle(self, number: int, frame: FrameType | None) -> None:
        if os.getpid() != self._process:  # a user's code has forked, and means to end its child
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)
        # Only a second Ctrl-C insists. Schedulers repeat their SIGTERM, and have SIGKILL for that.
        insists, self._received = self._received == number == signal.SIGINT, number
        if insists or self._safe:
            self._safe, self._raised = False, KeyboardInterrupt() if insists else Stopped(number)
            raise self._raised


@contextmanager
def interruptible() -> Iterator[None]:
    """Around work that has nothing to save."""
    with StopSignals(Ranks()) as signals, signals.safe():
        yield
