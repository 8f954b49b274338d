"""A user's own reward: `f(response, task) -> float`, named by its import path."""

import copy
import functools
import hashlib
import inspect
import math
import numbers
import pkgutil
import reprlib
import sys
import traceback
from contextlib import suppress
from decimal import Decimal
from pathlib import Path

from rlvr.errors import RewardError, UserError, excerpt, first_line
from rlvr.rewards.extraction import last_box
from rlvr.types import Problem, Verdict


class FunctionReward:
    def __init__(self, path: str) -> None:
        self._path = path
        # `python -m rlvr` searches the working directory; the console script should too.
        if str(Path.cwd()) not in sys.path:
            sys.path.append(str(Path.cwd()))
        try:
            self._function = pkgutil.resolve_name(path)
        except Exception as error:
            raise UserError(
                f"reward.function={path} cannot be imported: {type(error).__name__}: {first_line(error)}. "
                "Name it as module.function, with the module installed or in the working directory."
            ) from error
        if not callable(self._function):
            raise UserError(f"reward.function={path} is not a function. Name it as module.function.")
        self._source_hash = _source_hash(path, self._function)

    @property
    def contract(self) -> dict[str, str]:
        return {"name": "function", "path": self._path, "source_hash": self._source_hash}

    def objection(self, reference: str | None) -> str | None:
        return None

    def score(self, response: str, problem: Problem) -> Verdict:
        """A fault in the function stops the run: scoring it 0 would train on our ignorance."""
        case = f"{problem.origin}, with the response {excerpt(response)}"
        try:
            value = self._function(response, copy.deepcopy(problem.row))
        except (Exception, SystemExit) as error:
            frame = traceback.extract_tb(error.__traceback__)[-1]
            raise RewardError(
                f"{self._path} raised {type(error).__name__} ({first_line(error)}) at "
                f"{Path(frame.filename).name}:{frame.lineno} on {case}. Fix the function, then resume."
            ) from error
        if hasattr(value, "item") and getattr(value, "ndim", None) == 0:  # a NumPy or torch scalar
            value = value.item()
        reward = math.nan
        if isinstance(value, numbers.Real | Decimal):
            with suppress(OverflowError, ValueError):
                reward = float(value)
        if not math.isfinite(reward):
            raise RewardError(
                f"{self._path} returned {reprlib.repr(value)} on {case}. Make it return a finite number, then resume."
            )
        reason = "correct" if reward >= 1 else "wrong" if reward <= 0 else "partial"
        return Verdict(reward, reason, last_box(response))


def _source_hash(path: str, function: object) -> str:
    """Covers the whole module that `path` names and the one that defines the function, so its helpers there count too.

    Neither a file's place nor its line endings play a part. A compiled module has no source, and adds nothing.
    """
    while isinstance(function, functools.partial):
        function = function.func
    parts = path.replace(":", ".").split(".")
    named = [name for end in range(len(parts)) if (name := ".".join(parts[:end])) in sys.modules][-1:]
    digest = hashlib.sha256()
    for name in sorted({*named, getattr(function, "__module__", None) or "builtins"} & sys.modules.keys()):
        with suppress(OSError, TypeError):
            digest.update(inspect.getsource(sys.modules[name]).encode())
    return digest.hexdigest()[:16]
