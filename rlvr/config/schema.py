"""Plain settings to a checked `Config` and back, with pydantic's findings put in a user's words."""

import difflib
import json
from collections.abc import Iterator, Mapping
from dataclasses import asdict, is_dataclass
from functools import cache
from typing import Any, get_type_hints

from pydantic import TypeAdapter, ValidationError
from pydantic_core import ErrorDetails

from rlvr.config import Config, flatten, nest
from rlvr.errors import UserError, impossible

GROUPS = ("data", "prompt", "loss", "experiment")  # of presets, in the order in which they are applied
_RULES = {
    "bool_type": "true or false",
    "int_type": "a whole number",
    "float_type": "a finite number",
    "finite_number": "a finite number",
    "string_type": "text",
    "string_too_short": "text",
    "greater_than": "above {gt:g}",
    "greater_than_equal": "{ge:g} or more",
    "less_than": "below {lt:g}",
    "less_than_equal": "at most {le:g}",
    "dict_type": "a mapping",
    "dataclass_type": "a mapping",
    "value_error": "{error}",
}


def _leaves(section: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, kind in get_type_hints(section).items():
        if not name.startswith("_"):
            yield from _leaves(kind, f"{prefix}{name}.") if is_dataclass(kind) else [(prefix + name, kind)]


KEYS = dict(_leaves(Config))
TEXT_KEYS = frozenset(key for key, kind in KEYS.items() if kind in (str, str | None))
NAMES_KEYS = frozenset(key for key, kind in KEYS.items() if kind == str | tuple[str, ...] | None) | {"rollout.stop"}


def build_config(settings: Mapping[str, Any]) -> Config:
    """From dotted or nested keys. Those left out take their defaults."""
    flat = flatten(settings)
    if unknown := [key for key in flat if key not in KEYS]:
        raise unknown_key(unknown[0])
    try:
        return _validator().validate_python(nest(flat))
    except ValidationError as error:
        raise _explained(error.errors()[0]) from None


def as_settings(config: Config) -> dict[str, Any]:
    """As nested mappings and lists."""
    return json.loads(json.dumps(asdict(config)))


def unknown_key(key: str) -> UserError:
    if inside := [known for known in KEYS if known.startswith(f"{key}.")]:
        return UserError(f"{key} is a section, not a value. Set its keys: {', '.join(inside)}.")
    by_last_part = {known.rpartition(".")[2]: known for known in KEYS}
    close = difflib.get_close_matches(key.lower(), [*KEYS, *GROUPS], 1, 0.75) or [
        by_last_part[known] for known in difflib.get_close_matches(key.lower().rpartition(".")[2], by_last_part, 1)
    ]
    hint = f" Did you mean {close[0]}?" if close else ""
    return UserError(f"There is no setting called {key}.{hint} `rlvr train --cfg job` lists them all.")


@cache
def _validator() -> TypeAdapter[Config]:
    return TypeAdapter(Config)


def _explained(fault: ErrorDetails) -> UserError:
    key, kind, context = ".".join(map(str, fault["loc"])), fault["type"], fault.get("ctx", {})
    if kind == "unexpected_keyword_argument":
        return unknown_key(key)
    if kind == "missing":
        return UserError(f"{key} is not set. Set it.")
    if kind == "literal_error":
        choices = context["expected"].replace("'", "").replace(" or ", ", ")
        return impossible(key, fault["input"], f"one of {choices}")
    return impossible(key, fault["input"], _RULES[kind].format(**context) if kind in _RULES else fault["msg"])
