"""A run's problems: loaded, kept apart from the sealed ones, and screened."""

import hashlib
import json
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, lru_cache
from typing import Any, Generic, Literal, TypeVar, cast

from rlvr.config.inputs import DataConfig, PromptConfig, for_source, unmatched
from rlvr.config.training import MAX_GROUP_SIZE, SftConfig
from rlvr.config.values import each_of
from rlvr.console import warn
from rlvr.data.copies import distinct, without_contradictions
from rlvr.data.overlap import ProblemSet
from rlvr.data.presets import HUB_PRESETS, Splits
from rlvr.data.problems import BadRow, Fields
from rlvr.data.splits import read_splits
from rlvr.errors import UserError, excerpt
from rlvr.rewards.boxed import BoxedReward
from rlvr.rewards.composite import Composite
from rlvr.rewards.reward import Reward
from rlvr.types import Problem

T = TypeVar("T")
U = TypeVar("U")
_Items = Sequence[Problem | BadRow]
Split = Literal["all", "train", "dev", "sealed"]
_ROWS_SHOWN = 5
_NONE_LEFT = "No problem is left {}. Correct the data or the setting named."
_UNSEAL = "Set eval.unseal=true to score sealed problems; each unsealing is recorded."


@dataclass(frozen=True)
class Past:
    """What earlier runs mean for the data that is loaded now."""

    sealed: ProblemSet = field(default_factory=ProblemSet)  # by the runs that trained the model
    trained: ProblemSet = field(default_factory=ProblemSet)  # likewise
    sources: Sequence[Mapping[str, Any]] = ()  # as a stored run recorded them
    lenient: bool = False  # that run began under earlier rules, so rows that today's refuse are left out


NO_PAST, _USUAL_PROMPT = Past(), PromptConfig()


