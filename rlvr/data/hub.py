"""Data sets on the Hugging Face hub, named as `owner/name[[:subset]:split][@revision]`."""

import hashlib
import json
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from rlvr.data.files import file_rows
from rlvr.data.problems import ANSWER_COLUMNS, PROMPT_COLUMNS
from rlvr.data.rows import Row, check_row_count
from rlvr.errors import UserError, first_line
from rlvr.text import user_path

_SYNTAX = "owner/name, owner/name:split or owner/name:subset:split, each with an optional @revision"
_NAME = re.compile(
    r"(?P<id>\w[\w.-]*/\w[\w.-]*)(?:(?::(?P<subset>[\w.+-]+))?:(?P<split>[\w.]+))?(?:@(?P<revision>\w[\w./-]*))?",
    re.ASCII,
)
_SUFFIX = re.compile(r"\.[A-Za-z]{2,}\d?$")  # .csv or a mistyped .jsnol, but not the 1.5 or .v2 of a version
_COMMIT = re.compile("[0-9a-f]{40}")
_RETYPED = ("csv", "json")  # the formats in which datasets guesses types, and makes 11.0 of 0011


@dataclass(frozen=True)
class HubSplit:
    id: str
    subset: str | None
    split: str | None
    revision: str | None  # None takes the newest, and the run records which that was

    def pinned(self, recorded: Sequence[Mapping[str, Any]]) -> "HubSplit":
        """At the commit that a stored run read, unless the name has a commit of its own."""
        revisions = [self.revision, *(record.get("revision") for record in recorded if record.get("id") == self.id)]
        return replace(self, revision=next(iter(_commits(*revisions)), self.revision))


def names_hub(name: str) -> bool:
    """Whether a setting that takes a file or a hub data set names the latter. In doubt it is a file."""
    match = _NAME.fullmatch(name)
    if match is None or _SUFFIX.search(name) or Path(name).is_file():
        return False
    return name != match["id"] or not Path(name).parent.is_dir()


def parse_hub(name: str) -> HubSplit:
    match = _NAME.fullmatch(name)
    if match is None or _SUFFIX.search(name):
        raise UserError(f"data.hub={name} is not a hub data set. Write {_SYNTAX}; a file goes in data.path.")
    return HubSplit(**match.groupdict())


def download(
    source: HubSplit,
    usual_split: str | None = None,
    prompt_columns: Collection[str] = PROMPT_COLUMNS,
    answer_columns: Collection[str] = ANSWER_COLUMNS,
) -> tuple[list[Row], dict[str, str]]:
    """The rows, and a record of where they came from. With no split named, `usual_split` or the only one."""
    from rlvr.data.arrow import arrow_rows

    try:
        commit, splits = _fetch(source)
    except UserError:
        raise
    except Exception as error:  # the errors of datasets, the hub and its HTTP client share no base class
        raise UserError(
            f"The hub data set {source.id} cannot be loaded: {first_line(error)}. Check your connection and the "
            f"name ({_SYNTAX}), or use a local file, as in data.path=FILE."
        ) from error
    split = source.split or (next(iter(splits)) if len(splits) == 1 else usual_split)
    if split is None or split not in splits:
        raise UserError(f"{source.id} has the splits {', '.join(splits)}. Name one, as in {source.id}:SPLIT.")
    pinned = _commits(commit, source.revision)
    if len(set(pinned)) > 1:  # with no connection, datasets takes the newest copy that it has
        raise UserError(
            f"{source.id} is pinned to {source.revision}, but the copy at hand is {commit}. Load it once online."
        )
    name, content = f"{source.id}:{split}", splits[split]
    if isinstance(content, dict):
        rows: list[Row] = []
        for file, copy in content.items():
            label = name if len(content) == 1 else f"{name}, {Path(file).name}"
            rows += file_rows(Path(copy), label, prompt_columns, answer_columns, Path(file).name)
            check_row_count(name, len(rows))
    else:
        rows = arrow_rows(name, content.data.table)
    revision = pinned[0] if pinned else source.revision or commit  # a branch is recorded as its commit
    record = {"id": source.id, "subset": source.subset, "split": split, "revision": revision}
    return rows, {key: str(value) for key, value in record.items() if value}


def _commits(*revisions: str | None) -> list[str]:
    return [revision for revision in revisions if revision and _COMMIT.fullmatch(revision)]


def _fetch(source: HubSplit) -> tuple[str, dict[str, Any]]:
    """The commit, and each split: a `Dataset`, or for text formats the local copy of each of its files."""
    import datasets

    try:
        builder = datasets.load_dataset_builder(source.id, source.subset, revision=source.revision)
    except ConnectionError:
        if fetched := _fetched_before(source):
            return fetched
        raise
    # datasets names the folder that it caches a hub data set in after the commit.
    commit = Path(builder.cache_dir).name
    if builder.name in _RETYPED:
        manager = datasets.DownloadManager(base_path=builder.base_path)
        splits = {
            str(split): dict(zip(files, manager.download(list(files)), strict=True))
            for split, files in builder.config.data_files.items()
        }
        for revision in {source.revision, commit}:
            _listing(source, revision).parent.mkdir(parents=True, exist_ok=True)
            _listing(source, revision).write_text(json.dumps([commit, splits]), encoding="ascii")
        return commit, splits
    if builder.info.builder_name in _RETYPED:  # with no connection, datasets offers the table that it once made
        if fetched := _fetched_before(source):
            return fetched
        raise UserError(f"The copy of {source.id} at hand may have retyped answers. Load it once online.")
    builder.download_and_prepare()
    return commit, dict(builder.as_dataset())


def _listing(source: HubSplit, revision: str | None) -> Path:
    """Lists the files of a finished download, since datasets finds only its own tables with no connection."""
    import datasets

    key = hashlib.sha256(repr((source.id, source.subset, revision)).encode()).hexdigest()
    return user_path(datasets.config.HF_DATASETS_CACHE) / "rlvr" / f"{key}.json"


def _fetched_before(source: HubSplit) -> tuple[str, dict[str, Any]] | None:
    listing = _listing(source, source.revision)
    return tuple(json.loads(listing.read_bytes())) if listing.exists() else None
