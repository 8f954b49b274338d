"""`rlvr report`: one HTML page for one run or several."""

import os
from collections.abc import Sequence
from pathlib import Path

from rlvr.console import say
from rlvr.errors import UserError
from rlvr.monitor.report.page import OPENING, render
from rlvr.monitor.report.reading import read_study
from rlvr.runs.naming import split_name
from rlvr.text import user_path

_NAME = "report.html"


def write_report(runs: Sequence[str], output: str | None) -> None:
    """With no `output`, the page goes into the one folder given, or for several into the working directory."""
    study = read_study(runs)
    given = output or (_folder_of(runs[0]) if len(runs) == 1 else ".")
    path = user_path(given)
    if path.is_dir() or given.endswith(("/", os.sep)):
        path /= _NAME
    if path.exists() and not _is_report(path):
        raise UserError(f"{path} exists and is not an rlvr report, so it was left alone. Choose another --output.")
    page = render(study).encode(errors="backslashreplace")
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(page)
    say(f"The report is in {path}")


def _folder_of(name: str) -> str:
    run, checkpoint = split_name(name)
    return name if checkpoint is None else str(run)


def _is_report(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open(encoding="utf-8", errors="replace") as file:
        return file.read(len(OPENING)) == OPENING
