"""The exceptions that reach users as a message instead of a traceback."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec


class UserError(Exception):
    """A mistake that the user can put right. The message, which the command line prints, names cause and remedy."""


class ResumableError(UserError):
    """Once it is put right, the run can go on from its newest checkpoint."""


class RewardError(ResumableError):
    """A reward, or other code of the user's, failed. The weights are sound, so the run is saved before it stops."""


class MissingObject(UserError):
    """A run was given something from Python, and whatever opens the run now has not been given it."""


class Stopped(KeyboardInterrupt):
    """Ctrl-C or SIGTERM, raised where the run can be saved."""

    def __init__(self, signal: int) -> None:
        self.signal = signal


def require_extra(setting: str, module: str, extra: str) -> None:
    if find_spec(module) is None:
        raise UserError(f"{setting} needs {module}. In rlvr's checkout, run: pip install '.[{extra}]'")


def impossible(key: str, value: object, rule: str) -> UserError:
    return UserError(f"{key}={value!r:.80} is not possible: it must be {rule}.")


@contextmanager
def file_errors_explained() -> Iterator[None]:
    try:
        yield
    except BrokenPipeError:  # the reader has gone, which is no fault of a file
        raise
    except OSError as error:
        raise UserError(
            f"{error.filename or 'A file'} cannot be used: {error.strerror or error}. "
            "Check the path, its permissions and the free disk space."
        ) from error


def first_line(error: BaseException) -> str:
    """A library's exception, short enough to quote inside one of our messages."""
    lines = str(error).strip().splitlines()
    return lines[0][:300].rstrip(".") if lines else type(error).__name__


def excerpt(text: str, limit: int = 60) -> str:
    """Users' or a model's text, quoted and cut for a message."""
    return repr(text if len(text) <= limit else text[:limit] + "...")