@dataclass(frozen=True)
class Dataset(Generic[T]):
    train: Sequence[T]
    dev: Sequence[T]
    dropped: Sequence[BadRow]
    sources: Sequence[dict[str, str]]
    drops: bool  # whether bad rows are dropped or refused
    sealed: frozenset[str] = frozenset()  # identities only, so nothing downstream can sample a sealed problem
    answer_fields: Sequence[str] = ()  # a template must not use them
    seal: ProblemSet = field(default_factory=ProblemSet)  # finds the sealed problems, also inside longer texts
    inherited: ProblemSet = field(default_factory=ProblemSet)  # those that the model's earlier runs sealed
    copies: int = 1  # of each development problem in its source
    merged: bool = False  # whether any had more than one

    def samples(self, wanted: int) -> int:
        """For each development problem, if each of its copies is to get `wanted`."""
        return wanted * min(self.copies, MAX_GROUP_SIZE // wanted)

    def screened(self, convert: Callable[[T], U | BadRow]) -> "Dataset[U]":
        """Convert every item; those that turn out bad are dropped or refused."""
        train, dev = list(map(convert, self.train)), list(map(convert, self.dev))
        for split, purpose in ((train, "to train on"), (dev, "to evaluate on")):
            if split and all(isinstance(item, BadRow) for item in split):
                raise _refusal(cast(list[BadRow], split), _NONE_LEFT.format(purpose))
        bad = [item for item in (*train, *dev) if isinstance(item, BadRow)]
        if bad and not self.drops:
            raise _refusal(bad, "Correct the data, or set data.on_bad_row=drop to leave such rows out.")
        kept_train, kept_dev = ([item for item in split if not isinstance(item, BadRow)] for split in (train, dev))
        return replace(cast(Dataset[Any], self), train=kept_train, dev=kept_dev, dropped=[*self.dropped, *bad])


def load_dataset(
    config: DataConfig,
    reward: Reward,
    given: Mapping[str, Any],
    past: Past = NO_PAST,
    prompt: PromptConfig = _USUAL_PROMPT,
    sft: SftConfig | None = None,
) -> Dataset[Problem]:
    """The training and development problems that `reward` can score. None is sealed, and none is in both.

    `given` holds the data that came from Python. With `sft`, conversations are read whole, and need no reward.
    """
    reward = Composite.of(reward)
    if not _own(config) and config.name == "math500":
        raise UserError(
            "data=math500 is sealed, so nothing may train on it. Train on data=math, and score MATH-500 with "
            "`rlvr eval data=math500 eval.unseal=true`."
        )
    splits = _read(config, reward, ("train", "dev"), given, past, prompt, sft)
    _check_sources(splits, reward, prompt)
    if config.dev_path:
        _check_routes(splits.dev, lambda: splits.train, reward, prompt)
    train, dev, overlaps = _kept_apart(splits, splits.seal | past.sealed)
    if overlaps and not (_drops_overlap(config) or past.lenient):
        raise _refusal(overlaps, "Remove these rows, or set data.on_overlap=drop to leave them out.")
    for before, after, purpose in ((splits.train, train, "to train on"), (splits.dev, dev, "to evaluate on")):
        if not after and (before or purpose == "to train on"):
            raise _refusal(overlaps, _NONE_LEFT.format(purpose))
    dev, known = _without(dev, past.trained, "one that the model was trained on")
    return _scorable(config, reward, splits, train, dev, [*overlaps, *known], past, prompt.names_in_braces)


def evaluated_split(config: DataConfig, split: Split | Literal["auto"]) -> Split:
    if split != "auto":
        return split
    if _own(config):
        return "dev" if config.dev_path or config.dev_size else "sealed" if config.sealed_size else "all"
    return "sealed" if config.name == "math500" else "dev"


def load_evaluation(
    config: DataConfig,
    reward: Reward,
    split: Split | Literal["auto"],
    unseal: bool,
    given: Mapping[str, Any],
    past: Past = NO_PAST,
    prompt: PromptConfig = _USUAL_PROMPT,
    sft: SftConfig | None = None,
) -> Dataset[Problem]:
    """The problems to score, as `dev`. Sealed ones among them are refused unless `unseal`."""
    reward, part = Composite.of(reward), evaluated_split(config, split)
    if part == "sealed" and not unseal:
        raise UserError(f"The problems asked for are sealed. {_UNSEAL}")
    drops = part in ("train", "dev") and (_drops_overlap(config) or past.lenient)
    splits = _read(config, reward, (part, "dev") if drops else (part,), given, past, prompt, sft)
    seal = splits.seal | past.sealed
    # What training would have left out is no part of its splits.
    train, dev, overlaps = (
        _kept_apart(splits, splits.seal if unseal else seal) if drops else (splits.train, splits.dev, [])
    )
    chosen = {"all": train, "train": train, "dev": dev, "sealed": splits.sealed}[part]
    origins = {item.origin for item in (splits.dev if part == "dev" else splits.train)}
    overlaps = [row for row in overlaps if row.origin in origins]
    if not chosen:
        key = (
            {"dev": "data.dev_path or data.dev_size", "sealed": "data.sealed or data.sealed_size"}.get(part)
            if _own(config)
            else None
        )
        remedy = f"Name them with {key}, or choose" if key else "Choose"
        raise _refusal(overlaps, f"The {part} split of this data has no problems. {remedy} another eval.split.")
    if not unseal and (sealed := _without(chosen, seal, "sealed")[1]):
        raise _refusal(sealed, _UNSEAL)
    if part in ("dev", "sealed") and _own(config):
        main = ("all",) if config.holds_out else ("train",)
        _check_routes(chosen, lambda: _read(config, reward, main, given, past, prompt, sft).train, reward, prompt)
    elif part == "all" and reward.routes and {*unmatched(reward.routes, _sources(chosen))} - {"*"}:
        _check_routes(chosen, tuple, reward, prompt)  # the routes were written for other files
    return replace(_scorable(config, reward, splits, [], chosen, overlaps, past, prompt.names_in_braces), seal=seal)


def _read(
    config: DataConfig,
    reward: Composite,
    wanted: Collection[str],
    given: Mapping[str, Any],
    past: Past,
    prompt: PromptConfig,
    sft: SftConfig | None,
) -> Splits:
    by_source = bool(reward.routes or prompt.by_source)
    fields = Fields(by_source=by_source, needs_answer=reward.needs_answers, templates=prompt, sft=sft)
    return read_splits(config, fields, wanted, given, past.sources)


def _check_sources(splits: Splits, reward: Composite, prompt: PromptConfig) -> None:
    """A misspelt source would go to the reward for the rest, and one that is forgotten could be dropped whole."""
    if not (reward.routes or prompt.by_source):
        return
    sources = _sources([*splits.train, *splits.dev])
    listed = excerpt(", ".join(sources), 200)
    if sources and (unknown := [name for name in unmatched(reward.routes, sources) if name != "*"]):
        raise UserError(f"reward.by_source names {excerpt(unknown[0])}, but the data's sources are {listed}.")
    if reward.routes and (missing := [source for source in sources if for_source(reward.routes, source) is None]):
        raise UserError(
            f"The source {excerpt(missing[0])} has no reward. Add it to reward.by_source, or give the reward of "
            "all other sources as reward.name."
        )
    for name in unmatched(prompt.by_source, sources):  # no refusal, since a checkpoint hands its prompt on
        warn(f"prompt.by_source names {excerpt(name)}, but the data's sources are {listed}.")


def _check_routes(held_out: _Items, training: Callable[[], _Items], reward: Composite, prompt: PromptConfig) -> None:
    """Nothing says whether a source that only held-out rows have, such as `quiz_dev`, is one of "all the others"."""
    routes = reward.routes
    if not (routes or prompt.by_source):
        return

    def kinds(items: _Items) -> set[tuple[str, bool]]:
        return {(item.source, bool(item.conversation)) for item in items if isinstance(item, Problem) and item.source}

    def refusal(source: str, key: str, what: str) -> UserError:
        return UserError(
            f"No training row has the source {excerpt(source)}, so its {what} is not known. Set "
            f"{key}.by_source.{source}={what.upper()}, or give its rows a training source in a data_source column."
        )

    trained = cache(lambda: kinds(training()))
    named = {source: name for source, name in routes.items() if source != "*"}
    for source, is_chat in sorted(kinds(held_out)):
        unrouted = routes and not for_source(named, source)
        untemplated = prompt.by_source and not for_source(prompt.by_source, source)
        if not (unrouted or untemplated) or source in dict(trained()):
            continue
        if unrouted:
            raise refusal(source, "reward", "reward")
        route = for_source(routes, source)
        alike = (source for source, kind in trained() if kind == is_chat and for_source(routes, source) == route)
        if any(prompt.of(source).template != prompt.template for source in alike):
            raise refusal(source, "prompt", "template")


def _sources(items: _Items) -> list[str]:
    return sorted({item.source for item in items if isinstance(item, Problem)})


def _own(config: DataConfig) -> bool:
    return bool(config.path or config.hub)


def _drops_overlap(config: DataConfig) -> bool:
    preset = None if _own(config) else HUB_PRESETS.get(config.name)
    return config.on_overlap == "drop" or config.holds_out or (preset is not None and preset.drops_overlap)


def _kept_apart(splits: Splits, seal: ProblemSet) -> tuple[_Items, _Items, list[BadRow]]:
    """Training and development problems without their overlaps, and those."""
    train, sealed_train = _without(splits.train, seal, "sealed")
    train, shared = _without(train, ProblemSet.of_problems(splits.dev), "also in the development set")
    dev, sealed_dev = _without(splits.dev, seal, "sealed")
    return train, dev, [*sealed_train, *sealed_dev, *shared]


def _without(items: _Items, others: ProblemSet, what: str) -> tuple[_Items, list[BadRow]]:
    if not others.origins:
        return items, []
    kept, overlaps = [], []
    for item, other in zip(items, others.find_each(items), strict=True):
        if other:
            overlaps.append(BadRow(item.origin, f"the problem is {what} ({other})"))
        else:
            kept.append(item)
    return kept, overlaps


def _scorable(
    config: DataConfig,
    reward: Composite,
    splits: Splits,
    train: _Items,
    dev: _Items,
    dropped: Sequence[BadRow],
    past: Past,
    shown: Collection[str],
) -> Dataset[Problem]:
    """Copies of a development problem become one, with more samples."""
    boxed, faults = _boxed_alone(reward), dict[str | None, str | None]()

    def scorable(item: Problem | BadRow) -> Problem | BadRow:
        if isinstance(item, BadRow) or item.conversation:
            return item
        if not boxed or item.reference not in faults:  # that reward reads nothing else of a row
            faults[item.reference] = reward.fault(item)
        if cause := faults[item.reference]:
            return BadRow(item.origin, cause)
        return item if boxed else reward.with_note(item)

    train, dev = list(map(scorable, train)), list(map(scorable, dev))
    if reward.needs_reference and not reward.environments:  # a game's prompt need not fix its answer
        same_answer = (boxed or BoxedReward()).same_answer
        answered = cache(reward.needs_answers)
        train, dev = (without_contradictions(split, shown, same_answer, answered) for split in (train, dev))
    # A preset's faults are not the user's to fix.
    drops = not _own(config) or config.on_bad_row == "drop" or past.lenient
    sealed = frozenset(splits.origins)
    data = Dataset(
        train, dev, dropped, splits.sources, drops, sealed, each_of(config.answer_field), splits.seal, past.sealed
    )
    screened: Dataset[Problem] = data.screened(lambda item: item)
    problems, copies = distinct(screened.dev, shown, whole_rows=not boxed)
    copies = 1 if config.holds_out else copies  # those of a training file ask for no more samples
    return replace(screened, dev=problems, copies=copies, merged=len(problems) < len(screened.dev))


def _boxed_alone(reward: Composite) -> BoxedReward | None:
    alone = not (reward.monitors or reward.environments or reward.routes)
    return reward.sole if alone and isinstance(reward.sole, BoxedReward) else None


def _refusal(rows: Sequence[BadRow], remedy: str) -> UserError:
    more = [f"... and {len(rows) - _ROWS_SHOWN} more."] if len(rows) > _ROWS_SHOWN else []
    return UserError("\n".join([*(f"{row}." for row in rows[:_ROWS_SHOWN]), *more, remedy]))


def content_hash(problems: Sequence[Problem], whole_rows: bool = False) -> str:
    """Covers what the model and the verifier see; with `whole_rows`, all that a user's reward function can."""
    digest, spelt = hashlib.sha256(), lru_cache(2**16)(lambda *parts: ascii(parts).encode())  # rows repeat
    for problem in problems:
        digest.update(spelt(problem.text, problem.reference, *problem.messages, *map(str, problem.message_extras)))
        if problem.conversation:
            digest.update(ascii((problem.conversation, problem.tools)).encode())
        if whole_rows:
            digest.update(json.dumps(dict(problem.row), sort_keys=True, default=str).encode())
    return digest.hexdigest()
