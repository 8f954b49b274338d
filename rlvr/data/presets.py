"""The data sets that `data=` names, and their fixed splits."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from rlvr.config.inputs import DataConfig
from rlvr.data.generated import arithmetic_problems, countdown_problems, largest_problems, reasoning_problems
from rlvr.data.hub import HubSplit, download
from rlvr.data.overlap import ProblemSet
from rlvr.data.problems import BadRow, Entry, Fields, identity, to_entries
from rlvr.errors import UserError
from rlvr.types import Problem


@dataclass(frozen=True)
class Splits:
    train: Sequence[Problem | BadRow]
    dev: Sequence[Problem | BadRow]
    sealed: Sequence[Problem | BadRow]
    origins: Mapping[str, str]  # of all that must not be sampled, by identity; it may be more than the sealed split
    sources: Sequence[dict[str, str]]
    passages: ProblemSet = field(default_factory=ProblemSet)  # of sealed texts that are not in `sealed`

    @cached_property
    def seal(self) -> ProblemSet:
        return ProblemSet(self.origins) | ProblemSet.of_problems(self.sealed) | self.passages


@dataclass(frozen=True)
class HubPreset:
    pool: HubSplit | None
    test: HubSplit  # sealed; pool problems that also occur in it are dropped
    dev_size: int = 0
    sealed_size: int = 0  # taken from the pool; with none, the test set is the sealed split
    drops_overlap: bool = False  # with data.sealed too, whatever data.on_overlap says


GENERATED = ("countdown", "reasoning_gym")
_MATH_500 = HubSplit("HuggingFaceH4/MATH-500", None, "test", "6e4ed1a2a79af7d8630a6b768ec859cb5af4d3be")
_GSM8K_REVISION = "740312add88f781978c0658806c59bc2815b9866"
HUB_PRESETS = {
    "math": HubPreset(
        pool=HubSplit("rasbt/math_full_minus_math500", None, "train", None),
        test=_MATH_500,
        dev_size=640,
        sealed_size=500,
        drops_overlap=True,
    ),
    "math500": HubPreset(pool=None, test=_MATH_500),
    "gsm8k": HubPreset(
        pool=HubSplit("openai/gsm8k", "main", "train", _GSM8K_REVISION),
        test=HubSplit("openai/gsm8k", "main", "test", _GSM8K_REVISION),
        dev_size=500,
    ),
}


def preset_splits(name: str, config: DataConfig, recorded: Sequence[Mapping[str, Any]] = ()) -> Splits:
    """`recorded` are the sources of a stored run."""
    if name in HUB_PRESETS:
        return _hub_splits(HUB_PRESETS[name], recorded)
    source = {"id": name, "role": "train"}
    if name in ("arithmetic", "largest"):
        return Splits(*(arithmetic_problems() if name == "arithmetic" else largest_problems()), [], {}, [source])
    if name not in GENERATED:
        raise UserError(f"data.name={name} is no preset. Choose one with data=NAME, or give a file as data.path.")
    train, dev, sealed = countdown_problems(config) if name == "countdown" else reasoning_problems(config)
    origins, seal = {identity(problem.text): problem.origin for problem in sealed}, ProblemSet.of_problems(sealed)
    kept = _apart(train, seal | ProblemSet.of_problems(dev)), _apart(dev, seal)
    return Splits(*kept, sealed, origins, [source])


def _hub_splits(preset: HubPreset, recorded: Sequence[Mapping[str, Any]]) -> Splits:
    """Split by hash before any answer is checked, so that a change of verifier moves no problem."""
    sources = []

    def read(source: HubSplit, role: str) -> list[Entry]:
        rows, record = download(source.pinned(recorded))
        sources.append(record | {"role": role})
        return to_entries(source.id, rows, Fields())

    pool, test = read(preset.pool, "train") if preset.pool else [], read(preset.test, "sealed")
    tested = {entry.identity: entry.problem.origin for entry in test if entry.identity}
    problems = {entry.identity: entry.problem for entry in reversed(pool) if entry.identity}
    ranked = sorted(problems.keys() - tested.keys())
    dev, sealed = ranked[: preset.dev_size], ranked[preset.dev_size : preset.dev_size + preset.sealed_size]
    held_out, passages = {*dev, *sealed}, ProblemSet.of_problems(entry.problem for entry in test)
    splits = Splits(
        [],
        [problems[key] for key in dev],
        [problems[key] for key in sealed] if preset.sealed_size else [entry.problem for entry in test],
        tested | {key: problems[key].origin for key in sealed},
        sources,
        passages,
    )
    # A preset's own overlaps are not the user's to remove, so they are bad rows, which a preset drops.
    train = [
        BadRow(entry.problem.origin, f"the problem is sealed ({tested[entry.identity]})")
        if entry.identity in tested
        else entry.problem
        for entry in pool
        if entry.identity not in held_out
    ]
    kept_out = splits.seal | ProblemSet.of_problems(splits.dev)
    return replace(splits, train=_apart(train, kept_out), dev=_apart(splits.dev, splits.seal))


def _apart(items: Sequence[Problem | BadRow], held_out: ProblemSet) -> list[Problem | BadRow]:
    return [
        BadRow(item.origin, f"the problem quotes a held-out one ({other})")
        if isinstance(item, Problem) and (other := held_out.find(item))
        else item
        for item in items
    ]
