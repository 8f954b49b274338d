"""A run's problems: loaded, kept apart from the sealed ones, and screened."""

import hashlib
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Generic, Literal, TypeVar, cast

from rlvr.config.inputs import DataConfig
from rlvr.data.presets import HUB_PRESETS, Splits
from rlvr.data.problems import BadRow, identity
from rlvr.data.splits import read_splits
from rlvr.errors import UserError
from rlvr.rewards.reward import Reward
from rlvr.types import Problem

T = TypeVar("T")
U = TypeVar("U")
_Items = Sequence[Problem | BadRow]
_ROWS_SHOWN = 5
_NONE_LEFT = "No problem is left {}. Correct the data or the setting named."
_UNSEAL = "Set eval.unseal=true to score sealed problems; each unsealing is recorded."


@dataclass(frozen=True)
class Dataset(Generic[T]):
    train: Sequence[T]
    dev: Sequence[T]
    dropped: Sequence[BadRow]
    sources: Sequence[dict[str, str]]
    drops: bool  # whether bad rows are dropped or refused
    sealed: frozenset[str] = frozenset()  # identities only, so nothing downstream can sample a sealed problem
    answer_field: str | None = None  # a template must not use it

    def screened(self, convert: Callable[[T], U | BadRow]) -> "Dataset[U]":
        """Convert every item; those that turn out bad are dropped or refused."""
        train, dev = [convert(each) for each in self.train], [convert(each) for each in self.dev]
        for split, purpose in ((train, "to train on"), (dev, "to evaluate on")):
            if split and all(isinstance(each, BadRow) for each in split):
                raise _refusal(cast(list[BadRow], split), _NONE_LEFT.format(purpose))
        bad = [each for each in (*train, *dev) if isinstance(each, BadRow)]
        if bad and not self.drops:
            raise _refusal(bad, "Correct the data, or set data.on_bad_row=drop to leave such rows out.")
        kept_train, kept_dev = ([each for each in split if not isinstance(each, BadRow)] for split in (train, dev))
        return replace(cast(Dataset[Any], self), train=kept_train, dev=kept_dev, dropped=[*self.dropped, *bad])


def load_dataset(config: DataConfig, reward: Reward, given: Mapping[str, Any]) -> Dataset[Problem]:
    """The training and development problems that `reward` can score. None is sealed, and none is in both.

    `given` holds the sources that came from Python.
    """
    if not _own(config) and config.name == "math500":
        raise UserError(
            "data=math500 is sealed, so nothing may train on it. Train on data=math, and score MATH-500 with "
            "`rlvr eval data=math500 eval.unseal=true`."
        )
    splits = read_splits(config, reward.needs_reference, ("train", "dev"), given)
    train, dev, overlaps = _kept_apart(splits)
    if overlaps and not _drops_overlap(config):
        raise _refusal(overlaps, "Remove these rows, or set data.on_overlap=drop to leave them out.")
    for before, after, purpose in ((splits.train, train, "to train on"), (splits.dev, dev, "to evaluate on")):
        if not after and (before or purpose == "to train on"):
            raise _refusal(overlaps, _NONE_LEFT.format(purpose))
    return _scorable(config, reward, splits, train, dev, overlaps)


