"""Runs many calls of a user's code at once, while the caller gets on with other work or waits for them."""

import asyncio
import inspect
import os
import threading
import time
from collections import deque
from collections.abc import Awaitable, Callable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

from rlvr.errors import RewardError
from rlvr.user_code import Call

ASYNC_CALLS = 64  # in flight, unless reward.concurrency is set

Job = tuple[Call, Callable[[], Any]]  # what a message calls it, and the work, which may return an awaitable
Then = Callable[[Any], object]  # is handed the reply


@dataclass(frozen=True)
class _Running:
    call: Call
    then: Then
    began: float
    holds_thread: bool


class Dispatcher:
    """A run has one, so its limits hold for rewards, environments and tools together.

    By default plain functions run one by one in the caller's own thread, since they may not be thread-safe. Replies
    are always handed on in that thread, and a failure is raised there.
    """

    def __init__(self, concurrency: int | None = None, timeout: float | None = None) -> None:
        """`timeout` is the seconds for each call."""
        self.threads, self._in_flight, self._timeout = concurrency or 1, concurrency or ASYNC_CALLS, timeout
        self._waiting: deque[tuple[Job, Then]] = deque()
        self._running: dict[Future[Any], _Running] = {}  # the oldest first

    def submit(self, job: Job, then: Then) -> None:
        self._waiting.append((job, then))

    def advance(self) -> None:
        """Hands on the replies that have come, and starts the calls that there is room for."""
        while True:
            if ended := next((future for future in self._running if future.done()), None):
                job = self._running.pop(ended)
                self._returned(job.call, job.then, ended.result())
            elif self._has_room():
                self._start(*self._waiting.popleft())
            else:
                break
        if self._seconds_left() == 0:
            call = next(iter(self._running.values())).call
            raise RewardError(
                f"{call.name} gave no answer within reward.timeout={self._timeout:g} seconds on {call.case}. "
                "Fix it or raise the limit, then resume."
            )

    def wait(self, until: Callable[[], bool] = lambda: False) -> None:
        """At most until every call has ended."""
        self.advance()
        while self._running and not until():
            wait(self._running, self._seconds_left(), FIRST_COMPLETED)
            self.advance()

    def run(self, jobs: Sequence[Job]) -> list[Any]:
        """The replies, in the order of the jobs. These go ahead of the calls that nobody is waiting for yet."""
        replies: dict[int, Any] = {}
        self._waiting.extendleft((jobs[at], partial(replies.__setitem__, at)) for at in reversed(range(len(jobs))))
        with self.dropped_on_failure():
            self.wait(lambda: len(replies) == len(jobs))
        return [replies[at] for at in range(len(jobs))]

    @contextmanager
    def dropped_on_failure(self) -> Iterator[None]:
        """After an exception or a signal no further call is made, and no reply is used."""
        try:
            yield
        except BaseException:
            for future in self._running:
                future.cancel()
            self._running.clear()
            self._waiting.clear()
            raise

    def _has_room(self) -> bool:
        if not self._waiting or len(self._running) >= self._in_flight:
            return False
        return sum(job.holds_thread for job in self._running.values()) < self.threads

    def _start(self, job: Job, then: Then) -> None:
        call, work = job
        if self.threads == 1 and self._timeout is None:
            self._returned(call, then, call(work))
        else:
            self._running[_in_thread(call, work)] = _Running(call, then, time.monotonic(), holds_thread=True)

    def _returned(self, call: Call, then: Then, value: Any) -> None:
        if inspect.isawaitable(value):
            future = asyncio.run_coroutine_threadsafe(_awaited(call, value), _loop(os.getpid()))
            self._running[future] = _Running(call, then, time.monotonic(), holds_thread=False)
        else:
            then(value)

    def _seconds_left(self) -> float | None:
        if self._timeout is None or not self._running:
            return None
        return max(0.0, next(iter(self._running.values())).began + self._timeout - time.monotonic())


def is_async(function: Callable[..., Any]) -> bool:
    """As far as can be told without calling it."""
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)


async def _awaited(call: Call, awaitable: Awaitable[Any]) -> Any:
    with call.explained():
        return await awaitable


def _in_thread(call: Call, work: Callable[[], Any]) -> Future[Any]:
    """A daemon, unlike a pool's threads: Python waits for those at exit, and a call that timed out may never end."""
    future: Future[Any] = Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(call(work))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


@cache
def _loop(process: int) -> asyncio.AbstractEventLoop:
    """In a thread of its own, as a notebook's thread is running another. It lasts, as clients bind to their first."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="rlvr-async", daemon=True).start()
    return loop
