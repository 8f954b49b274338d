"""The manifest's entries that say what a run trained on, and what it ran on."""

import hashlib
from collections.abc import Sequence
from importlib.metadata import PackageNotFoundError, version
from platform import python_version
from typing import Any

import torch

from rlvr.config import Config
from rlvr.data.dataset import Dataset, content_hash
from rlvr.types import Group, Prompt

_PACKAGES = ("rlvr", "torch", "transformers", "tokenizers")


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
