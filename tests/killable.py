"""Runs `rlvr train` in a process of its own that signals itself at a chosen line."""

import multiprocessing
import os
import sys
from collections import Counter
from pathlib import Path
from unittest.mock import patch

import torch

from rlvr.cli.main import main

# Forked from a server that has done the imports, a process starts in milliseconds.
CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["tests.preloaded"])


def traced_train(arguments, on_line):
    """Calls on_line(function, how many of its lines have run) before each line of rlvr's own code."""
    lines = Counter()

    def local(frame, event, _):
        if event == "line":
            lines[frame.f_code.co_qualname] += 1
            on_line(frame.f_code.co_qualname, lines[frame.f_code.co_qualname])
        return local

    previous = sys.gettrace()
    sys.settrace(lambda frame, *_: local if frame.f_globals.get("__name__", "").startswith("rlvr.") else None)
    try:
        return main(["train", *arguments]), lines
    finally:
        sys.settrace(previous)


def start(arguments, signals, environment=None):
    """`signals` maps (function, count of its lines) to the signal that arrives then."""
    process = CONTEXT.Process(target=_child, args=(arguments, signals, environment or {}))
    with patch.dict(
        os.environ, PYTHONPATH=str(Path(__file__).parents[1])
    ):  # for the server, which the first one starts
        process.start()
    return process


def exit_code(arguments, signals):
    process = start(arguments, signals)
    process.join()
    return process.exitcode


def _child(arguments, signals, environment):
    os.environ.update(environment)
    torch.set_num_threads(1)
    sys.exit(traced_train(arguments, lambda *moment: moment in signals and os.kill(os.getpid(), signals[moment]))[0])
