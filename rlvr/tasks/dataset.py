"""A run's problems: loaded, screened, and dealt out step by step."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Generic, TypeVar

from rlvr.config import DataConfig
from rlvr.errors import UserError
from rlvr.rewards.reward import Reward
from rlvr.tasks.files import column_key, read_rows
from rlvr.tasks.presets import HUB_PRESETS, Splits, arithmetic_splits, hub_splits
from rlvr.tasks.problems import PROMPT_COLUMNS, BadRow, identity, to_problems
from rlvr.types import Problem

T = TypeVar("T")
U = TypeVar("U")
_ROWS_SHOWN = 5


@dataclass(frozen=True)
class Dataset(Generic[T]):
    train: Sequence[T]
    dev: Sequence[T]
    dropped: Sequence[BadRow]
    sources: Sequence[dict[str, str]]
    drops: bool  # whether bad rows are dropped or refused

    def screened(self, convert: Callable[[T], U | BadRow]) -> "Dataset[U]":
        """Convert every item; those that turn out bad are dropped or refused."""
        train, dev = [convert(each) for each in self.train], [convert(each) for each in self.dev]
        bad = [each for each in (*train, *dev) if isinstance(each, BadRow)]
        kept_train, kept_dev = ([each for each in split if not isinstance(each, BadRow)] for split in (train, dev))
        if not kept_train or (bad and not self.drops):
            listed = [f"{row}." for row in bad[:_ROWS_SHOWN]]
            if len(bad) > _ROWS_SHOWN:
                listed.append(f"... and {len(bad) - _ROWS_SHOWN} more.")
            remedy = "Correct the data, or set data.on_bad_row=drop to leave such rows out."
            raise UserError(
                "\n".join(
                    [
                        *listed,
                        remedy
                        if kept_train
                        else "No problem is left to train on. Correct the data or the setting named.",
                    ]
                )
            )
        return Dataset(kept_train, kept_dev, [*self.dropped, *bad], self.sources, self.drops)


def load_dataset(config: DataConfig, reward: Reward) -> Dataset[Problem]:
    """The problems that `reward` can score. A preset's faults are not the user's to fix, so it drops them."""
    if config.path:
        splits = _file_splits(config.path, config, needs_answer=reward.objection(None) is not None)
    else:
        splits = arithmetic_splits() if config.name == "arithmetic" else hub_splits(HUB_PRESETS[config.name])

    def scorable(each: Problem | BadRow) -> Problem | BadRow:
        cause = None if isinstance(each, BadRow) else reward.objection(each.reference)
        return BadRow(each.origin, cause) if cause else each

    drops = not config.path or config.on_bad_row == "drop"
    return Dataset(splits.train, splits.dev, [], splits.sources, drops).screened(scorable)


def _file_splits(path: str, config: DataConfig, needs_answer: bool) -> Splits:
    def read(file: str) -> list[Problem | BadRow]:
        columns = [column_key(config.prompt_field)] if config.prompt_field else PROMPT_COLUMNS
        rows = read_rows(Path(file), columns)
        return to_problems(file, rows, config.prompt_field, config.answer_field, needs_answer)

    train, dev = read(path), read(config.dev_path) if config.dev_path else []
    held_out = {identity(each): each.origin for each in dev if isinstance(each, Problem)}
    for index, each in enumerate(train):
        if isinstance(each, Problem) and (twin := held_out.get(identity(each))):
            train[index] = BadRow(each.origin, f"the problem is also in the development set ({twin})")
    return Splits(train, dev, [{"path": file} for file in (path, config.dev_path) if file])


def content_hash(problems: Sequence[Problem]) -> str:
    digest = hashlib.sha256()
    for problem in problems:
        digest.update(ascii((problem.text, problem.reference)).encode())
    return digest.hexdigest()


def batch_at(items: Sequence[T], step: int, size: int, shuffle_seed: int | None) -> list[T]:
    """The batch of a step, from 1. It follows from the arguments alone, so a resume has nothing to restore."""
    places = (divmod(index, len(items)) for index in range((step - 1) * size, step * size))
    if shuffle_seed is None:
        return [items[offset] for _, offset in places]
    return [items[_order(len(items), shuffle_seed, epoch)[offset]] for epoch, offset in places]


@lru_cache(maxsize=2)
def _order(count: int, seed: int, epoch: int) -> list[int]:
    """Sorted by hash: unlike `random.shuffle`, that is the same in every Python version."""
    return sorted(range(count), key=lambda index: hashlib.sha256(f"{seed} {epoch} {index}".encode()).digest())
