"""A checkpoint is a Hugging Face folder of the master weights, the rest of the run's state, and a record of both."""

import hashlib
import json
import os
import re
import shutil
import zlib
from collections.abc import Collection, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any

import torch

from rlvr.algo.curriculum import PromptSampler
from rlvr.errors import ResumableError, UserError, first_line
from rlvr.learner.optimizer import Optimizer
from rlvr.models.policy import Policy
from rlvr.runs.folder import RunFolder, flush_to_disk

_OPTIMIZER, _ORDER, _RECORD, _PARTIAL = "optimizer.pt", "order.json", "checkpoint.json", ".saving"


@dataclass
class RunState:
    """All that a checkpoint saves. Randomness follows from the seed and the step, so it has no state."""

    step: int  # the last that was taken
    policy: Policy
    optimizer: Optimizer
    prompts: PromptSampler


def provenance(manifest: Mapping[str, Any]) -> dict[str, Any]:
    """What a checkpoint records of the run that wrote it."""
    unchanging = {key: value for key, value in manifest.items() if key not in ("format_version", "resumes")}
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
        with suppress(OSError, ValueError, KeyError, TypeError):
            record = json.loads((self.path(step) / _RECORD).read_bytes())
            if (record["run_id"], record["step"]) == (self.run_id, step) and isinstance(record["files"], dict):
                return record
        return None

    def fault(self, step: int) -> str | None:
        """Why the checkpoint cannot be trusted, or None if every byte is as it was written."""
        if (record := self.record(step)) is None:
            return f"its {_RECORD} is missing, damaged or another run's"
        if missing := [name for name in record["files"] if not (self.path(step) / name).is_file()]:
            return f"{missing[0]} is missing"
        found = _checksums(self.path(step), record["files"])
        return next((f"{name} is cut or altered" for name in found if found[name] != record["files"][name]), None)

    def save(self, state: RunState, origin: Mapping[str, Any]) -> None:
        """The folder gets its name only when it, and the logs up to its step, are safely on the disk."""
        step, partial = state.step, self.run.path / _PARTIAL
        shutil.rmtree(partial, ignore_errors=True)
        try:
            partial.mkdir()
            state.policy.save(partial, state.optimizer.masters)
            torch.save(state.optimizer.state_dict(), partial / _OPTIMIZER)
            (partial / _ORDER).write_text(json.dumps(state.prompts.state()) + "\n", encoding="utf-8")
            names = sorted(each.relative_to(partial).as_posix() for each in partial.rglob("*") if each.is_file())
            record = {"step": step, **origin, "files": _checksums(partial, names)}
            (partial / _RECORD).write_text(json.dumps(record, indent=2) + "\n", encoding="utf-8")
            for path in (*partial.rglob("*"), partial):
                flush_to_disk(path)
            self.run.flush_logs()
            if os.path.lexists(self.path(step)):
                self.set_aside(step)
            partial.rename(self.path(step))
            flush_to_disk(self.run.path)
        except Exception as error:  # on a full disk, torch, safetensors and tokenizers each raise their own
            shutil.rmtree(partial, ignore_errors=True)
            raise ResumableError(
                f"{self.path(step)} cannot be written: {first_line(error)}. Free disk space, then resume; "
                "older checkpoints are intact."
            ) from error

    def set_aside(self, step: int) -> Path:
        names = (self.run.path / f"unusable-{self.path(step).name}-{number}" for number in count(1))
        return self.path(step).rename(next(name for name in names if not os.path.lexists(name)))

    def prune(self, keep: int, best: int | None) -> None:
        """Delete the files that this run wrote for all but the newest `keep` and the best. Others' files stay."""
        records = {step: record for step in self.steps() if (record := self.record(step))}
        for step in [*records][:-keep]:
            if step != best:
                # The record goes last, so that pruning which a kill cuts short is finished by the next.
                _delete_within(self.run.path.resolve() / self.path(step).name, [*records[step]["files"], _RECORD])

    def restore(self, step: int, state: RunState) -> None:
        """All but the weights, since the policy is loaded from the checkpoint's folder."""
        state.optimizer.load_state_dict(self.read_optimizer(step))
        state.prompts = state.prompts.restored(json.loads((self.path(step) / _ORDER).read_bytes()))
        state.step = step

    def read_optimizer(self, step: int) -> dict[str, Any]:
        file = self.path(step) / _OPTIMIZER
        try:
            return torch.load(file, map_location="cpu", weights_only=True)
        except Exception as error:  # a pickle can raise nearly anything
            raise UserError(
                f"{file} cannot be read: {first_line(error)}. Move {file.parent.name} out of the run folder to "
                "resume from the checkpoint before it."
            ) from error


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
