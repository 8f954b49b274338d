"""Runs `rlvr train` in a process of its own that signals itself at a chosen line."""

import multiprocessing
import os
import signal
import sys
from collections import Counter
from pathlib import Path
from unittest.mock import patch

import torch

from rlvr.cli.main import main

# Forked from a server that has done the imports, a process starts in milliseconds.
CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["tests.preloaded"])
TRACED = ("rlvr.", "tests.runs.catching")


def traced_train(arguments, on_line):
    """Calls on_line(function, how many of its lines have run) before each line of rlvr's code and of `catching`."""
    lines = Counter()

    def local(frame, event, _):
        if event == "line":
            lines[frame.f_code.co_qualname] += 1
            on_line(frame.f_code.co_qualname, lines[frame.f_code.co_qualname])
        return local

    previous = sys.gettrace()
    sys.settrace(lambda frame, *_: local if frame.f_globals.get("__name__", "").startswith(TRACED) else None)
    try:
        return main(["train", *arguments]), lines
    finally:
        sys.settrace(previous)


def start(arguments, signals, environment=None, report=None):
    """`signals` maps (function, count of its lines) to the signal that arrives then."""
    process = CONTEXT.Process(target=_child, args=(arguments, signals, environment or {}, report))
    with patch.dict(
        os.environ, PYTHONPATH=str(Path(__file__).parents[1])
    ):  # for the server, which the first one starts
        process.start()
    return process


def exit_code(arguments, signals):
    process = start(arguments, signals)
    process.join()
    return process.exitcode


def lines_run(arguments):
    """How many lines of each function an unbroken run passes, in such a process."""
    ours, theirs = CONTEXT.Pipe()
    process = start(arguments, {}, report=theirs)
    theirs.close()
    lines = ours.recv()
    process.join()
    assert process.exitcode == 0
    return lines


def _child(arguments, signals, environment, report):
    os.environ.update(environment)
    torch.set_num_threads(1)
    signal.signal(signal.SIGHUP, signal.SIG_DFL)  # nohup and background jobs pass these on as ignored
    signal.signal(signal.SIGINT, signal.default_int_handler)
    if "ERRORS" in environment:
        sys.stderr = Path(environment["ERRORS"]).open("a")  # noqa: SIM115
    status, lines = traced_train(arguments, lambda *moment: moment in signals and os.kill(os.getpid(), signals[moment]))
    if report:
        report.send(lines)
    sys.exit(status)
