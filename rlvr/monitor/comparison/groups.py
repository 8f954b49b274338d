"""Entries that differ in nothing but the seed are repeats of one group."""

import json
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean, stdev
from typing import Any

import numpy as np

from rlvr.monitor.comparison.intervals import Floats
from rlvr.monitor.comparison.reading import Entry, Score
from rlvr.runs.settings import CIRCUMSTANCES

_BOOKKEEPING = ("checkpoint.", "log.", "wandb.")
# What is kept, where files lie and how fast it all goes. Files are told apart by their content instead.
_INCIDENTAL = (
    *CIRCUMSTANCES,
    *_BOOKKEEPING,
    "eval.baseline",
    "eval.by",
    "eval.every",
    "eval.k",
    "model.name",
    "model.revision",
    "sft.use_template",
)


@dataclass(frozen=True, eq=False)
class Group:
    entries: Sequence[Entry]

    @cached_property
    def repeats(self) -> list[list[Entry]]:
        """By seed. A copy of a run, or a second evaluation of one model, is no new evidence about seeds."""
        return _bundled(self.entries, [entry.seed for entry in self.entries])

    @cached_property
    def settings(self) -> dict[str, Any]:
        """Those that all of its entries share, then the hashes."""
        first, *rest = self.entries
        shared = {key: value for key, value in first.settings.items() if key != "seed"}
        shared = {
            key: value for key, value in shared.items() if all(entry.settings.get(key) == value for entry in rest)
        }
        return shared | first.content

    @property
    def trained(self) -> bool:
        """Whether another seed of training would have given another model."""
        return self.entries[0].seed is not None

    @property
    def scores(self) -> list[Score]:
        return [entry.score for entry in self.entries if entry.score]

    @cached_property
    def accuracies(self) -> list[float]:
        """By seed."""
        scored = ([entry.score.accuracy for entry in repeat if entry.score] for repeat in self.repeats)
        return [fmean(accuracies) for accuracies in scored if accuracies]

    @cached_property
    def shares(self) -> Floats:
        """[seeds, problems]"""
        return np.array(
            [np.mean([entry.score.shares for entry in repeat if entry.score], 0) for repeat in self.repeats]
        )

    @property
    def accuracy(self) -> float | None:
        return fmean(self.accuracies) if self.accuracies else None

    @property
    def spread(self) -> float | None:
        """The standard deviation over seeds."""
        return stdev(self.accuracies) if len(self.accuracies) > 1 else None

    @property
    def best(self) -> float | None:
        """Each run's best step is picked after looking, so this flatters, and ranks nothing."""
        return self._mean(lambda entry: entry.curve[entry.best_step] if entry.best_step else None)

    @property
    def loss(self) -> float | None:
        return self._mean(lambda entry: entry.loss)

    @property
    def rollouts(self) -> float | None:
        return self._mean(lambda entry: entry.rollouts)

    @property
    def seconds(self) -> float | None:
        return self._mean(lambda entry: entry.seconds)

    def _mean(self, figure: Callable[[Entry], float | None]) -> float | None:
        known = [value for repeat in self.repeats if (value := figure(repeat[0])) is not None]
        return fmean(known) if known else None


def group_entries(entries: Sequence[Entry]) -> list[Group]:
    """An incidental setting parts entries only if nothing else tells two of one seed apart, as when swept."""
    groups: list[Group] = []
    for alike in _bundled(entries, map(identity, entries)):
        swept = {key for same in Group(alike).repeats for key in varying([entry.settings for entry in same])}
        swept = {key for key in swept if not key.startswith(_BOOKKEEPING)}
        groups += map(Group, _bundled(alike, [identity(entry, swept) for entry in alike]))
    return groups


def identity(entry: Entry, swept: Collection[str] = ()) -> str:
    """What the repeats of a group share."""
    kept = {key: value for key, value in entry.settings.items() if key in swept or not _is_incidental(key)}
    return _text([kept | {"seed": None}, entry.content, entry.is_run])


def differing_keys(groups: Sequence[Group]) -> list[str]:
    """The most telling first. A hash is among them only where no setting accounts for it."""
    hashes = {key for group in groups for key in group.entries[0].content}
    keys = sorted(varying([group.settings for group in groups]), key=_rank)
    named = [key for key in keys if key not in hashes]
    needed = telling_keys(groups, [*named, *(key for key in keys if key in hashes)])
    return [*named, *(key for key in needed if key in hashes)]


def telling_keys(groups: Sequence[Group], keys: Sequence[str]) -> list[str]:
    """Those of `keys` that part some groups which the keys before them do not."""
    kinds = [
        len({_text([group.settings.get(key) for key in keys[:end]]) for group in groups})
        for end in range(len(keys) + 1)
    ]
    return [key for key, before, after in zip(keys, kinds, kinds[1:], strict=False) if after > before]


def varying(settings: Sequence[Mapping[str, Any]]) -> list[str]:
    """The keys that have several values among those that have them: a model that was not trained has no rate."""
    values = defaultdict(list)
    for run_settings in settings:
        for key, value in run_settings.items():
            values[key].append(value)
    return [key for key, (first, *rest) in values.items() if any(value != first for value in rest)]


def is_minor(key: str) -> bool:
    """Whether the key is unlikely to be why two groups score differently."""
    return _is_incidental(key) and key not in ("model.name", "data.path")


def _rank(key: str) -> tuple[bool, bool, bool]:
    """A preset's name stands for the keys that it sets."""
    return key != "command", is_minor(key), not key.endswith(".name")


def _is_incidental(key: str) -> bool:
    # Each seed's best checkpoint is at a step of its own.
    return key in ("step", "data.sealed") or key.startswith(_INCIDENTAL)


def _text(value: Any) -> str:
    return json.dumps(value, sort_keys=True, default=str)


def _bundled(entries: Sequence[Entry], keys: Iterable[Hashable]) -> list[list[Entry]]:
    bundles = defaultdict(list)
    for entry, key in zip(entries, keys, strict=True):
        bundles[key].append(entry)
    return list(bundles.values())
