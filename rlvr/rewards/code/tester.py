"""The process that runs a row's test code, in a sandbox of its own. Only it can write the report."""

import builtins
import io
import json
import os
import random
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from copy import copy
from typing import Any

from rlvr.rewards.code.comparison import same_value
from rlvr.rewards.code.remote import Client, Lost, Remote
from rlvr.rewards.code.runner import confine, new_module
from rlvr.rewards.code.wire import items_of


class _Counting(Client):
    """It reports when the tests first use the program, for what goes wrong before that is not the program's doing."""

    def __init__(self, pipes: tuple[int, int], classes: dict[str, type], report: Callable[..., None]) -> None:
        super().__init__(pipes, classes)
        self._report, self._used = report, False
        self._before: dict[int, tuple[object, tuple[Any, ...]]] | None = None  # what a guarded call has changed

    def guarded(self, function: Callable[..., Any], strict: bool) -> Callable[..., Any]:
        """Its changes to its arguments are undone, and a copy keeps its value. If `strict`, it may make none."""

        def call(*args: object, **kwargs: object) -> Any:
            outer, self._before = self._before, {}
            try:
                value = function(*args, **kwargs)
                assert not (strict and self._before)
                return self._detached(value) if self._before else value
            finally:
                changed, self._before = self._before, outer
                for argument, items in changed.values():
                    self._fill(argument, items)
                self._kept.clear()

        return call

    def changing(self, value: object) -> None:
        if self._before is not None:
            self._before.setdefault(id(value), (value, items_of(value)))

    def _detached(self, value: object) -> object:
        originals = [*self.shared.values(), *(changed for changed, _ in (self._before or {}).values())]
        copies = {id(original): copy(original) for original in originals}

        def swapped(item: Any) -> Any:
            if isinstance(item, tuple):
                return tuple.__new__(type(item), map(swapped, item))
            return copies.get(id(item), item)

        for original in originals:
            self._fill(copies[id(original)], swapped(items_of(original)))
        return swapped(value)

    def use(self) -> None:
        if not self._used:
            self._used = True
            self._report("used")

    def ask(self, operation: str, *operands: Any) -> Any:
        if operation not in ("load", "find"):
            self.use()
        return super().ask(operation, *operands)


def json_case(function: Callable[..., Any], case: str) -> None:
    """JSON has no tuples, and only text for keys."""
    args, kwargs, tolerance, *accepted = json.loads(case)
    value = function(*args, **kwargs)
    try:
        value = json.loads(json.dumps(value))
    except (TypeError, ValueError):
        raise AssertionError from None
    assert any(same_value(value, right, tolerance) for right in accepted)


def run_method(kind: type, name: str) -> None:
    """As pytest would."""
    instance = kind()
    for step in ("setup_class", "setup_method", "setup", name, "teardown_method", "teardown", "teardown_class"):
        if method := getattr(kind if step.endswith("_class") and step != name else instance, step, None):
            takes_one = step != name and method.__code__.co_argcount > hasattr(method, "__self__")
            method(*[kind if step.endswith("_class") else getattr(instance, name)] * takes_one)


def _outcome(wire: _Counting, work: Callable[[], object]) -> tuple[Any, ...]:
    """A test's failure, or None. For an exception of the tests' own, also what it was and where."""
    wire.failure, outcome = None, tuple[Any, ...]([None])
    try:
        work()
    except Lost:
        pass
    except AssertionError as error:
        outcome = ("error" if any(error is raised for raised in wire.raised) else "wrong",)
    except BaseException as error:
        if any(raised is error or raised is next(iter(error.args), None) for raised in wire.raised):
            outcome = ("error",)
        elif isinstance(error, SystemExit):
            outcome = ("wrong" if error.code else None,)
        else:
            outcome = ("raised", type(error).__name__, str(error)[:200], _place(error))
    return (wire.failure,) if wire.failure else outcome


def _place(error: BaseException) -> list[int | None]:
    """The lines and columns of the tests' expression that raised."""
    trace, place = error.__traceback__, []
    while trace:
        if (code := trace.tb_frame.f_code).co_filename == "<tests>":
            place = list(list(code.co_positions())[trace.tb_lasti // 2])
        trace = trace.tb_next
    return place


def main(
    limits: Mapping[str, int],
    pipes: tuple[int, int],
    reporting: int,
    sources: Sequence[str],
    names: Mapping[str, bool],
    steps: Sequence[Any],
) -> None:
    """`names` are those to take from the program, and whether each is a class. They join after the first step."""
    confine(limits)
    random.seed(1)
    sys.setrecursionlimit(5000)
    sys.stdout = sys.stderr = io.StringIO()
    scope, classes = vars(new_module("__main__")), dict[str, type]()
    build = builtins.__build_class__

    def defining(*args: Any, **kwargs: Any) -> Any:
        kind = build(*args, **kwargs)
        if kind.__module__ == "__main__":
            classes[kind.__name__] = kind
        return kind

    def sleep(seconds: float) -> None:
        """Busily, so that the time is counted as the tests' and not as the program's."""
        end = time.monotonic() + seconds
        while time.monotonic() < end:
            pass

    def report(*line: object) -> None:
        os.write(reporting, json.dumps(line).encode() + b"\n")

    def join() -> None:
        exec(steps[0], scope)
        try:
            wire.ask("load", *sources)
        except SyntaxError:
            wire.lose("syntax_error")
        for name, is_class in names.items():
            scope[name] = found = wire.ask("find", name)
            if isinstance(found, Remote):
                vars(found)["_is_class"] = is_class
            elif is_class and not (isinstance(found, type) and issubclass(found, Exception)):
                wire.lose("wrong")
            else:
                wire.use()
        wire.has_objects = False

    builtins.__build_class__, time.sleep = defining, sleep  # type: ignore[assignment]
    wire = _Counting(pipes, classes, report)
    scope.update(_json_case=json_case, _test_method=run_method, _guarded=wire.guarded)
    wire.receive()
    os.write(reporting, b"ready\n")
    report(*(joined := _outcome(wire, join)))
    for step in steps[1:] if joined == (None,) else ():
        report(*_outcome(wire, lambda: exec(step, scope)))  # noqa: B023
    os._exit(0)
