"""A user's code that catches everything. Each would be paid or penalised falsely if it kept a signal to itself."""

import asyncio
import multiprocessing
import os
import signal
import time
from contextlib import suppress
from pathlib import Path

from tests.environments import Echo


def reward(response, task):
    try:
        first = response[:1]
        digit = first.isdigit()
        return 0.5 + digit
    except:  # noqa: E722
        return 0.0


def signal_once():
    """Counts its calls in the file `calls`, and at the tenth sends the signal that the file `signal` names."""
    with Path("calls").open("a") as file:
        file.write(".")
    if len(Path("calls").read_text()) >= 10:
        with suppress(FileNotFoundError):
            os.kill(os.getpid(), int(Path("signal").rename("sent").read_text()))
            time.sleep(0.2)


def plain(response, task):
    try:
        signal_once()
        return 0.5 + response[:1].isdigit()
    except:  # noqa: E722
        return 0.0


def renaming(response, task):
    try:
        signal_once()
        return 0.5 + response[:1].isdigit()
    except BaseException as error:
        raise ValueError("no score") from error


async def awaited(response, task):
    try:
        signal_once()
        await asyncio.sleep(0)
        return 0.5 + response[:1].isdigit()
    except:  # noqa: E722
        return 0.0


class Game(Echo):
    def step(self, action):
        try:
            signal_once()
            return super().step(action)
        except:  # noqa: E722
            return None


def ends_its_child(response, task):
    """As a checker with a time limit does."""

    def stubborn():
        try:
            ready.set()
            time.sleep(20)
        except:  # noqa: E722
            os._exit(0)

    context = multiprocessing.get_context("fork")
    ready, child = context.Event(), context.Process(target=stubborn)
    child.start()
    ready.wait()
    child.terminate()
    child.join()
    return child.exitcode == -signal.SIGTERM
