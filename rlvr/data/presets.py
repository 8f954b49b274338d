"""The data sets that `data=` names, and their fixed splits."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from rlvr.data.hub import HubSplit, download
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


@dataclass(frozen=True)
class HubPreset:
    pool: HubSplit | None
    test: HubSplit  # sealed; pool problems that also occur in it are dropped
    dev_size: int = 0
    sealed_size: int = 0  # taken from the pool; with none, the test set is the sealed split
    drops_overlap: bool = False  # with data.sealed too, whatever data.on_overlap says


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


def preset_splits(name: str) -> Splits:
    if name not in (*HUB_PRESETS, "arithmetic"):
        raise UserError(f"data.name={name} is no preset. Choose one with data=NAME, or give a file as data.path.")
    return _hub_splits(HUB_PRESETS[name]) if name in HUB_PRESETS else _arithmetic_splits()


def _hub_splits(preset: HubPreset) -> Splits:
    """Split by hash before any answer is checked, so that a change of verifier moves no problem."""
    sources = []

    def read(source: HubSplit, role: str) -> list[Entry]:
        rows, record = download(source)
        sources.append(record | {"role": role})
        return to_entries(source.id, rows, Fields())

    pool, test = read(preset.pool, "train") if preset.pool else [], read(preset.test, "sealed")
    tested = {each.identity: each.problem.origin for each in test if each.identity}
    problems = {each.identity: each.problem for each in reversed(pool) if each.identity}
    ranked = sorted(problems.keys() - tested.keys())
    dev, sealed = ranked[: preset.dev_size], ranked[preset.dev_size : preset.dev_size + preset.sealed_size]
    held_out = {*dev, *sealed}
    train = [
        BadRow(each.problem.origin, f"the problem is sealed ({tested[each.identity]})")
        if each.identity in tested
        else each.problem
        for each in pool
        if each.identity not in held_out
    ]
    return Splits(
        train,
        [problems[key] for key in dev],
        [problems[key] for key in sealed] if preset.sealed_size else [each.problem for each in test],
        tested | {key: problems[key].origin for key in sealed},
        sources,
    )


def _arithmetic_splits() -> Splits:
    """Sums of two numbers from 1 to 19. A quarter is held out, `a + b` always together with `b + a`."""

    def problem(a: int, b: int) -> Problem:
        text = f"{a} + {b}"
        return Problem(text, str(a + b), {"problem": text, "answer": str(a + b)}, f"arithmetic, {text}")

    # 3 + 4 is the worked example of prompt=worked_sum.
    pairs = [(a, b) for a in range(1, 20) for b in range(a, 20) if (a, b) != (3, 4)]
    pairs.sort(key=lambda pair: identity(problem(*pair).text))
    dev, train = (
        [problem(*order) for a, b in part for order in sorted({(a, b), (b, a)})]
        for part in (pairs[: len(pairs) // 4], pairs[len(pairs) // 4 :])
    )
    return Splits(train, dev, [], {}, [{"id": "arithmetic", "role": "train"}])
