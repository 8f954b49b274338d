"""Data sets on the Hugging Face hub, named as `owner/name[[:subset]:split][@revision]`."""

import re
from dataclasses import dataclass
from pathlib import Path

from rlvr.data.rows import Row
from rlvr.errors import UserError, first_line

_SYNTAX = "owner/name, owner/name:split or owner/name:subset:split, each with an optional @revision"
_NAME = re.compile(
    r"(?P<id>\w[\w.-]*/\w[\w.-]*)(?:(?::(?P<subset>[\w.+-]+))?:(?P<split>[\w.]+))?(?:@(?P<revision>\w[\w./-]*))?",
    re.ASCII,
)
_SUFFIX = re.compile(r"\.[A-Za-z]{2,}\d?$")  # .csv or a mistyped .jsnol, but not the 1.5 or .v2 of a version


@dataclass(frozen=True)
class HubSplit:
    id: str
    subset: str | None
    split: str | None
    revision: str | None  # None takes the newest, and the run records which that was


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


def download(source: HubSplit, usual_split: str | None = None) -> tuple[list[Row], dict[str, str]]:
    """The rows, and a record of where they came from. With no split named, `usual_split` or the only one."""
    import datasets

    from rlvr.data.arrow import arrow_rows

    try:
        loaded = datasets.load_dataset(source.id, source.subset, split=source.split, revision=source.revision)
    except Exception as error:  # the errors of datasets, the hub and its HTTP client share no base class
        raise UserError(
            f"The hub data set {source.id} cannot be loaded: {first_line(error)}. Check your connection and the "
            f"name ({_SYNTAX}), or use a local file, as in data.path=FILE."
        ) from error
    splits = {source.split: loaded} if source.split else loaded
    split = next(iter(splits)) if len(splits) == 1 else usual_split
    if split not in splits:
        raise UserError(f"{source.id} has the splits {', '.join(splits)}. Name one, as in {source.id}:SPLIT.")
    table = splits[split]
    # datasets names the folder that it caches a hub data set in after the commit.
    commit = Path(table.cache_files[0]["filename"]).parent.name if table.cache_files else None
    pinned = [each for each in (commit, source.revision) if re.fullmatch("[0-9a-f]{40}", each or "")]
    if len(set(pinned)) > 1:  # with no connection, datasets takes the newest copy that it has
        raise UserError(
            f"{source.id} is pinned to {source.revision}, but the copy at hand is {commit}. Load it once online."
        )
    record = {"id": source.id, "subset": source.subset, "split": split, "revision": source.revision or commit}
    rows = arrow_rows(f"{source.id}:{split}", table.data.table)
    return rows, {key: str(value) for key, value in record.items() if value}
