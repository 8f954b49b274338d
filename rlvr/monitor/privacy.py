"""A run's settings as other people may see them, in a report or on a tracker."""

import hashlib
import json
import re
from collections.abc import Mapping
from pathlib import PureWindowsPath
from typing import Any

from rlvr.config import flatten, nest

_PLACES = ("run.dir", "resume")  # they say where the run is, and nothing about it
_LOCAL_PATH = re.compile(r"[/\\~]|\.\.?[/\\]|[A-Za-z]:[/\\]|file:")


def own_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """By dotted key."""
    return {key: value for key, value in flatten(settings).items() if key not in _PLACES}


def tracked_settings(settings: Mapping[str, Any], with_text: bool) -> dict[str, Any]:
    """A prompt may hold problems and their answers. Its hash still tells two prompts apart."""
    public = without_paths(own_settings(settings))
    hashed = {key: _digest(value) for key, value in public.items() if is_text(key) and value and not with_text}
    return nest(public | {key: digest for key, digest in hashed.items() if not isinstance(public[key], int)})


def without_paths(value: Any, key: str = "") -> Any:
    """A path of this machine becomes its last part, however deep in `value` it lies."""
    if is_text(key):
        return value
    if isinstance(value, Mapping):
        return {name: without_paths(item, f"{key}.{name}" if key else name) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [without_paths(item, key) for item in value]
    # Windows' rules split at both kinds of slash.
    return PureWindowsPath(value).name if isinstance(value, str) and _LOCAL_PATH.match(value) else value


def is_text(key: str) -> bool:
    """Whether the model reads or writes it. Such text may begin with a slash, as /no_think does."""
    key = key.removeprefix("eval.")  # a comparison's name for how a checkpoint was scored
    return key == "rollout.stop" or (key.startswith("prompt.") and key not in ("prompt.chat", "prompt.file"))


def _digest(value: Any) -> str:
    return "sha256:" + hashlib.sha256(json.dumps(value).encode()).hexdigest()[:12]
