"""The splits that a config names: a preset's or the user's own, with whatever `data.sealed` adds."""

import hashlib
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, zip_longest
from pathlib import Path
from typing import Any

from rlvr.config.inputs import DataConfig
from rlvr.config.values import each_of
from rlvr.data.damage import with_backslashes
from rlvr.data.files import read_rows, without_suffixes
from rlvr.data.hub import download, names_hub, parse_hub
from rlvr.data.in_memory import object_rows
from rlvr.data.overlap import ProblemSet
from rlvr.data.presets import GENERATED, Splits, preset_splits
from rlvr.data.problems import (
    ANSWER_COLUMNS,
    PROMPT_COLUMNS,
    BadRow,
    Entry,
    Fields,
    identity,
    sealed_statements,
    stating_keys,
    to_entries,
    user_turns,
)
from rlvr.data.rows import Row, find_columns
from rlvr.errors import UserError
from rlvr.rewards.cells import column_key
from rlvr.types import OBJECT, Problem

PRESET = "preset:"  # in data.sealed, `preset:math` stands for all that this preset seals
_Files = Mapping[str, Sequence[Entry]]  # by name


def read_splits(
    config: DataConfig,
    fields: Fields,
    wanted: Collection[str],
    given: Mapping[str, Any],
    recorded: Sequence[Mapping[str, Any]] = (),
) -> Splits:
    """Of the user's files, only the `wanted` ones become problems: "train" or "all", "dev", "sealed".

    `recorded` are the sources of a stored run, whose hub data sets are read at the same commits.
    """
    main, dev = each_of(config.path or config.hub), each_of(config.dev_path)
    if config.holds_out and not main and config.name not in GENERATED:
        raise UserError("data.dev_size and data.sealed_size split data.path or data.hub; a preset is split already.")
    mixed = len(main) > 1 or len(dev) > 1
    reader = _Reader(config, replace(fields, by_source=fields.by_source or mixed), given, recorded)

    def preset(name: str) -> Splits:
        return given[name]() if name in given else preset_splits(name, config, recorded)

    splits = Splits([], [], [], {}, [])
    if main and (config.holds_out or {"train", "all"} & {*wanted}):
        role = "all" if "all" in wanted and not config.holds_out else "train"
        files = reader.entries(main, reader.rows(main, role, lambda _: bool(config.hub)), is_main=True)
        splits = _held_out(files, config.dev_size, config.sealed_size)
        splits = replace(splits, train=_in_turn(files)) if "all" in wanted else splits
    if dev and "dev" in wanted:
        splits = replace(splits, dev=_in_turn(reader.entries(dev, reader.rows(dev, "dev", names_hub))))
    # Before a preset's download, so that a mistake in a file's name is refused at once.
    names = [*dict.fromkeys(name for name in config.sealed if not name.startswith(PRESET))]
    sealed = reader.rows(names, "sealed", names_hub)
    origins, passages = dict[str, str](), ProblemSet()
    for name, rows in zip(names, sealed, strict=True):
        stated = list(sealed_statements(name, rows, reader.fields_of(rows, optional=True)))
        texts = {
            form: origin for statement, origin in stated for form in {statement.text, with_backslashes(statement.text)}
        }
        origins |= {identity(text): origin for text, origin in texts.items()}
        chats = ((user_turns(statement.messages), (), origin) for statement, origin in stated if statement.goes_on)
        passages |= ProblemSet.of(texts) | ProblemSet.of_chats(chats)
    presets = [preset(name.removeprefix(PRESET)) for name in config.sealed if name not in names]
    for named in presets:
        origins, passages = origins | dict(named.origins), passages | named.seal
        reader.records += [record | {"role": "sealed"} for record in named.sources]
    if not main:
        splits = preset(config.name)
    if "sealed" in wanted and (main or not splits.sealed):
        of_presets = [] if splits.sealed else [item for named in presets for item in named.sealed]
        splits = replace(splits, sealed=[*splits.sealed, *_in_turn(reader.entries(names, sealed)), *of_presets])
    origins |= splits.origins
    sources = [*splits.sources, *reader.records]
    return replace(splits, origins=origins, passages=splits.passages | passages, sources=sources)


