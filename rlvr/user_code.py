"""A user's function or class, passed in or named by import path. A fault in it stops the run, and is never scored."""

import functools
import hashlib
import inspect
import numbers
import pkgutil
import reprlib
import sys
import threading
import traceback
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, replace
from decimal import Decimal
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from rlvr.errors import MissingObject, RewardError, UserError, first_line
from rlvr.types import OBJECT, Verdict

MAX_REWARD = 1e12  # far beyond any scale that is meant, and its square is still a float32
# Raises a signal again that the user's code has caught, so that neither its reply is used nor further calls are made.
AFTER_EACH_CALL: ContextVar[Callable[[], None]] = ContextVar("after_each_call", default=lambda: None)


@dataclass(frozen=True)
class UserFunction:
    path: str  # as the config has it
    function: Callable[..., Any]
    source_hash: str

    @property
    def name(self) -> str:
        return self.path.removeprefix(OBJECT)


def find_function(key: str, path: str, given: Mapping[str, Any]) -> UserFunction:
    """`key` is the setting that names it, and `given` holds what came from Python."""
    if path in given:
        return UserFunction(path, given[path], _code_hash(given[path]))
    if path.startswith(OBJECT):
        raise MissingObject(f"{key} is {path.removeprefix(OBJECT)}, which a script gave to the run as a Python object.")
    function = _imported(key, path)
    return UserFunction(path, function, _module_hash(path, function))


def name_of(function: object) -> str:
    function = _without_partials(function)
    return getattr(function, "__name__", type(function).__name__)


def _without_partials(function: object) -> object:
    return _without_partials(function.func) if isinstance(function, functools.partial) else function


def parameters_of(function: Callable[..., Any]) -> Mapping[str, inspect.Parameter]:
    try:
        return inspect.signature(function).parameters
    except ValueError:  # compiled code need not say
        return inspect.signature(lambda *arguments: None).parameters


def by_keyword(name: str, function: Callable[..., Any], offered: Collection[str] = ()) -> Callable[..., Any]:
    """`function`, given only the keywords that it takes. If they are known, it must need none but those `offered`."""
    parameters = parameters_of(function)
    named = [
        key
        for key, parameter in parameters.items()
        if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
    ]
    needed = [key for key in named if parameters[key].default is inspect.Parameter.empty]
    if offered and (odd := [key for key in needed if key not in offered]):
        raise UserError(f"{name} needs an argument called {odd[0]}. It can be given {', '.join(offered)}, by name.")
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        return function
    return lambda **keywords: function(**{key: keywords[key] for key in named if key in keywords})


def _imported(key: str, path: str) -> Callable[..., Any]:
    # `python -m rlvr` searches the working directory; the console script should too.
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    try:
        found = pkgutil.resolve_name(path)
    except KeyboardInterrupt:
        raise
    except BaseException as error:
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

    name: str
    case: str

    def __call__(self, work: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
        with self.explained():
            return work(*arguments, **keywords)

    @contextmanager
    def explained(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:  # `sys.exit` and a cancelled task are failures too
            signalled = isinstance(error, KeyboardInterrupt) and threading.current_thread() is threading.main_thread()
            if signalled or isinstance(error, GeneratorExit):
                raise
            raise RewardError(
                f"{self.name} raised {type(error).__name__} ({first_line(error)}){_place(error)} on {self.case}. "
                "Fix it, then resume."
            ) from error
        finally:
            if threading.current_thread() is threading.main_thread():  # signals are raised nowhere else
                AFTER_EACH_CALL.get()()

    def refusal(self, value: object, wanted: str) -> RewardError:
        return RewardError(
            f"{self.name} returned {reprlib.repr(value)} on {self.case}. Make it return {wanted}, then resume."
        )

    def number(self, value: Any) -> float:
        if hasattr(value, "item") and getattr(value, "ndim", None) == 0:  # a NumPy or torch scalar
            value = value.item()
        if isinstance(value, numbers.Real | Decimal):
            with suppress(OverflowError, ValueError):
                if abs(float(value)) <= MAX_REWARD:
                    return float(value)
        raise self.refusal(value, f"a finite number, from -{MAX_REWARD:g} to {MAX_REWARD:g}")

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


def _place(error: BaseException) -> str:
    """The user's own line says more than a library's: it is the last one in the file that we called into."""
    frames = [
        (frame.f_code.co_filename, line)
        for frame, line in traceback.walk_tb(error.__traceback__)
        if frame.f_globals.get("__name__", "").partition(".")[0] not in ("rlvr", "contextlib")
    ]
    in_file = [(file, line) for file, line in frames if file == frames[0][0]]
    return f" at {Path(in_file[-1][0]).name}:{in_file[-1][1]}" if in_file else ""


def _code_hash(function: object) -> str:
    """Of the object's own code, so the script around it may be edited. A notebook's classes have no source to read."""
    function = _without_partials(function)
    function = inspect.unwrap(getattr(function, "__func__", function))  # type: ignore[arg-type]
    owner = function if isinstance(function, type) else type(function)
    members = [function] if inspect.isfunction(function) else [member for _, member in sorted(vars(owner).items())]

    def spelt(value: object) -> object:
        if isinstance(value, CodeType):  # without its name, file and lines
            return value.co_code, value.co_names, [spelt(constant) for constant in value.co_consts]
        return sorted(map(repr, value)) if isinstance(value, frozenset) else value

    code = [spelt(member.__code__) for member in members if inspect.isfunction(member)]
    return hashlib.sha256(ascii(code).encode()).hexdigest()[:16]


def _module_hash(path: str, function: object) -> str:
    """Covers the whole module that `path` names and the one that defines the function, so its helpers there count too.

    Neither a file's place nor its line endings play a part. A compiled module has no source, and adds nothing.
    """
    function = _without_partials(function)
    parts = path.replace(":", ".").split(".")
    named = [name for end in range(len(parts)) if (name := ".".join(parts[:end])) in sys.modules][-1:]
    digest = hashlib.sha256()
    for name in sorted({*named, getattr(function, "__module__", None) or "builtins"} & sys.modules.keys()):
        digest.update(_source_as_imported(sys.modules[name]))
    return digest.hexdigest()[:16]


def _source_as_imported(module: ModuleType) -> bytes:
    """A sweep imports a module once, so its file may since have been edited. Only a reload renews `__spec__`."""
    kept = vars(getattr(module, "__spec__", None) or module)
    if "rlvr_source" not in kept:
        try:
            kept["rlvr_source"] = inspect.getsource(module).encode()
        except (OSError, TypeError):
            return b""
    return kept["rlvr_source"]


def project_modules() -> dict[str, str]:
    """A hash of each imported module that lies in the working directory and is no installed library."""
    files = {
        name: vars(module).get("__file__") for name, module in list(sys.modules.items()) if inspect.ismodule(module)
    }
    return {
        name: hashlib.sha256(_source_as_imported(sys.modules[name])).hexdigest()[:16]
        for name, file in files.items()
        if file and Path(file).is_relative_to(Path.cwd()) and not file.startswith((sys.prefix, sys.base_prefix))
    }
