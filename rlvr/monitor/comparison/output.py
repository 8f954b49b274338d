"""A comparison as plain data, as a table for the terminal, and as CSV."""

import csv
import io
import json
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from rich.cells import cell_len

from rlvr.console import printable
from rlvr.errors import UserError, file_errors_explained
from rlvr.monitor.comparison.groups import Group
from rlvr.monitor.comparison.ranking import Comparison, Row, Table, rank
from rlvr.monitor.comparison.reading import read_entries
from rlvr.monitor.comparison.words import as_text, describe_notes, put_in_words
from rlvr.monitor.privacy import is_text
from rlvr.runs.finding import find
from rlvr.runs.run import Run
from rlvr.types import Record

_FOLDERS_SHOWN = 3
_NOTHING = "No run has finished, so there is nothing to compare yet."


def compare(*paths: str | os.PathLike[str] | Run) -> dict[str, Any]:
    """Group runs, sweeps and evaluation folders by their settings, and say which won.

    Args:
        *paths: Runs or evaluations. A folder stands for all of those below it.

    Returns:
        What `rlvr compare --json` prints. `groups` come best first, each with its `settings`, `runs` and `accuracy`.
            `winner` is the leader's settings, or None if it is too close to call.
    """
    if odd := [path for path in paths if not isinstance(path, str | os.PathLike | Run)]:
        raise UserError(
            f"rlvr.compare takes paths and runs, not a {type(odd[0]).__name__}. For a list, write compare(*paths)."
        )
    return as_data(read_comparison([os.fspath(path.path if isinstance(path, Run) else path) for path in paths]))


def read_comparison(paths: Sequence[str]) -> Comparison:
    with file_errors_explained():
        entries, notes = read_entries(find(paths))
    if not entries:
        raise UserError(" ".join(["Nothing can be compared.", *describe_notes(notes, _near)]))
    return rank(entries, notes)


def as_data(comparison: Comparison) -> dict[str, Any]:
    tables = [
        {
            "problems": table.problems and table.problems.count,
            "split": table.problems and table.problems.split,
            "groups": (groups := [_group_data(row, table) for row in table.rows]),
            "winner": groups[0]["settings"] if table.outcome == "winner" else None,
            "verdict": worded.verdict,
        }
        for table, worded in zip(comparison.tables, put_in_words(comparison.tables, _shown), strict=True)
    ]
    first, *others = tables or [{"problems": None, "split": None, "groups": [], "winner": None, "verdict": _NOTHING}]
    notes = [{"folder": str(note.folder), "note": f"It {note.text}"} for note in comparison.notes]
    return json.loads(json.dumps({**first, "others": others, "notes": notes}, default=str))


def as_lines(comparison: Comparison) -> Iterator[str]:
    for table, worded in zip(comparison.tables, put_in_words(comparison.tables, _shown), strict=True):
        home = _home([entry.folder for group in table.groups for entry in group.entries])
        folders = {f"In {_near(home)}": [_folders(group, home) for group in table.groups]}
        columns = [
            [heading, *map(printable, cells)]
            for heading, cells in ({"Settings": worded.labels} | worded.columns | folders).items()
        ]
        padded = [_padded(column, left=index in (0, len(columns) - 1)) for index, column in enumerate(columns)]
        yield f"{worded.title}:"
        yield from ("  ".join(cells).rstrip() for cells in zip(*padded, strict=True))
        yield from (*worded.footnotes, worded.verdict, "")
    yield from note_lines(comparison)


def note_lines(comparison: Comparison) -> list[str]:
    lines = describe_notes(comparison.notes, _near)
    return lines if comparison.tables else [*lines, _NOTHING]


def as_csv(comparison: Comparison) -> str:
    """A row for each group. Each set of problems has score columns of its own, so that no sort can mix them."""
    data, rows = as_data(comparison), []
    for number, table in enumerate([data, *data["others"]], 1):
        suffix = f"_{table['split'] or 'dev'}_{number}" if number > 1 else ""
        for group in table["groups"]:
            figures = {key + suffix: value for key, value in _scores(group, table).items()}
            costs = {key: group[key] for key in ("seeds", "steps", "rollouts", "seconds")}
            rows.append((group["settings"], figures, {"problems": table["problems"], **costs, "runs": group["runs"]}))
    headings = list(dict.fromkeys(key for parts in zip(*rows, strict=True) for part in parts for key in part))
    text = io.StringIO()
    writer = csv.writer(text, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
    writer.writerow(map(_cell, headings))
    writer.writerows(
        [_cell((settings | figures | costs).get(key)) for key in headings] for settings, figures, costs in rows
    )
    return text.getvalue()


def _scores(group: Record, table: Record) -> dict[str, Any]:
    if not table["split"]:
        return {"loss": group["loss"]}
    difference = group["difference"] or {}
    return {
        **{key: group[key] for key in ("accuracy", "spread", "best")},
        "difference": difference.get("mean"),
        **{key: difference.get(key) for key in ("low", "high", "covers_seeds")},
        "winner": table["winner"] is not None and group is table["groups"][0],
    }


def _group_data(row: Row, table: Table) -> dict[str, Any]:
    group = row.group
    return {
        "settings": {key: group.settings[key] for key in table.keys if key in group.settings},
        "runs": list(dict.fromkeys(str(entry.folder) for entry in group.entries)),
        "steps": [entry.step for entry in group.entries],
        "seeds": len(group.repeats) if group.trained else None,
        **{figure: getattr(group, figure) for figure in ("accuracy", "spread", "best", "loss", "rollouts", "seconds")},
        "difference": row.difference and asdict(row.difference),
    }


def _cell(value: Any) -> str | float | None:
    """A spreadsheet runs text that starts as a formula does, and turns 1/2 into a date. An apostrophe stops both."""
    if value is None or (isinstance(value, int | float) and not isinstance(value, bool)):
        return value
    text = printable(as_text(value))
    return text if text[:1].isalpha() or text[:1] in "/[{" else f"'{text}"


def _padded(column: Sequence[str], left: bool) -> list[str]:
    width = max(map(cell_len, column))
    return [cell + gap if left else gap + cell for cell in column for gap in [" " * (width - cell_len(cell))]]


def _home(folders: Sequence[Path]) -> Path:
    """The deepest folder above them all. On Windows they may be on several drives, and have none."""
    return next((home for home in folders[0].parents if all(home in folder.parents for folder in folders)), Path())


def _folders(group: Group, home: Path) -> str:
    """As a shell would expand it: `sweep/{0,1}`."""
    names = list(dict.fromkeys(_near(entry.folder, home) for entry in group.entries))
    if len(names) == 1:
        return names[0]
    start = re.sub(r"[^/\\]*$", "", os.path.commonprefix(names))  # noqa: RUF071 (it is cut back to a separator)
    ends = [name.removeprefix(start) for name in names]
    return f"{start}{{{','.join(ends[:_FOLDERS_SHOWN])}{',...' if ends[_FOLDERS_SHOWN:] else ''}}}"


def _shown(value: Any, key: str) -> str:
    is_path = isinstance(value, str) and not is_text(key) and Path(value).is_absolute()
    return _near(Path(value)) if is_path else as_text(value)


def _near(path: Path, home: Path | None = None) -> str:
    """From `home`, or else from the working directory, if it lies below that."""
    home = home or Path.cwd()
    return str(path.relative_to(home) if path.is_relative_to(home) else path)
