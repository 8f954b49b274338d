"""The splits that a config names: a preset's or the user's own, with whatever `data.sealed` adds."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from rlvr.config.inputs import DataConfig
from rlvr.data.files import read_rows
from rlvr.data.hub import download, names_hub, parse_hub
from rlvr.data.in_memory import object_rows
from rlvr.data.presets import Splits, preset_splits
from rlvr.data.problems import ANSWER_COLUMNS, PROMPT_COLUMNS, BadRow, Fields, sealed_identities, to_entries
from rlvr.data.rows import Row, column_key
from rlvr.types import OBJECT, Problem


def read_splits(config: DataConfig, needs_answer: bool, wanted: Collection[str], given: Mapping[str, Any]) -> Splits:
    """Of the user's sources, only the `wanted` ones become problems: "train" or "whole", "dev", "sealed"."""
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
            rows, record = download(parse_hub(name), "train" if role == "train" else None, prompts, answers)
        else:
            rows, record = read_rows(Path(name), prompts, answers), {"path": name}
        sources.append(record | {"role": role})
        return rows

    def problems(name: str, rows: list[Row], fields: Fields) -> list[Problem | BadRow]:
        return [entry.problem for entry in to_entries(name, rows, fields)]

    splits = Splits([], [], [], {}, [])
    if main := config.path or config.hub:
        if role := next((each for each in ("train", "whole") if each in wanted), None):
            splits = replace(splits, train=problems(main, rows_of(main, role, bool(config.hub), fields), fields))
        if (dev := config.dev_path) and "dev" in wanted:
            splits = replace(splits, dev=problems(dev, rows_of(dev, "dev", names_hub(dev), others), others))
    # Before a preset's download, so that a mistake in a file's name is refused at once.
    sealed = {name: rows_of(name, "sealed", names_hub(name), others) for name in config.sealed}
    origins = {key: origin for name, rows in sealed.items() for key, origin in sealed_identities(name, rows, others)}
    if not main:
        splits = given[config.name]() if config.name in given else preset_splits(config.name)
    if "sealed" in wanted and not splits.sealed:
        splits = replace(
            splits, sealed=[each for name, rows in sealed.items() for each in problems(name, rows, others)]
        )
    return replace(splits, origins=origins | dict(splits.origins), sources=[*splits.sources, *sources])
