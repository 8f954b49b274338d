"""A run's record of what it trained on and what it ran on. That never changes; each resume adds to it."""

import hashlib
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from importlib.metadata import PackageNotFoundError, version
from platform import python_version
from typing import Any

import torch

from rlvr.config import Config, flatten
from rlvr.config.schema import as_settings
from rlvr.console import warn
from rlvr.data.dataset import Dataset, content_hash
from rlvr.models.folder import ModelFolder, content_sha256
from rlvr.runs.resume import Resume
from rlvr.runs.settings import differences, recorded_settings
from rlvr.types import Group, Prompt

_PACKAGES = ("rlvr", "torch", "transformers", "tokenizers")


def new_manifest(
    command: str,
    config: Config,
    setup: Mapping[str, Any],
    code: Mapping[str, Any],
    folder: ModelFolder,
    data: Dataset[Prompt],
    targets: Sequence[Group],
) -> dict[str, Any]:
    """`setup` says what the run is running on, and `code` identifies its reward and the user's functions."""
    return {
        "run_id": uuid.uuid4().hex[:12],
        "command": command,
        **setup,
        "model": {
            "name": config.model.name,
            "commit": folder.commit,
            "sha256": None if folder.commit else content_sha256(folder.path),
        },
        "stop_ids": list(folder.tokenizer.stop_ids),
        **code,
        **data_record(config, data),
        **targets_record(targets),
        "data_sources": data.sources,
        "dropped_rows": [asdict(row) for row in data.dropped],
        "config": as_settings(config),
        "resumes": [],
    }


def resumed_manifest(
    resume: Resume, config: Config, setup: Mapping[str, Any], code: Mapping[str, Any]
) -> dict[str, Any]:
    if resume.step and (changes := differences({key: resume.latest.get(key) for key in setup}, setup)):
        warn(f"The set-up has changed, so rounding may differ from an unbroken run's: {'; '.join(changes)}.")
    before = recorded_settings(resume.manifest)
    changed = {key: value for key, value in flatten(as_settings(config)).items() if before.get(key, ...) != value}
    entry = {"step": resume.step, **setup, **code, "changed": changed}
    return {**resume.manifest, "resumes": [*resume.manifest["resumes"], entry]}


def data_record(config: Config, data: Dataset[Prompt]) -> dict[str, Any]:
    """The manifest's entries that identify the problems."""
    whole_rows = config.reads_rows
    hashes = {
        name: {"problems": len(prompts), "sha256": content_hash([each.problem for each in prompts], whole_rows)}
        for name, prompts in (("train", data.train), ("dev", data.dev))
    }
    return {"data": hashes, "sealed": sealed_record(data.sealed)}


def targets_record(targets: Sequence[Group]) -> dict[str, Any]:
    """Of rlvr sft. They come from columns, or from another run, that the problems' hash does not cover."""
    ids = ascii([each.rollouts[0].completion.ids for each in targets]).encode()
    return {"targets": {"count": len(targets), "sha256": hashlib.sha256(ids).hexdigest()}} if targets else {}


def sealed_record(identities: frozenset[str]) -> dict[str, Any]:
    return {"problems": len(identities), "sha256": hashlib.sha256("".join(sorted(identities)).encode()).hexdigest()}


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
