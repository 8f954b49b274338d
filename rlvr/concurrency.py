"""Runs many calls of a user's code at once. Results keep the order of the calls, whichever reply came first."""

import asyncio
import inspect
import os
import threading
import time
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass
from functools import cache
from typing import Any

from rlvr.errors import RewardError
from rlvr.user_code import Call

ASYNC_CALLS = 64  # in flight, unless reward.concurrency is set

Job = tuple[Call, Callable[[], Any]]  # what a message calls it, and the work, which may return an awaitable


@dataclass(frozen=True)
class _Running:
    index: int
    began: float
    holds_thread: bool


@dataclass(frozen=True)
class Dispatcher:
    """By default plain functions run one by one in the caller's own thread, since they may not be thread-safe."""

    concurrency: int | None = None
    timeout: float | None = None  # seconds for each call

    def run(self, jobs: Sequence[Job]) -> list[Any]:
        threads, in_flight = self.concurrency or 1, self.concurrency or ASYNC_CALLS
        results: list[Any] = [None] * len(jobs)
        waiting = deque(range(len(jobs)))
        running: dict[Future[Any], _Running] = {}

        def returned(index: int, began: float, value: Any) -> None:
            if inspect.isawaitable(value):
                future = asyncio.run_coroutine_threadsafe(_awaited(jobs[index][0], value), _loop(os.getpid()))
                running[future] = _Running(index, began, holds_thread=False)
            else:
                results[index] = value

        try:
            while waiting or running:
                if waiting and len(running) < in_flight and sum(job.holds_thread for job in running.values()) < threads:
                    index, now = waiting.popleft(), time.monotonic()
                    call, work = jobs[index]
                    if threads == 1 and self.timeout is None:
                        returned(index, now, call(work))
                    else:
                        running[_in_thread(call, work)] = _Running(index, now, holds_thread=True)
                    continue
                for future in self._first_to_end(running, jobs):
                    job = running.pop(future)
                    returned(job.index, job.began, future.result())
        finally:
            for future in running:
                future.cancel()
        return results

    def _first_to_end(self, running: dict[Future[Any], _Running], jobs: Sequence[Job]) -> list[Future[Any]]:
        oldest = min(running.values(), key=lambda job: job.began)
        left = None if self.timeout is None else max(0.0, oldest.began + self.timeout - time.monotonic())
        if not (done := wait(running, left, FIRST_COMPLETED).done):
            call = jobs[oldest.index][0]
            raise RewardError(
                f"{call.name} gave no answer within reward.timeout={self.timeout:g} seconds on {call.case}. "
                "Fix it or raise the limit, then resume."
            )
        return sorted(done, key=lambda future: running[future].index)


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
