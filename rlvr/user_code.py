"""A user's function or class, named by its import path. A fault in it stops the run, and is never scored."""

import functools
import hashlib
import inspect
import math
import numbers
import pkgutil
import reprlib
import sys
import traceback
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from decimal import Decimal
from pathlib import Path
from typing import Any

from rlvr.errors import RewardError, UserError, first_line
from rlvr.types import Verdict


def import_callable(key: str, path: str) -> Callable[..., Any]:
    # `python -m rlvr` searches the working directory; the console script should too.
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    try:
        found = pkgutil.resolve_name(path)
    except Exception as error:
        raise UserError(
            f"{key}={path} cannot be imported: {type(error).__name__}: {first_line(error)}. "
            "Name it as module.name, with the module installed or in the working directory."
        ) from error
    if not callable(found):
        raise UserError(f"{key}={path} is not a function or a class. Name it as module.name.")
    return found


@dataclass(frozen=True)
class Call:
    """One use of the code, which a message can name."""

    path: str
    case: str

    def __call__(self, work: Callable[[], Any]) -> Any:
        try:
            return work()
        except (Exception, SystemExit) as error:
            # This frame and the caller's lambda come first. The user's own line says more than a library's.
            frames = traceback.extract_tb(error.__traceback__)
            frame = [each for each in frames if each.filename == frames[:3][-1].filename][-1]
            raise RewardError(
                f"{self.path} raised {type(error).__name__} ({first_line(error)}) at "
                f"{Path(frame.filename).name}:{frame.lineno} on {self.case}. Fix it, then resume."
            ) from error

    def refusal(self, value: object, wanted: str) -> RewardError:
        return RewardError(
            f"{self.path} returned {reprlib.repr(value)} on {self.case}. Make it return {wanted}, then resume."
        )

    def number(self, value: Any) -> float:
        if hasattr(value, "item") and getattr(value, "ndim", None) == 0:  # a NumPy or torch scalar
            value = value.item()
        if isinstance(value, numbers.Real | Decimal):
            with suppress(OverflowError, ValueError):
                if math.isfinite(value):
                    return float(value)
        raise self.refusal(value, "a finite number")

    def verdict(self, value: Any) -> Verdict:
        """From a number or a `Verdict`, whose components and monitors may be numbers too."""
        if not isinstance(value, Verdict):
            reward = self.number(value)
            return Verdict(reward, "correct" if reward >= 1 else "wrong" if reward <= 0 else "partial")
        if not (isinstance(value.reason, str) and isinstance(value.extracted, str | None)):
            raise self.refusal(value, "a verdict whose reason and extracted answer are text")
        return replace(
            value,
            reward=self.number(value.reward),
            unevaluated=bool(value.unevaluated),
            success=None if value.success is None else bool(value.success),
            components=self._named(value.components),
            monitors=self._named(value.monitors),
        )

    def _named(self, values: object) -> dict[str, Verdict]:
        if not (isinstance(values, Mapping) and all(isinstance(key, str) and key.isidentifier() for key in values)):
            raise self.refusal(values, "components and monitors as mappings with one-word names")
        return {name: self.verdict(value) for name, value in values.items()}


def source_hash(path: str, function: object) -> str:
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
