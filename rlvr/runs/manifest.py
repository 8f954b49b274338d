"""A run's record of what it trained on and what it ran on. That never changes; each resume adds to it."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from importlib.metadata import PackageNotFoundError, version
from platform import python_version
from typing import Any

import torch

from rlvr.config import Config
from rlvr.config.schema import as_settings
from rlvr.console import warn
from rlvr.data.problems import BadRow
from rlvr.models.folder import ModelFolder, content_sha256
from rlvr.runs.history import History
from rlvr.runs.resume import Resume
from rlvr.runs.settings import differences, dotted, recorded_settings
from rlvr.runs.stored import has_user_code

_PACKAGES = ("rlvr", "torch", "transformers", "tokenizers")


def new_manifest(
    run_id: str,
    command: str,
    config: Config,
    entry: Mapping[str, Any],
    folder: ModelFolder,
    inherited: History,
    dropped: Sequence[BadRow],
) -> dict[str, Any]:
    """`entry` says what the run is running on, and identifies its code and its data."""
    sha256 = None if folder.commit else content_sha256(folder.path)
    return {
        "run_id": run_id,
        "command": command,
        "model": {"name": config.model.name, "commit": folder.commit, "sha256": sha256},
        "ancestors": [stage.model_dump(include={"run_id", "command", "step"}) for stage in inherited.stages],
        **entry,
        "dropped_rows": list(map(asdict, dropped)),
        "config": as_settings(config),
        "resumes": [],
    }


def resumed_manifest(
    resume: Resume, config: Config, entry: Mapping[str, Any], allow_change: bool, dropped: Sequence[BadRow]
) -> dict[str, Any]:
    manifest = resume.stored.manifest
    before = recorded_settings(manifest)
    changed = {key: value for key, value in dotted(config).items() if before.get(key, ...) != value}
    resumed = {"step": resume.step, **entry, "changed": changed}
    if allow_change and has_user_code(entry):
        resumed["allow_change"] = True
    if resume.reread:
        resumed |= {"reread": list(resume.reread), "dropped_rows": list(map(asdict, dropped))}
    going_on = {key: value for key, value in manifest.items() if key != "ended_by"}
    return {**going_on, "resumes": [*manifest["resumes"], resumed]}


def warn_of_new_setup(resume: Resume, setup: Mapping[str, Any]) -> None:
    if resume.step and (changes := differences({key: resume.stored.latest(key) for key in setup}, setup)):
        warn(f"The set-up has changed, so rounding may differ from an unbroken run's: {'; '.join(changes)}.")


def describe_machine(device: torch.device, dtype: torch.dtype) -> dict[str, Any]:
    on_cpu = device.type == "cpu"
    return {
        "versions": {"python": python_version(), **{name: _version(name) for name in _PACKAGES}},
        "device": str(device),
        "device_name": "cpu" if on_cpu else torch.cuda.get_device_name(device),
        "cpu": f"{torch.backends.cpu.get_cpu_capability()}, {torch.get_num_threads()} threads" if on_cpu else None,
        "dtype": str(dtype).removeprefix("torch."),
    }


def _version(package: str) -> str | None:
    try:
        return version(package)
    except PackageNotFoundError:  # run from a checkout that was never installed
        return None
