"""A run's settings as it stores them, and which of them are frozen once it has started."""

import json
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

import yaml

from rlvr.config import Config, flatten

# What a resume may change. Data files may move, because their content is compared instead.
_RESUMABLE = (
    "checkpoint.",
    "data.dev_path",
    "data.path",
    "data.sealed",
    "deterministic",
    "device",
    "eval.baseline",
    "eval.by",
    "eval.every",
    "eval.k",
    "probe.",
    "resume",
    "reward.allow_change",
    "rollout.cache_gib",
    "rollout.cuda_graphs",
    "rollout.kernels",
    "run.dir",
    "train.micro_batch_tokens",
    "train.recompute",
    "train.steps",
    "wandb.",
)


def settings(config: Config) -> dict[str, Any]:
    """The config as plain mappings and lists."""
    return json.loads(json.dumps(asdict(config)))


def as_yaml(config: Config) -> str:
    return yaml.safe_dump(settings(config), sort_keys=False, allow_unicode=True)


def recorded_settings(manifest: Mapping[str, Any]) -> dict[str, Any]:
    """By dotted key: what the run started with, and over that what each resume changed."""
    recorded = flatten(manifest["config"])
    for resume in manifest["resumes"]:
        recorded |= resume["changed"]
    return recorded


def frozen(flat: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in flat.items() if not key.startswith(_RESUMABLE)}


def differences(before: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    """In words. Only the keys of `before` count, so a key that a later release adds is no difference."""
    before, now = flatten(before), flatten(now)
    return [
        f"{key} was {value!r:.200}, and is now {now.get(key)!r:.200}"
        for key, value in before.items()
        if now.get(key) != value
    ]
