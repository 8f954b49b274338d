"""A run folder: its manifest, config and logs. A run exists once its manifest does."""

import json
import os
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from rlvr.config import Config, nest
from rlvr.errors import UserError, first_line
from rlvr.runs.settings import as_yaml, recorded_settings
from rlvr.types import Record

FORMAT_VERSION = 1
METRICS, ROLLOUTS, EVALS, UNSEALINGS = "metrics.jsonl", "rollouts.jsonl", "evals.jsonl", "unsealings.jsonl"
CONFIG, MANIFEST, SEALED, REWOUND = "config.yaml", "manifest.json", "sealed.txt", "rewound"
_STEP_LOGS = (METRICS, ROLLOUTS, EVALS)
_SETUP = {"reward": dict, "device": str, "device_name": str, "sizes": dict}
_MANIFEST_SHAPE = {
    "run_id": str,
    "command": str,
    "config": dict,
    "model": dict,
    "data": dict,
    "sealed": dict,
    "resumes": list,
    **_SETUP,
}
_RESUME_SHAPE = {"step": int, "changed": dict, **_SETUP}


def flush_to_disk(path: Path) -> None:
    """So that a power cut cannot keep a later write and lose this one."""
    if path.is_dir() and os.name == "nt":  # Windows cannot open a folder
        return
    descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def best_step(evals: Sequence[Record]) -> int | None:
    """The trained step with the highest development accuracy; the latest of equals, which spares a checkpoint."""
    return max(((each["accuracy"], each["step"]) for each in evals if each["step"]), default=(0, None))[1]


def open_run(path: str) -> "RunFolder":
    run = RunFolder(Path(os.path.abspath(os.path.expanduser(path))))  # noqa: PTH100, PTH111
    if not run.started:
        raise UserError(f"{path} is not a run folder. Give the folder that holds {MANIFEST}.")
    run.read_manifest()
    return run


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @property
    def started(self) -> bool:
        return (self.path / MANIFEST).is_file()

    def write(self, config: Config, manifest: Mapping[str, Any], sealed: Iterable[str]) -> None:
        self.replace(MANIFEST, json.dumps({"format_version": FORMAT_VERSION, **manifest}, indent=2) + "\n")
        self.replace(CONFIG, as_yaml(config))
        self.replace(SEALED, "".join(f"{identity}\n" for identity in sorted(sealed)))
        for log in _STEP_LOGS:
            (self.path / log).touch()

    def replace(self, name: str, text: str) -> None:
        partial = self.path / f"{name}.partial"
        partial.write_text(text, encoding="utf-8")
        flush_to_disk(partial)
        partial.replace(self.path / name)

    def read_manifest(self) -> dict[str, Any]:
        manifest = self._read(MANIFEST, json.loads)
        if manifest.get("format_version") != FORMAT_VERSION:
            raise UserError(
                f"{self.path} has format version {manifest.get('format_version')}, and this rlvr reads "
                f"{FORMAT_VERSION}. Upgrade rlvr."
            )
        self._check_shape(manifest, _MANIFEST_SHAPE)
        for resume in manifest["resumes"]:
            self._check_shape(resume, _RESUME_SHAPE)
        return manifest

    def read_settings(self) -> dict[str, Any]:
        if not (self.path / CONFIG).exists():  # killed just after the manifest was written
            return nest(recorded_settings(self.read_manifest()))
        return self._read(CONFIG, yaml.safe_load)

    def read_sealed(self) -> frozenset[str]:
        """The identities of the problems that this run must not sample."""
        return frozenset((self.path / SEALED).read_text(encoding="ascii", errors="replace").split())

    def append(self, log: str, records: Iterable[Mapping[str, Any]]) -> None:
        with (self.path / log).open("a", encoding="utf-8") as file:
            file.writelines(json.dumps(record, allow_nan=False) + "\n" for record in records)

    def flush_logs(self) -> None:
        for log in _STEP_LOGS:
            flush_to_disk(self.path / log)

    def stream(self, log: str) -> Iterator[dict[str, Any]]:
        return (record for record, _ in self._scan(log))

    def records(self, log: str) -> list[dict[str, Any]]:
        return list(self.stream(log))

    def rewind(self, step: int) -> None:
        """Move what was logged after `step` to a folder of its own: those steps are about to be taken again."""
        ends = {
            log: max((end for record, end in self._scan(log) if record["step"] <= step), default=0)
            for log in _STEP_LOGS
        }
        for log, end in ends.items():
            if (self.path / log).stat().st_size > end:
                (self.path / REWOUND).mkdir(exist_ok=True)
                with (self.path / log).open("r+b") as file, (self.path / REWOUND / log).open("ab") as kept:
                    file.seek(end)
                    shutil.copyfileobj(file, kept)
                    kept.write(b"\n")  # a kill may have cut the last line short
                    kept.flush()
                    file.truncate(end)

    def _check_shape(self, entry: Any, shape: Mapping[str, type]) -> None:
        for key, kind in shape.items():
            if not (isinstance(entry, dict) and isinstance(entry.get(key), kind)):
                raise UserError(f"{self.path / MANIFEST} is damaged: {key} is missing or altered. Restore it.")

    def _scan(self, log: str) -> Iterator[tuple[dict[str, Any], int]]:
        """Each record and the offset of its end. A last line that a kill cut short is passed over."""
        if not (self.path / log).exists():
            return
        end = 0
        with (self.path / log).open("rb") as file:
            for number, line in enumerate(file, 1):
                end += len(line)
                if not line.endswith(b"\n") or not line.strip():
                    continue
                try:
                    record = json.loads(line)
                    if log in _STEP_LOGS and not isinstance(record["step"], int):
                        raise TypeError
                except (ValueError, KeyError, TypeError, RecursionError) as error:
                    raise UserError(f"{self.path / log}, line {number} is damaged. Restore or delete it.") from error
                yield record, end

    def _read(self, name: str, parse: Callable[[bytes], Any]) -> dict[str, Any]:
        try:
            return dict(parse((self.path / name).read_bytes()))
        except (OSError, ValueError, TypeError, RecursionError, yaml.YAMLError) as error:
            raise UserError(f"{self.path / name} cannot be read: {first_line(error)}. Restore it.") from error
