"""Rebuilds the value that a program returned. That happens outside the sandbox, so its cost has limits of its own."""

from collections.abc import Iterable
from typing import Any

MAX_DEPTH = 100
MAX_ALIKE = 256  # different items of one set, or keys of one dict, that have the same hash


class TooCostly(ValueError):
    """The value is past a limit."""


def decode(value: Any, depth: int = 0) -> object:
    """Undoes `runner.encode`."""
    if isinstance(value, dict):
        raise TypeError("the runner writes no JSON object")
    if not isinstance(value, list):
        return value
    kind, content = value
    if kind == "int":
        return int(content, 16)
    if kind == "bytes":
        return bytes.fromhex(content)
    if kind == "complex":
        return complex(*content)
    if depth >= MAX_DEPTH:
        raise TooCostly
    items: list[Any] = [decode(item, depth + 1) for item in content]
    if kind in ("set", "frozenset", "dict"):
        check_hashes([key for key, _ in items] if kind == "dict" else items)
    return {"list": list, "tuple": tuple, "set": set, "frozenset": frozenset, "dict": dict}[kind](items)


def check_hashes(items: Iterable[object]) -> None:
    """A set of n items with one hash takes n * n steps to build."""
    by_hash: dict[str, list[object]] = {}
    for item in items:
        alike = by_hash.setdefault(hex(hash(item)), [])
        if item not in alike:
            alike.append(item)
            if len(alike) > MAX_ALIKE:
                raise TooCostly
