"""The presets in `configs/`, for callers that have no command line.

Hydra reads the same files, but it keeps its search path in a global, which a script that is itself a Hydra
application has already taken. A test holds the two readings equal.
"""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import yaml

from rlvr.config import flatten
from rlvr.config.inputs import PromptConfig, for_source
from rlvr.config.schema import GROUPS
from rlvr.errors import UserError

_PACKAGE = Path(__file__).resolve().parents[1]
# A wheel carries the configs inside the package; a checkout has them beside it.
CONFIGS = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"
_TASKS = ("boxed", "code", "countdown")  # each is a prompt, and the start of the names of its rewards


def with_presets(command: str, settings: Mapping[str, Any]) -> dict[str, Any]:
    """By dotted key: the presets that `settings` choose, as in `"prompt": "plain"`, under the rest of `settings`."""
    flat = flatten(settings)
    chosen = {group: name for group in GROUPS if (name := flat.pop(group, None)) is not None}
    if "experiment" in chosen:
        chosen = _read("experiment", chosen["experiment"])[1] | chosen
    found = _read("command", command)[0] if command == "sft" else {}
    for group in GROUPS:
        found |= _read(group, chosen[group])[0] if group in chosen else {}
    return found | flat


def named_by(experiment: object) -> set[str]:
    """An experiment that is about a preset's problems names it as `data=` would, and so keeps its seal."""
    packaged = experiment in [file.stem for file in (CONFIGS / "experiment").glob("*.yaml")]
    return {"data.name"} if packaged and "data" in _read("experiment", str(experiment))[1] else set()


def with_task_templates(prompt: PromptConfig, routes: Mapping[str, str]) -> PromptConfig:
    """For a prompt that the user has not chosen: each source is asked for what its built-in reward reads."""
    templates = {task: _read("prompt", task)[0].get("prompt.template", PromptConfig.template) for task in _TASKS}
    if prompt.template not in templates.values():
        return prompt
    wanted = {
        source: templates.get(reward.partition("_")[0] if reward.isidentifier() else "", prompt.template)
        for source, reward in routes.items()
    }
    rest = wanted.pop("*", prompt.template)
    added = {
        source: text for source, text in wanted.items() if text != rest and not for_source(prompt.by_source, source)
    }
    return replace(prompt, template=rest, by_source=added | prompt.by_source)


def unknown_preset(group: str, name: object, options: list[str]) -> UserError:
    hint = " For a file of your own, use data.path=FILE; for a hub data set, data.hub=OWNER/NAME." * (group == "data")
    choices = f"Choose from {', '.join(sorted(options))}." if options else "Check its name."
    return UserError(f"There is no config {f'{group}/' if group else ''}{name}. {choices}{hint}")


def _read(group: str, name: str) -> tuple[dict[str, Any], dict[str, str]]:
    """The preset's settings, and the presets that it chooses in other groups."""
    files = {file.stem: file for file in (CONFIGS / group).glob("*.yaml")}
    if not isinstance(name, str) or name not in files:
        raise unknown_preset(group, name, [*files])
    text = files[name].read_text(encoding="utf-8")
    preset, settings, chosen = yaml.safe_load(text) or {}, dict[str, Any](), dict[str, str]()
    for entry in preset.pop("defaults", []):
        if isinstance(entry, str):  # a sibling that this one builds on
            settings, chosen = _read(group, entry)
        else:
            chosen |= {key.removeprefix("override /"): choice for key, choice in entry.items()}
    return settings | flatten(preset, "" if text.startswith("# @package _global_") else f"{group}."), chosen
