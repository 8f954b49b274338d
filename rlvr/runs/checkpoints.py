"""A checkpoint is a Hugging Face folder of the master weights, the rest of the run's state, and a record of both."""

import hashlib
import json
import os
import re
import shutil
import zlib
from collections.abc import Callable, Collection, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any

from rlvr.console import warn
from rlvr.errors import ResumableError, UserError, first_line
from rlvr.runs.folder import DEPENDENTS, RunFolder, flush_to_disk
from rlvr.runs.shapes import CheckpointRecord, StepLine, misshapen

RECORD = "checkpoint.json"
OPTIMIZER, ORDER = "optimizer.pt", "order.json"  # what only a resume reads
PARTIAL = ".saving"  # a checkpoint that is being written
_CHANGING = ("format_version", "resumes", "finished", "ended_by", "nondeterministic")  # of the manifest's keys


def provenance(manifest: Mapping[str, Any]) -> dict[str, Any]:
    """What a checkpoint records of the run that wrote it."""
    unchanging = {key: value for key, value in manifest.items() if key not in _CHANGING}
    return {
        "run_id": manifest["run_id"],
        "manifest_sha256": hashlib.sha256(json.dumps(unchanging, sort_keys=True).encode()).hexdigest(),
        "reward": [manifest, *manifest["resumes"]][-1]["reward"],
    }


@dataclass(frozen=True)
class Checkpoints:
    run: RunFolder
    run_id: str

    def path(self, step: int) -> Path:
        return self.run.path / f"step-{step:06d}"

    def steps(self) -> list[int]:
        """Of everything that is named like a checkpoint, whole or not."""
        names = (entry.name for entry in self.run.path.glob("step-*"))
        return sorted(int(name[5:]) for name in names if re.fullmatch(r"step-([0-9]{6}|[1-9][0-9]{6,})", name))

    def record(self, step: int) -> dict[str, Any] | None:
        """None unless this run wrote the folder, at this step."""
        record = read_record(self.path(step))
        return record if record and (record["run_id"], record["step"]) == (self.run_id, step) else None

    def records(self) -> dict[int, dict[str, Any]]:
        """Of the checkpoints that this run wrote, by step, the oldest first."""
        return {step: record for step in self.steps() if (record := self.record(step))}

    def has_optimizer(self, step: int) -> bool:
        return (record := self.record(step)) is not None and not record.get("optimizer_freed")

    def newest(self) -> Path | None:
        """Refuses one that is not this run's. An older one is no stand-in for it."""
        if (steps := self.steps()) and not self.record(steps[-1]):
            raise UserError(f"{self.path(steps[-1])} cannot be used: {self.fault(steps[-1])}. Restore or remove it.")
        return self.path(steps[-1]) if steps else None

    def fault(self, step: int) -> str | None:
        """Why the checkpoint cannot be trusted, or None if every byte is as it was written."""
        if (record := self.record(step)) is None:
            return f"its {RECORD} is missing, damaged or another run's"
        freed = {OPTIMIZER} if record.get("optimizer_freed") else set()
        return altered_file(
            self.path(step), {name: file for name, file in record["files"].items() if name not in freed}
        )

    def save(self, step: int, write: Callable[[Path], None], record: Mapping[str, Any]) -> None:
        """The folder gets its name only when it, and the logs up to its step, are safely on the disk."""
        partial = self.run.path / PARTIAL
        self.run.check_held()
        shutil.rmtree(partial, ignore_errors=True)
        try:
            partial.mkdir()
            write(partial)
            write_record(partial, {"step": step, **record})
            for path in (*partial.rglob("*"), partial):
                flush_to_disk(path)
            self.run.check_held()
            self.run.flush_logs()
            if os.path.lexists(self.path(step)):
                self.set_aside(step)
            partial.rename(self.path(step))
            flush_to_disk(self.run.path)
        except Exception as error:  # on a full disk, torch, safetensors and tokenizers each raise their own
            self.run.check_held()
            shutil.rmtree(partial, ignore_errors=True)
            raise ResumableError(
                f"{self.path(step)} cannot be written: {first_line(error)}. Free disk space, then resume; "
                "older checkpoints are intact."
            ) from error

    def set_aside(self, step: int) -> Path:
        names = (self.run.path / f"unusable-{self.path(step).name}-{number}" for number in count(1))
        return self.path(step).rename(next(name for name in names if not os.path.lexists(name)))

    def prune(self, keep: int, spared: Collection[int | None]) -> None:
        """Delete the files that this run wrote for all but the newest `keep`, `spared`, and those that others need."""
        self.run.check_held()
        records, needed = self.records(), {line["step"] for line in self.run.stream(DEPENDENTS, StepLine)}
        for step in [*records][:-keep]:
            if step not in spared and step not in needed:
                # The record goes last, so that pruning which a kill cuts short is finished by the next.
                _delete_within(self.run.path.resolve() / self.path(step).name, [*records[step]["files"], RECORD])

    def optimizer_file(self, step: int) -> Path | None:
        """If the run wrote it, and it is still in the run's own folder and not behind a link."""
        file, record = self.run.path.resolve() / self.path(step).name / OPTIMIZER, self.record(step)
        return file if record and OPTIMIZER in record["files"] and file.is_file() and file.resolve() == file else None

    def free_optimizer(self, step: int) -> None:
        """The record is changed first, so that a kill leaves a whole checkpoint, and a file that is known as ours."""
        if (file := self.optimizer_file(step)) and (record := self.record(step)):
            freed = json.dumps({**record, "optimizer_freed": True}, indent=2) + "\n"
            self.run.replace(f"{self.path(step).name}/{RECORD}", freed)
            flush_to_disk(file.parent)
            file.unlink()

    def read_order(self, step: int) -> dict[str, Any]:
        order = json.loads((self.path(step) / ORDER).read_bytes())
        if "position" not in order:  # from a release in which the batch's size could not change
            order["position"] = order["dealt"] * self.run.read_manifest()["config"]["train"]["prompts_per_step"]
        return order

    def read_optimizer(self, step: int) -> dict[str, Any]:
        import torch  # which takes seconds, and finding a checkpoint needs none of it

        file = self.path(step) / OPTIMIZER
        try:
            return torch.load(file, map_location="cpu", weights_only=True)
        except Exception as error:  # a pickle can raise nearly anything
            raise UserError(
                f"{file} cannot be read: {first_line(error)}. Move {file.parent.name} out of the run folder to "
                "resume from the checkpoint before it."
            ) from error


