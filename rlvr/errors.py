"""The exceptions that reach users as a message instead of a traceback."""


class UserError(Exception):
    """Something the user can put right. The message names the cause and the remedy."""


class ResumableError(UserError):
    """Once it is put right, the run can go on from its newest checkpoint."""


class RewardError(ResumableError):
    """A reward failed. The weights are sound, so the run is saved before it stops."""


class Stopped(KeyboardInterrupt):
    """Ctrl-C or SIGTERM, raised where the run can be saved."""

    def __init__(self, signal: int) -> None:
        self.signal = signal


def first_line(error: BaseException) -> str:
    """A library's exception, short enough to quote inside one of our messages."""
    lines = str(error).strip().splitlines()
    return lines[0][:300].rstrip(".") if lines else type(error).__name__


def excerpt(text: str, limit: int = 60) -> str:
    """Users' or a model's text, quoted and cut for a message."""
    return repr(text if len(text) <= limit else text[:limit] + "...")
