"""What a report knows of a run."""

import json
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from math import isfinite
from pathlib import Path
from typing import Any

from rlvr.config import flatten
from rlvr.monitor.report.rollouts import Sample, sample
from rlvr.runs.folder import EVALS, METRICS, UNSEALINGS, RunFolder, open_run
from rlvr.types import Record

_NOT_SETTINGS = ("run.dir", "resume")


@dataclass(frozen=True)
class Run:
    name: str
    settings: dict[str, Any]  # with dotted keys
    manifest: dict[str, Any]
    steps: list[dict[str, Any]]
    evals: list[dict[str, Any]]
    samples: list[Sample]
    unsealings: int


def read_runs(paths: Sequence[str]) -> list[Run]:
    """A folder of runs, such as a sweep's, stands for those runs."""
    folders = {folder.path.resolve(): folder for path in paths for folder in _folders(path)}
    return [_read(folder, name) for folder, name in zip(folders.values(), _names(list(folders)), strict=True)]


def number(record: Record, key: str) -> float | None:
    """Any metric may be missing or null."""
    value = record.get(key)
    return value if isinstance(value, int | float) and isfinite(value) else None


def differences(runs: Sequence[Run]) -> dict[str, list[str]]:
    """Each setting in which the runs differ, with every run's value. Data and rewards are compared by content."""
    facts = [run.settings | _identity(run.manifest) for run in runs]
    values = {key: [shown(each[key]) if key in each else "not set" for each in facts] for own in facts for key in own}
    return {key: row for key, row in values.items() if len(set(row)) > 1}


def shown(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


def _identity(manifest: Record) -> dict[str, Any]:
    flat = flatten(manifest)
    keys = {
        "model commit": "model.commit",
        "training problems' hash": "data.train.sha256",
        "development problems' hash": "data.dev.sha256",
        "reward fingerprint": "reward.fingerprint",
    }
    return {label: str(flat[key])[:12] for label, key in keys.items() if flat.get(key)}


def _folders(path: str) -> list[RunFolder]:
    parent = Path(os.path.expanduser(path))  # noqa: PTH111 (Path.expanduser can raise)
    if parent.is_dir() and not RunFolder(parent).started:
        inside = [child for child in parent.iterdir() if os.access(child, os.X_OK) and RunFolder(child).started]
        if inside:
            inside.sort(key=lambda child: re.sub(r"\d+", lambda digits: digits[0].zfill(20), child.name))
            return [open_run(str(child)) for child in inside]
    return [open_run(path)]


def _names(paths: Sequence[Path]) -> list[str]:
    """As much of the end of each path as tells the runs apart. A sweep's jobs are numbered, and keep its name."""
    depth = 1
    while len({path.parts[-depth:] for path in paths}) < len(paths):
        depth += 1
    return [Path(*path.parts[-max(depth, 2 if path.name.isdecimal() else 1) :]).as_posix() for path in paths]


def _read(folder: RunFolder, name: str) -> Run:
    steps = folder.records(METRICS)
    sampled = sorted({steps[at]["step"] for at in (0, (len(steps) - 1) // 2, -1)}) if steps else []
    return Run(
        name=name,
        settings={key: value for key, value in flatten(folder.read_settings()).items() if key not in _NOT_SETTINGS},
        manifest=folder.read_manifest(),
        steps=steps,
        evals=[record for record in folder.records(EVALS) if number(record, "accuracy") is not None],
        samples=[found for step in sampled if (found := sample(folder, step))],
        unsealings=len(folder.records(UNSEALINGS)),
    )
