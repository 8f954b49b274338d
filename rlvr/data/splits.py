"""The splits that a config names: a preset's or the user's own, with whatever `data.sealed` adds."""

import hashlib
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from rlvr.config.inputs import DataConfig
from rlvr.data.files import read_rows
from rlvr.data.hub import download, names_hub, parse_hub
from rlvr.data.in_memory import object_rows
from rlvr.data.overlap import ProblemSet
from rlvr.data.presets import Splits, pinned, preset_splits
from rlvr.data.problems import ANSWER_COLUMNS, PROMPT_COLUMNS, BadRow, Fields, identity, sealed_texts, to_entries
from rlvr.data.rows import Row, column_key
from rlvr.types import OBJECT, Problem

PRESET = "preset:"  # in data.sealed, `preset:math` stands for all that this preset seals


def read_splits(
    config: DataConfig,
    needs_answer: bool,
    wanted: Collection[str],
    given: Mapping[str, Any],
    recorded: Sequence[Mapping[str, Any]] = (),
) -> Splits:
    """Of the user's sources, only the `wanted` ones become problems: "train" or "all", "dev", "sealed".

    `recorded` are the sources of a stored run, whose hub data sets are read at the same commits.
    """
    fields = Fields(config.prompt_field, config.answer_field, needs_answer)
    others = replace(fields, optional=True)  # the settings describe the main source; the rest may come from elsewhere
    sources: list[dict[str, str]] = []

    def rows_of(name: str, role: str, hub: bool, fields: Fields) -> list[Row]:
        named = [column_key(fields.prompt)] if fields.prompt else []
        prompts = named if named and not fields.optional else [*named, *PROMPT_COLUMNS]
        answers = [column_key(fields.answer), *ANSWER_COLUMNS] if fields.answer else ANSWER_COLUMNS
        if name.startswith(OBJECT):
            rows, record = object_rows(name.removeprefix(OBJECT), given[name]), {"object": name}
        elif hub:
            source = pinned(parse_hub(name), recorded)
            rows, record = download(source, "train" if role == "train" else None, prompts, answers)
        else:
            rows, record = read_rows(Path(name), prompts, answers), {"path": name}
            record["sha256"] = _sha256(Path(name))
        sources.append(record | {"role": role})
        return rows

    def problems(name: str, rows: list[Row], fields: Fields) -> list[Problem | BadRow]:
        return [entry.problem for entry in to_entries(name, rows, fields)]

    def preset(name: str) -> Splits:
        return given[name]() if name in given else preset_splits(name, config, recorded)

    splits = Splits([], [], [], {}, [])
    if main := config.path or config.hub:
        if role := next((each for each in ("train", "all") if each in wanted), None):
            splits = replace(splits, train=problems(main, rows_of(main, role, bool(config.hub), fields), fields))
        if (dev := config.dev_path) and "dev" in wanted:
            splits = replace(splits, dev=problems(dev, rows_of(dev, "dev", names_hub(dev), others), others))
    # Before a preset's download, so that a mistake in a file's name is refused at once.
    files = [name for name in config.sealed if not name.startswith(PRESET)]
    sealed = {name: rows_of(name, "sealed", names_hub(name), others) for name in files}
    origins, passages = dict[str, str](), ProblemSet()
    for name, rows in sealed.items():
        texts = dict(sealed_texts(name, rows, others))
        origins |= {identity(text): origin for text, origin in texts.items()}
        passages |= ProblemSet.of(texts)
    presets = [preset(name.removeprefix(PRESET)) for name in config.sealed if name not in files]
    for named in presets:
        origins, passages = origins | dict(named.origins), passages | named.seal
        sources += [record | {"role": "sealed"} for record in named.sources]
    if not main:
        splits = preset(config.name)
    if "sealed" in wanted and not splits.sealed:
        own = [item for name, rows in sealed.items() for item in problems(name, rows, others)]
        splits = replace(splits, sealed=[*own, *(item for named in presets for item in named.sealed)])
    origins |= splits.origins
    return replace(splits, origins=origins, passages=splits.passages | passages, sources=[*splits.sources, *sources])


def _sha256(path: Path) -> str:
    """Of a file's bytes, or of those of a folder's files."""
    digest = hashlib.sha256()
    for member in sorted(filter(Path.is_file, path.rglob("*"))) if path.is_dir() else [path]:
        with member.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()