@dataclass
class _Reader:
    """Reads the user's files, hub data sets and objects, and keeps a record of each."""

    config: DataConfig
    fields: Fields
    given: Mapping[str, Any]
    recorded: Sequence[Mapping[str, Any]]
    records: list[dict[str, str]] = field(default_factory=list)

    def rows(self, names: Sequence[str], role: str, on_hub: Callable[[str], bool]) -> list[list[Row]]:
        if twice := [name for name, count in Counter(names).items() if count > 1]:
            raise UserError(f"{twice[0]} is in the list of files twice. Name it once.")
        named = [*map(column_key, each_of(self.config.prompt_field))]
        alone = role in ("train", "all") and len(names) == 1
        prompts = (
            named if named and alone else [*named, *PROMPT_COLUMNS, *stating_keys(self.fields.templates), "test_list"]
        )
        answers = [*map(column_key, each_of(self.config.answer_field)), *ANSWER_COLUMNS]
        found = []
        for name, label in zip(names, _labels(names), strict=True):
            if name.startswith(OBJECT):
                rows, record = object_rows(name.removeprefix(OBJECT), self.given[name]), {"object": name}
            elif on_hub(name):
                source = parse_hub(name).pinned(self.recorded)
                rows, record = download(source, "train" if role == "train" else None, prompts, answers)
            else:
                rows = read_rows(Path(name), prompts, answers, label)
                record = {"path": name, "sha256": _sha256(Path(name))}
            self.records.append(record | {"role": role})
            found.append(rows)
        return found

    def entries(self, names: Sequence[str], files: Sequence[Sequence[Row]], is_main: bool = False) -> _Files:
        """The settings describe the main files, or some of them. The rest may come from elsewhere."""
        for key in ("prompt_field", "answer_field", "source_field") if is_main and len(names) > 1 else ():
            for column in each_of(getattr(self.config, key)):
                if not any(_has(rows, column) for rows in files):
                    raise UserError(f"No file of data.path has a column called {column}. Correct data.{key}.")
        optional, sources = not is_main or len(names) > 1, _source_names(names)
        return {
            name: to_entries(name, rows, replace(self.fields_of(rows, optional), source=source))
            for name, rows, source in zip(names, files, sources, strict=True)
        }

    def fields_of(self, rows: Sequence[Row], optional: bool) -> Fields:
        def chosen(columns: Sequence[str]) -> str | None:
            return next((column for column in columns if column == columns[-1] or _has(rows, column)), None)

        prompt, answer = (chosen(each_of(named)) for named in (self.config.prompt_field, self.config.answer_field))
        source = self.config.source_field
        return replace(self.fields, prompt=prompt, answer=answer, source_column=source, optional=optional)


def _has(rows: Sequence[Row], column: str) -> bool:
    return any(find_columns([row.cells for row in rows], [column_key(column)]))


def _labels(names: Sequence[str]) -> list[str]:
    """As little of the end of each path as tells it from the others."""
    paths = [Path(name).parts for name in names]

    def label(parts: tuple[str, ...]) -> str:
        depths = (
            depth for depth in range(1, len(parts)) if sum(other[-depth:] == parts[-depth:] for other in paths) == 1
        )
        return "/".join(parts[-next(depths, len(parts)) :])

    return list(map(label, paths))


def _source_names(names: Sequence[str]) -> list[str]:
    """`math` for math.jsonl. Files of one name, such as math/train.jsonl and code/train.jsonl, go by their folders."""
    labels = _labels(names)
    short = [label.rpartition("/")[0] or without_suffixes(label) for label in labels]
    return [
        name.removeprefix(OBJECT) if not Path(name).exists() else stem if short.count(stem) == 1 else label
        for name, label, stem in zip(names, labels, short, strict=True)
    ]


def _in_turn(files: _Files) -> list[Problem | BadRow]:
    """A row from each file in turn, so that the first few, which `eval.limit` keeps, are of them all."""
    return [entry.problem for entry in chain.from_iterable(zip_longest(*files.values())) if entry]


def _held_out(files: _Files, dev_size: int, sealed_size: int) -> Splits:
    """Each file's lowest hashes are sealed and its highest are for development, so neither size moves the other split.

    No answer plays a part, and copies fall on one side, across files too.
    """
    dev, sealed = set[str](), set[str]()
    for name, entries in files.items() if dev_size or sealed_size else ():
        ranked = sorted({entry.identity for entry in entries if entry.identity})
        if dev_size + sealed_size >= len(ranked):
            raise UserError(
                f"{name} has {len(ranked)} distinct problems, so data.dev_size={dev_size} and "
                f"data.sealed_size={sealed_size} leave none of them to train on. Lower them."
            )
        sealed.update(ranked[:sealed_size])
        dev.update(ranked[len(ranked) - dev_size :])
    dev -= sealed
    entries = [entry for file_entries in files.values() for entry in file_entries]

    def part(keys: Collection[str]) -> list[Entry]:
        return sorted((entry for entry in entries if entry.identity in keys), key=lambda entry: entry.identity or "")

    return Splits(
        [entry.problem for entry in entries if entry.identity not in dev and entry.identity not in sealed],
        [entry.problem for entry in part(dev)],
        [entry.problem for entry in part(sealed)],
        {entry.identity or "": entry.problem.origin for entry in reversed(part(sealed))},
        [],
    )


def _sha256(path: Path) -> str:
    """Of a file's bytes, or of those of a folder's files."""
    digest = hashlib.sha256()
    for member in sorted(filter(Path.is_file, path.rglob("*"))) if path.is_dir() else [path]:
        with member.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()