def load_evaluation(
    config: DataConfig,
    reward: Reward,
    split: Literal["auto", "train", "dev", "sealed"],
    unseal: bool,
    given: Mapping[str, Any],
) -> Dataset[Problem]:
    """The problems to score, as `dev`. Sealed ones among them are refused unless `unseal`."""
    usual = "whole" if _own(config) else "sealed" if config.name == "math500" else "dev"
    part = usual if split == "auto" else split
    if part == "sealed" and not unseal:
        raise UserError(f"The problems asked for are sealed. {_UNSEAL}")
    drops = part in ("train", "dev") and _drops_overlap(config)
    splits = read_splits(config, reward.needs_reference, (part, "dev") if drops else (part,), given)
    # What training would have left out is no part of its splits.
    train, dev, overlaps = _kept_apart(splits) if drops else (splits.train, splits.dev, [])
    chosen = {"whole": train, "train": train, "dev": dev, "sealed": splits.sealed}[part]
    origins = {each.origin for each in (splits.dev if part == "dev" else splits.train)}
    overlaps = [row for row in overlaps if row.origin in origins]
    if not chosen:
        key = {"dev": "data.dev_path", "sealed": "data.sealed"}.get(part) if _own(config) else None
        remedy = f"Name them with {key}, or choose" if key else "Choose"
        raise _refusal(overlaps, f"The {part} split of this data has no problems. {remedy} another eval.split.")
    sealed = [each for each in chosen if isinstance(each, Problem) and _elsewhere(each, splits.origins)]
    if sealed and not unseal:
        raise _refusal(_without(sealed, splits.origins, "sealed")[1], _UNSEAL)
    data = _scorable(config, reward, splits, [], chosen, overlaps)
    # A chat that quotes a sealed problem is unsealed too, and must be seen to be.
    return replace(data, sealed=data.sealed | {identity(each.text) for each in sealed})


def _own(config: DataConfig) -> bool:
    return bool(config.path or config.hub)


def _drops_overlap(config: DataConfig) -> bool:
    preset = None if _own(config) else HUB_PRESETS.get(config.name)
    return config.on_overlap == "drop" or (preset is not None and preset.drops_overlap)


def _kept_apart(splits: Splits) -> tuple[_Items, _Items, list[BadRow]]:
    """Training and development problems without their overlaps, and those."""
    held_out = {identity(each.text): each.origin for each in splits.dev if isinstance(each, Problem)}
    train, sealed_train = _without(splits.train, splits.origins, "sealed")
    train, shared = _without(train, held_out, "also in the development set")
    dev, sealed_dev = _without(splits.dev, splits.origins, "sealed")
    return train, dev, [*sealed_train, *sealed_dev, *shared]


def _without(items: _Items, origins: Mapping[str, str], what: str) -> tuple[_Items, list[BadRow]]:
    kept, overlaps = [], []
    for each in items:
        if origins and isinstance(each, Problem) and (other := _elsewhere(each, origins)):
            overlaps.append(BadRow(each.origin, f"the problem is {what} ({other})"))
        else:
            kept.append(each)
    return kept, overlaps


def _elsewhere(problem: Problem, origins: Mapping[str, str]) -> str | None:
    """Where else the problem occurs. Every user turn counts, since an earlier one may be a worked example."""
    texts = [problem.text, *(content for role, content in problem.messages if role == "user")]
    return next(filter(None, (origins.get(identity(text)) for text in texts)), None)


def _scorable(
    config: DataConfig, reward: Reward, splits: Splits, train: _Items, dev: _Items, dropped: Sequence[BadRow]
) -> Dataset[Problem]:
    def scorable(each: Problem | BadRow) -> Problem | BadRow:
        cause = None if isinstance(each, BadRow) else reward.fault(each)
        return BadRow(each.origin, cause) if cause else each

    drops = not _own(config) or config.on_bad_row == "drop"  # a preset's faults are not the user's to fix
    data = Dataset(train, dev, dropped, splits.sources, drops, frozenset(splits.origins), config.answer_field)
    return data.screened(scorable)


def _refusal(rows: Sequence[BadRow], remedy: str) -> UserError:
    more = [f"... and {len(rows) - _ROWS_SHOWN} more."] if len(rows) > _ROWS_SHOWN else []
    return UserError("\n".join([*(f"{row}." for row in rows[:_ROWS_SHOWN]), *more, remedy]))


def content_hash(problems: Sequence[Problem], whole_rows: bool = False) -> str:
    """Covers what the model and the verifier see; with `whole_rows`, all that a user's reward function can."""
    digest = hashlib.sha256()
    for problem in problems:
        digest.update(ascii((problem.text, problem.reference, *problem.messages)).encode())
        if whole_rows:
            digest.update(json.dumps(dict(problem.row), sort_keys=True, default=str).encode())
    return digest.hexdigest()
