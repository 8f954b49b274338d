"""Checks composed settings against the config's dataclasses. Hydra alone would accept `+stesp=1`."""

import difflib
import math
from collections.abc import Iterator
from dataclasses import MISSING, fields, is_dataclass
from types import NoneType, UnionType
from typing import Any, Literal, get_args, get_origin, get_type_hints

from rlvr.config import Config
from rlvr.errors import UserError

_WANTED = {bool: "true or false", int: "a whole number", float: "a finite number", str: "text"}
GROUPS = ("experiment", "data", "prompt", "loss")
DEFAULTS_LIST = "`defaults: [train, _self_]`"


def _leaves(section: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, kind in get_type_hints(section).items():
        yield from _leaves(kind, f"{prefix}{name}.") if is_dataclass(kind) else [(prefix + name, kind)]


KEYS = dict(_leaves(Config))
TEXT_KEYS = frozenset(key for key, kind in KEYS.items() if kind in (str, str | None))


def unknown_key(key: str) -> UserError:
    by_last_part = {each.rpartition(".")[2]: each for each in KEYS}
    close = difflib.get_close_matches(key.lower(), [*KEYS, *GROUPS], 1, 0.75) or [
        by_last_part[each] for each in difflib.get_close_matches(key.lower().rpartition(".")[2], by_last_part, 1)
    ]
    hint = f" Did you mean {close[0]}?" if close else ""
    return UserError(f"There is no setting called {key}.{hint} `rlvr train --cfg job` lists them all.")


def build_config(settings: dict[str, Any]) -> Config:
    return _build(Config, settings, "")


def _build(kind: Any, value: Any, key: str) -> Any:
    options = get_args(kind)
    if is_dataclass(kind):
        return _build_section(kind, value, key)
    if get_origin(kind) is UnionType and NoneType in options:
        return None if value is None else _build(options[0], value, key)
    if get_origin(kind) is Literal:
        if value in options:
            return value
        wanted = f"one of {', '.join(options)}"
    elif get_origin(kind) is tuple:
        items = value if isinstance(value, list) else [] if value is None else [value]
        return tuple(_build(options[0], item, f"{key}.{index}") for index, item in enumerate(items))
    elif _fits(kind, value):
        return kind(value)
    else:
        wanted = _WANTED[kind]
    raise UserError(f"{key}={value!r:.80} is not possible: it must be {wanted}.")


def _build_section(section: Any, value: Any, key: str) -> Any:
    kinds, prefix = get_type_hints(section), f"{key}." if key else ""
    if not isinstance(value, dict):
        raise UserError(f"{key} is a section, not a value. Set its keys: {', '.join(prefix + name for name in kinds)}.")
    for name, content in value.items():
        if name not in kinds:
            inner = f".{next(iter(content))}" if isinstance(content, dict) and content else ""
            raise unknown_key(f"{prefix}{name}{inner}")
    # A section's defaults are in the YAML files; those of a list's items, such as a component's weight, cannot be.
    optional = {each.name for each in fields(section) if each.default is not MISSING and key[-1:].isdigit()}
    if missing := [name for name in kinds if name not in value and name not in optional]:
        raise UserError(
            f"{prefix}{missing[0]} is not set. Set it; a config of your own gets the defaults by starting with "
            f"{DEFAULTS_LIST}."
        )
    return section(**{name: _build(kind, value[name], prefix + name) for name, kind in kinds.items() if name in value})


def _fits(kind: type, value: Any) -> bool:
    if kind is bool or isinstance(value, bool):
        return type(value) is kind
    if kind is str:
        return isinstance(value, str | int) and value != ""
    if isinstance(value, int):
        return abs(value) < 2**63
    return isinstance(value, float) and math.isfinite(value) and (kind is float or value.is_integer())
