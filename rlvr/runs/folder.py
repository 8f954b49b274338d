"""A run folder: its manifest, config and logs. A run exists once its manifest does."""

import json
import math
import os
import shutil
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import takewhile
from pathlib import Path
from typing import IO, Any

import yaml

from rlvr.config import Config, nest
from rlvr.errors import UserError, first_line
from rlvr.runs.settings import as_yaml, recorded_settings
from rlvr.runs.shapes import Manifest, Shape, StepLine, misshapen
from rlvr.text import user_path

FORMAT_VERSION = 1
METRICS, ROLLOUTS, EVALS, UNSEALINGS = "metrics.jsonl", "rollouts.jsonl", "evals.jsonl", "unsealings.jsonl"
CONFIG, MANIFEST, SEALED, REWOUND = "config.yaml", "manifest.json", "sealed.txt", "rewound"
DEPENDENTS = "dependents.jsonl"  # other runs that need one of this run's checkpoints
PROBLEMS, SUMMARY = "problems.jsonl", "summary.json"  # in the folder of an evaluation
_STEP_LOGS = (METRICS, ROLLOUTS, EVALS)
LOCK = ".lock"


def flush_to_disk(path: Path) -> None:
    """So that a power cut cannot keep a later write and lose this one."""
    if path.is_dir() and os.name == "nt":  # Windows cannot open a folder
        return
    descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _unshared(path: Path) -> Path:
    """`cp -al` and `cp -rs` leave two folders with one file. A copy takes its place before it is changed."""
    if path.exists() and (path.is_symlink() or path.stat().st_nlink > 1):
        flush_to_disk(copy := shutil.copyfile(path, path.with_name(f"{path.name}.partial")))
        copy.replace(path)
    return path


def open_run(path: str) -> "RunFolder":
    run = RunFolder(Path(os.path.abspath(user_path(path))))  # noqa: PTH100
    if not run.started:
        raise UserError(f"{path} is not a run folder. Give the folder that holds {MANIFEST}.")
    run.read_manifest()
    return run


@dataclass(frozen=True)
class RunFolder:
    path: Path
    lock: os.stat_result | None = field(default=None, compare=False)  # of the lock file, if this process holds it

    @property
    def started(self) -> bool:
        return (self.path / MANIFEST).is_file()

    @property
    def has_adapter(self) -> bool:
        return any(self.path.glob("step-*/adapter_config.json"))

    @property
    def held(self) -> bool:
        """A lock follows its folder when that is moved, and `path` may then name another run's."""
        try:
            return self.lock is None or os.path.samestat(self.lock, (self.path / LOCK).stat())
        except (FileNotFoundError, NotADirectoryError):
            return False

    def check_held(self) -> None:
        if not self.held:
            raise UserError(
                f"{self.path} was moved, replaced or deleted while this run was writing it, so the run has stopped. "
                "Resume it where its folder is now."
            )

    def write(self, config: Config, manifest: Mapping[str, Any], sealed: Iterable[str]) -> None:
        self.write_manifest(manifest)
        self.replace(CONFIG, as_yaml(config))
        self.replace(SEALED, "".join(f"{identity}\n" for identity in sorted(sealed)))
        for log in _STEP_LOGS:
            if not (self.path / log).exists():
                (self.path / log).touch()

    def write_manifest(self, manifest: Mapping[str, Any]) -> None:
        self.replace(MANIFEST, json.dumps({"format_version": FORMAT_VERSION, **manifest}, indent=2) + "\n")

    def replace(self, name: str, text: str) -> None:
        self.check_held()
        partial = self.path / f"{Path(name).name}.partial"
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
        if fault := misshapen(manifest, Manifest):
            raise UserError(f"{self.path / MANIFEST} is damaged: {fault}. Restore it.")
        return manifest

    def read_settings(self) -> dict[str, Any]:
        if not (self.path / CONFIG).exists():  # killed just after the manifest was written
            return nest(recorded_settings(self.read_manifest()))
        return self._read(CONFIG, yaml.safe_load)

    def append(self, log: str, records: Iterable[Mapping[str, Any]]) -> None:
        self.check_held()
        with _unshared(self.path / log).open("a", encoding="utf-8") as file:
            file.writelines(json.dumps(record, allow_nan=False) + "\n" for record in records)

    def flush_logs(self) -> None:
        for log in _STEP_LOGS:
            flush_to_disk(self.path / log)

    def stream(self, log: str, shape: type[Shape] | None = None) -> Iterator[dict[str, Any]]:
        """A last line that a kill cut short is passed over."""
        if (self.path / log).exists():
            with (self.path / log).open("rb") as file:
                yield from self._records(log, file, shape)

    def records(self, log: str) -> list[dict[str, Any]]:
        return list(self.stream(log))

    def between(self, log: str, first: int, last: float, shape: type[Shape] | None = None) -> Iterator[dict[str, Any]]:
        """The records of these steps, found without reading the others."""
        if (self.path / log).exists():
            with (self.path / log).open("rb") as file:
                file.seek(self._end_of(log, file, first - 1))
                yield from takewhile(lambda record: record["step"] <= last, self._records(log, file, shape))

    def has_step(self, log: str, step: int) -> bool:
        return any(self.between(log, step, step))

    def rewind(self, step: int) -> None:
        """Move what was logged after `step` to a folder of its own: those steps are about to be taken again."""
        ends = {}
        for log in _STEP_LOGS:
            with (self.path / log).open("rb") as file:
                ends[log] = self._end_of(log, file, step)
        for log, end in ends.items():
            if (self.path / log).stat().st_size > end:
                (self.path / REWOUND).mkdir(exist_ok=True)
                live, aside = _unshared(self.path / log), _unshared(self.path / REWOUND / log)
                with live.open("r+b") as file, aside.open("ab") as kept:
                    file.seek(end)
                    shutil.copyfileobj(file, kept)
                    kept.write(b"\n")  # a kill may have cut the last line short
                    kept.flush()
                    os.fsync(kept.fileno())
                    file.truncate(end)

    def _end_of(self, log: str, file: IO[bytes], step: float) -> int:
        """The offset at which the lines up to `step` end. A log is in order of step, so bisection finds it."""

        def seek_line(offset: int) -> int:
            file.seek(max(0, offset - 1))
            return offset and offset - 1 + len(file.readline())

        def step_at(offset: int) -> float:
            seek_line(offset)
            return next((record["step"] for record in self._records(log, file, None)), math.inf)

        return seek_line(bisect_right(range(file.seek(0, os.SEEK_END)), step, key=step_at))

    def _records(self, log: str, file: IO[bytes], shape: type[Shape] | None) -> Iterator[dict[str, Any]]:
        shape = shape or (StepLine if log in _STEP_LOGS else Shape)
        for line in file:
            if line.endswith(b"\n") and line.strip():
                try:
                    fault = misshapen(record := json.loads(line), shape)
                except (ValueError, RecursionError):
                    fault = "it is not JSON"
                if fault:
                    end = file.tell()
                    file.seek(0)
                    number = next(number for number, _ in enumerate(file, 1) if file.tell() >= end)
                    raise UserError(f"{self.path / log}, line {number} is damaged: {fault}. Restore or delete it.")
                yield record

    def _read(self, name: str, parse: Callable[[bytes], Any]) -> dict[str, Any]:
        try:
            return dict(parse((self.path / name).read_bytes()))
        except (OSError, ValueError, TypeError, RecursionError, yaml.YAMLError) as error:
            raise UserError(f"{self.path / name} cannot be read: {first_line(error)}. Restore it.") from error