def keep_for(dependent: RunFolder, model: Path) -> None:
    """If `model` is a checkpoint in its run's folder, see to it that the run never prunes it."""
    home, record = RunFolder(model.resolve().parent), read_record(model)
    if not (record and home.started and model.resolve().name.startswith("step-")):
        return
    line = {"step": record["step"], "folder": str(dependent.path)}
    try:
        if line not in home.stream(DEPENDENTS):
            home.append(DEPENDENTS, [line])
    except OSError as error:
        warn(f"This run needs {model}, and cannot tell that one's run to keep it: {error.strerror}. Keep a copy.")


def write_record(folder: Path, record: Mapping[str, Any], patterns: Collection[str] = ("*",)) -> None:
    """Comes last, since it covers the other files."""
    paths = (path for pattern in patterns for path in folder.rglob(pattern) if path.is_file())
    names = sorted(path.relative_to(folder).as_posix() for path in paths)
    content = {**record, "files": _checksums(folder, names)}
    (folder / RECORD).write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")
    follow_umask(folder, folder / RECORD)


def follow_umask(folder: Path, ordinary: Path) -> None:
    """safetensors lets only the owner read its files, and a copied file keeps the mode of its source."""
    for path in folder.rglob("*"):
        if path.is_file() and path.stat().st_mode != ordinary.stat().st_mode:
            shutil.copymode(ordinary, path)


def read_record(folder: Path) -> dict[str, Any] | None:
    """None if it is missing or damaged."""
    try:
        record = json.loads((folder / RECORD).read_bytes())
    except (OSError, ValueError, RecursionError):
        return None
    return None if misshapen(record, CheckpointRecord) else record


def altered_file(folder: Path, files: Mapping[str, Any]) -> str | None:
    """What is wrong with the first of `files` that is not as it was written."""
    if missing := [name for name in files if not (folder / name).is_file()]:
        return f"{missing[0]} is missing"
    found = _checksums(folder, files)
    return next((f"{name} is cut or altered" for name in found if found[name] != files[name]), None)


def _checksums(folder: Path, names: Collection[str]) -> dict[str, dict[str, int]]:
    def checksum(name: str) -> dict[str, int]:
        crc = 0
        with (folder / name).open("rb") as file:
            while block := file.read(2**22):
                crc = zlib.crc32(block, crc)
            return {"bytes": file.tell(), "crc32": crc}

    with ThreadPoolExecutor() as pool:
        return dict(zip(names, pool.map(checksum, names), strict=True))


def _delete_within(root: Path, names: Collection[str]) -> None:
    # A path that resolves to itself passes through no link, Windows junction or `..`.
    files = [file for name in names if (file := root / name).resolve() == file and file.is_relative_to(root)]
    for file in files:
        file.unlink(missing_ok=True)
    for folder in sorted({file.parent for file in files}, reverse=True):
        with suppress(OSError):  # it holds someone else's files
            folder.rmdir()
