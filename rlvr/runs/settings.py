"""A run's settings as it stores them, and which of them are frozen once it has started."""

import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import yaml

from rlvr.config import Config, flatten
from rlvr.config.schema import as_settings
from rlvr.config.training import LossConfig
from rlvr.config.values import each_of
from rlvr.errors import MissingObject
from rlvr.types import OBJECT, Objects

# What a resume may change, though the steps that follow then train or are measured in another way.
RATE_AND_BATCH = (
    "optim.decay",
    "optim.lr",
    "optim.scheduler",
    "optim.warmup_steps",
    "rollout.group_size",
    "train.prompts_per_step",
)
MEASURE = ("eval.limit", "eval.samples", "eval.temperature")
LENGTH = ("eval.patience", "train.max_minutes", "train.max_updates", "train.steps")
# Where files lie, and how the work is carried out. None of it makes one experiment another.
CIRCUMSTANCES = (
    "data.dev_path",
    "data.path",
    "deterministic",
    "device",
    "judge.",
    "probe.",
    "reward.allow_change",
    "reward.concurrency",
    "reward.repeatable",
    "reward.timeout",
    "rollout.cache_gib",
    "rollout.cuda_graphs",
    "rollout.kernels",
    "rollout.speculate",
    "sft.rollouts",
    "train.micro_batch_tokens",
    "train.recompute",
)
# All that a resume may change. Files may move, because their content is compared instead.
_RESUMABLE = (
    *CIRCUMSTANCES,
    *RATE_AND_BATCH,
    *LENGTH,
    "checkpoint.",
    "data.sealed",
    "eval.",
    "log.",
    "resume",
    "run.dir",
    "wandb.",
)
PATHS = ("model.name", "data.path", "data.dev_path", "data.sealed", "judge.", "sft.rollouts")
# A stored run keeps these, though its command would now mean another value.
FORMER_DEFAULTS: Mapping[str, Any] = {"deterministic": False, "prompt.chat": False, "reward.version": 1}


def as_yaml(config: Config) -> str:
    return yaml.safe_dump(as_settings(config), sort_keys=False, allow_unicode=True)


def recorded_settings(manifest: Mapping[str, Any]) -> dict[str, Any]:
    """By dotted key: what the run started with, and over that what each resume changed."""
    recorded = flatten(manifest["config"])
    for resume in manifest["resumes"]:
        recorded |= resume["changed"]
    return recorded


def dotted(config: Config) -> dict[str, Any]:
    return flatten(as_settings(config))


def only(settings: Mapping[str, Any], prefixes: tuple[str, ...]) -> dict[str, Any]:
    return {key: value for key, value in settings.items() if key.startswith(prefixes)}


def relocated(settings: Mapping[str, Any], run: Path) -> dict[str, Any]:
    """If the run has moved to `run`, a file that is gone is looked for where it would be had it moved along."""

    def found(path: Any) -> Any:
        if isinstance(path, list):
            return list(map(found, path))
        if not (isinstance(path, str) and Path(path).is_absolute() and not Path(path).exists()):
            return path
        with suppress(ValueError):  # on Windows, another drive
            moved = os.path.normpath(run.absolute() / os.path.relpath(path, settings.get("run.dir") or run))
            return moved if Path(moved).exists() else path
        return path

    return {key: found(value) if key.startswith(PATHS) else value for key, value in settings.items()}


def objects_named(config: Config) -> list[str]:
    """The names in the config that stand for Python objects."""
    reward, loss = config.reward, config.loss
    names = [
        config.model.name,
        *each_of(config.data.path),
        *each_of(config.data.dev_path),
        config.env.name,
        loss.advantages,
        loss.function,
    ]
    names += [reward.name, reward.function, *(component.reward for component in reward.components), *reward.monitors]
    names += config.env.tools
    names += reward.by_source.values()
    return [name for name in names if name and name.startswith(OBJECT)]


def check_objects(command: str, config: Config, objects: Objects) -> None:
    if command == "eval":  # it takes no step
        config = replace(config, loss=LossConfig())
    given = {*objects.models, *objects.data, *objects.code}
    if missing := [name.removeprefix(OBJECT) for name in objects_named(config) if name not in given]:
        resumes = f'make the same call of rlvr.{command}, with "resume": "auto" and its "run.dir" in settings'
        cure = "pass them to rlvr.evaluate" if command == "eval" else resumes
        raise MissingObject(
            f"This run was given Python objects, which its folder does not hold: {', '.join(missing)}. "
            f"From Python, {cure}."
        )


def frozen(flat: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in flat.items() if not key.startswith(_RESUMABLE) or key == "data.sealed_size"}


def comparable(config: Config) -> dict[str, Any]:
    """By dotted key, the settings that do not depend on the machine."""
    local = (*PATHS, "device", "log.", "resume", "run.dir", "wandb.")
    return {key: value for key, value in dotted(config).items() if not key.startswith(local)}


def differences(before: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    """In words. Only the keys of `before` count, so a key that a later release adds is no difference."""
    before, now = flatten(before), flatten(now)
    return [
        f"{key} was {value!r:.200}, and is now {now.get(key)!r:.200}"
        for key, value in before.items()
        if now.get(key) != value
    ]
