"""What a report knows of a run."""

import json
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from math import isfinite
from pathlib import Path
from typing import Any

from rlvr.config import flatten
from rlvr.monitor.privacy import own_settings, without_paths
from rlvr.monitor.report.rollouts import Sample, sample
from rlvr.runs.evals import measured_alike
from rlvr.runs.folder import CONFIG, EVALS, METRICS, UNSEALINGS, RunFolder, open_run
from rlvr.types import Record


@dataclass(frozen=True)
class Run:
    name: str
    settings: dict[str, Any]  # with dotted keys; `shown` takes the local paths out
    manifest: dict[str, Any]
    steps: list[dict[str, Any]]
    evals: list[dict[str, Any]]
    samples: list[Sample]
    unsealings: int


def read_runs(paths: Sequence[str]) -> list[Run]:
    """A folder of runs, such as a sweep's, stands for every run below it."""
    folders = {folder.path.resolve(): folder for path in paths for folder in _folders(path)}
    return [_read(folder, name) for folder, name in zip(folders.values(), _names(list(folders)), strict=True)]


def number(record: Record, key: str) -> float | None:
    """Any metric may be missing or null."""
    value = record.get(key)
    return value if isinstance(value, int | float) and isfinite(value) else None


def differences(runs: Sequence[Run]) -> dict[str, list[str]]:
    """Each setting in which the runs differ, with every run's value. Data and rewards are compared by content."""
    facts = [run.settings | _identity(run.manifest) for run in runs]
    values = {key: [_text(own.get(key, "not set")) for own in facts] for keys in facts for key in keys}
    found = {}
    for key, row in values.items():
        if len(distinct := list(dict.fromkeys(row))) > 1:
            found[key] = [shown(own.get(key, "not set"), key) for own in facts]
            if len(set(found[key])) < len(distinct):  # files of one name, in different folders
                found[key] = [f"{name} ({distinct.index(raw) + 1})" for name, raw in zip(found[key], row, strict=True)]
    return found


def shown(value: Any, key: str) -> str:
    """A setting, with a file's name in place of its path."""
    return _text(without_paths(value, key))


def _text(value: Any) -> str:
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
    inside = [] if RunFolder(parent).started else list(_runs_below(parent))
    return [open_run(str(folder)) for folder in inside] or [open_run(path)]


def _runs_below(parent: Path) -> Iterator[Path]:
    """In the order of their names, with numbers by value. Hidden folders are left out, and links are followed once."""
    seen = set()
    for folder, children, files in os.walk(parent, followlinks=True):
        if (real := os.path.realpath(folder)) in seen:
            children.clear()
            continue
        seen.add(real)
        children[:] = sorted((name for name in children if not name.startswith(".")), key=_by_value)
        if RunFolder(Path(folder)).started and {CONFIG, METRICS} & {*files}:  # other programs have manifests too
            yield Path(folder)


def _by_value(name: str) -> str:
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), name)


def _names(paths: Sequence[Path]) -> list[str]:
    """As little of the end of each path as tells it from the others. A sweep's jobs are numbered, and keep its name."""

    def name(path: Path) -> str:
        depth = 2 if path.name.isdecimal() else 1
        while sum(other.parts[-depth:] == path.parts[-depth:] for other in paths) > 1:
            depth += 1
        return "/".join(path.parts[1:][-depth:])

    return list(map(name, paths))


def _read(folder: RunFolder, name: str) -> Run:
    steps = folder.records(METRICS)
    sampled = sorted({steps[at]["step"] for at in (0, (len(steps) - 1) // 2, -1)}) if steps else []
    return Run(
        name=name,
        settings=own_settings(folder.read_settings()),
        manifest=folder.read_manifest(),
        steps=steps,
        evals=[record for record in measured_alike(folder.records(EVALS)) if number(record, "accuracy") is not None],
        samples=[found for step in sampled if (found := sample(folder, step))],
        unsealings=len(folder.records(UNSEALINGS)),
    )
