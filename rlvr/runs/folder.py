"""A run folder: its config, manifest and logs."""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import asdict, dataclass
from datetime import datetime
from itertools import count
from pathlib import Path
from typing import Any

import yaml

from rlvr.config import Config, flatten
from rlvr.errors import UserError, first_line

FORMAT_VERSION = 1
METRICS, ROLLOUTS, EVALS = "metrics.jsonl", "rollouts.jsonl", "evals.jsonl"
_CONFIG, _MANIFEST = "config.yaml", "manifest.json"
# What a resume may change. Data files may move, because their content is compared instead.
_RESUMABLE = (
    "checkpoint.",
    "data.dev_path",
    "data.path",
    "device",
    "eval.every",
    "resume",
    "rollout.cache_gib",
    "rollout.cuda_graphs",
    "run.dir",
    "train.micro_batch_tokens",
    "train.steps",
    "wandb.",
)


def settings(config: Config) -> dict[str, Any]:
    """The config as plain mappings and lists."""
    return json.loads(json.dumps(asdict(config)))


def as_yaml(config: Config) -> str:
    return yaml.safe_dump(settings(config), sort_keys=False, allow_unicode=True)


def new_run_path() -> Path:
    """Claim a new folder under `checkpoints/`."""
    stamp = f"{datetime.now():%Y-%m-%d-%H%M%S}"
    paths = (Path("checkpoints", stamp if number == 1 else f"{stamp}-{number}") for number in count(1))
    while True:
        try:
            (path := next(paths)).mkdir(parents=True)
        except FileExistsError:
            continue
        return path.absolute()


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @property
    def started(self) -> bool:
        return (self.path / _MANIFEST).is_file()

    def check_unused(self) -> None:
        if self.started:
            raise UserError(f"{self.path} already holds a run. Add resume=auto to continue it, or change run.dir.")
        if self.path.exists() and (not self.path.is_dir() or any(self.path.iterdir())):
            raise UserError(f"run.dir={self.path} exists and is not an empty folder. Choose another.")

    def check_same_settings(self, config: Config) -> None:
        stored, given = flatten(self.read_settings()), flatten(settings(config))
        changes = [
            f"{key} was {stored[key]!r}, and is now {value!r}"
            for key, value in given.items()
            if stored.get(key, value) != value and not key.startswith(_RESUMABLE)
        ]
        if changes:
            raise UserError(
                f"{self.path} cannot be resumed with other settings: {'; '.join(changes)}. Restore them, or start "
                "a new run from a checkpoint with model.name."
            )

    def write(self, config: Config, manifest: Mapping[str, Any]) -> None:
        self.path.mkdir(parents=True, exist_ok=True)
        self._replace(_CONFIG, as_yaml(config))
        self._replace(_MANIFEST, json.dumps({"format_version": FORMAT_VERSION, **manifest}, indent=2) + "\n")
        for log in (METRICS, ROLLOUTS, EVALS):
            (self.path / log).touch()

    def read_settings(self) -> dict[str, Any]:
        return self._read(_CONFIG, yaml.safe_load)

    def read_manifest(self) -> dict[str, Any]:
        manifest = self._read(_MANIFEST, json.loads)
        if manifest.get("format_version") != FORMAT_VERSION:
            raise UserError(
                f"{self.path} has format version {manifest.get('format_version')}, and this rlvr reads "
                f"{FORMAT_VERSION}. Upgrade rlvr."
            )
        return manifest

    def append(self, log: str, records: Iterable[Mapping[str, Any]]) -> None:
        with (self.path / log).open("a", encoding="utf-8") as file:
            file.writelines(json.dumps(record, allow_nan=False) + "\n" for record in records)

    def records(self, log: str) -> list[dict[str, Any]]:
        return [record for record, _ in self._scan(log)]

    def rewind(self, step: int) -> None:
        """Forget what was logged after `step`: those steps are about to be taken again."""
        ends = {
            log: max((end for record, end in self._scan(log) if record["step"] <= step), default=0)
            for log in (METRICS, ROLLOUTS, EVALS)
        }
        for log, end in ends.items():
            with (self.path / log).open("r+b") as file:
                file.truncate(end)

    def _scan(self, log: str) -> Iterator[tuple[dict[str, Any], int]]:
        """Each record and the offset of its end. A last line that a kill cut short is passed over."""
        end = 0
        with (self.path / log).open("rb") as file:
            for number, line in enumerate(file, 1):
                end += len(line)
                if not line.endswith(b"\n") or not line.strip():
                    continue
                try:
                    record = json.loads(line)
                    int(record["step"])
                except (ValueError, KeyError, TypeError) as error:
                    raise UserError(f"{self.path / log}, line {number} is damaged. Restore or delete it.") from error
                yield record, end

    def _read(self, name: str, parse: Callable[[bytes], Any]) -> dict[str, Any]:
        try:
            return dict(parse((self.path / name).read_bytes()))
        except (OSError, ValueError, TypeError, yaml.YAMLError) as error:
            raise UserError(f"{self.path / name} cannot be read: {first_line(error)}. Restore it.") from error

    def _replace(self, name: str, text: str) -> None:
        partial = self.path / f"{name}.partial"
        partial.write_text(text, encoding="utf-8")
        partial.replace(self.path / name)
