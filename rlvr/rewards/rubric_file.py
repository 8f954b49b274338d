"""Reads a rubric: a YAML list of named, weighted items."""

import math
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import regex
import yaml

from rlvr.errors import UserError, excerpt, first_line
from rlvr.text import read_text

MAX_BYTES = 2**16
MAX_ITEMS = 64
MAX_WEIGHT = 10**6
_KEYS = ("name", "weight", "contains", "matches", "question")


@dataclass(frozen=True)
class Item:
    name: str
    weight: float  # below 0, a penalty
    contains: str | None
    matches: str | None
    question: str | None
    origin: str


def read_rubric(path: str | None) -> list[Item]:
    if path is None:
        raise UserError("A rubric judge needs its rubric. Name the file with judge.rubric.")
    root = _parse(Path(path))
    if not (isinstance(root, yaml.SequenceNode) and 0 < len(root.value) <= MAX_ITEMS):
        raise UserError(f"{path} is not a rubric. Write a list of 1 to {MAX_ITEMS} items, each opening with `- name:`.")
    items: dict[str, Item] = {}
    for node in root.value:
        item = _item(f"{path}, line {node.start_mark.line + 1}", node)
        if items.setdefault(item.name, item) is not item:
            raise UserError(f"{item.origin}: another item is called {item.name} too. Rename one.")
    if all(item.weight < 0 for item in items.values()):
        raise UserError(f"{path} has only penalties. Give at least one item a weight above 0.")
    return list(items.values())


def _parse(path: Path) -> yaml.Node | None:
    """Nodes, not values: they know their lines, show a repeated key, and leave `007` and `no` as written."""
    try:
        if path.stat().st_size > MAX_BYTES:
            raise UserError(f"judge.rubric={path} is larger than {MAX_BYTES // 1024} KiB. Give the rubric's file.")
        # A letter and its accent as two characters, as macOS may paste them, would quietly never match.
        return yaml.compose(unicodedata.normalize("NFC", read_text(path)), yaml.SafeLoader)
    except OSError as error:
        raise UserError(f"judge.rubric={path} cannot be read: {error.strerror}. Check the path.") from error
    except (yaml.YAMLError, RecursionError) as error:
        line = f", line {mark.line + 1}" if (mark := getattr(error, "problem_mark", None)) else ""
        raise UserError(
            f"{path}{line}: it is not valid YAML ({getattr(error, 'problem', None) or first_line(error)}). "
            "Indent with spaces, and put patterns in single quotes."
        ) from error


def _item(origin: str, node: yaml.Node) -> Item:
    given: dict[str, str] = {}
    for key, text in _entries(origin, node):
        if key in given:
            raise UserError(f"{origin}: the item has {key} twice. Keep one, or start a new item with `- `.")
        given[key] = text
    name, contains, matches, question = (given.get(key) for key in ("name", "contains", "matches", "question"))
    if not (name and name.isidentifier()):
        found = f"the name {excerpt(name)}" if name else "no name"
        raise UserError(f"{origin}: the item has {found}. Give it a one-word name, such as `name: ran_tests`.")
    if matches:
        try:
            regex.compile(matches)
        except (regex.error, RecursionError, OverflowError) as error:
            cause = f"{excerpt(matches)} is not a regular expression ({first_line(error)})"
            raise UserError(f"{origin}: {cause}. Correct it, or use contains for plain text.") from error
    return Item(name, _weight(origin, given.get("weight", "1")), contains, matches, question, origin)


def _entries(origin: str, node: yaml.Node) -> Iterator[tuple[str, str]]:
    if not isinstance(node, yaml.MappingNode):
        raise UserError(f"{origin}: the item has no keys. Write it with {', '.join(_KEYS)}.")
    for key, value in node.value:
        name = key.value.strip().lower() if isinstance(key, yaml.ScalarNode) else "?"
        if name not in _KEYS:
            raise UserError(f"{origin}: an item has no key {excerpt(name)}. Choose from {', '.join(_KEYS)}.")
        if not (isinstance(value, yaml.ScalarNode) and value.value) or value.tag.startswith("!"):
            raise UserError(f"{origin}: {name} is not a piece of text. Fill it in, in single quotes.")
        if value.tag != "tag:yaml.org,2002:null":
            # `\b` in double quotes is a backspace, as in "\boxed", and would quietly never match.
            if regex.search(r"[\x00-\x08\x0b\x0c\x0e-\x1f]", value.value):
                raise UserError(
                    f"{origin}: {name} has a control character. Put text with a backslash in single quotes."
                )
            yield name, value.value.removesuffix("\n") if value.style in ("|", ">") else value.value


def _weight(origin: str, text: str) -> float:
    try:
        weight = float(text)
    except ValueError:
        weight = math.nan
    if not 1 / MAX_WEIGHT <= abs(weight) <= MAX_WEIGHT:
        raise UserError(
            f"{origin}: the weight {excerpt(text)} is not possible. Write a number such as 2, 0.5 or -1, "
            f"of a size from 1/{MAX_WEIGHT:,} to {MAX_WEIGHT:,}."
        )
    return weight
