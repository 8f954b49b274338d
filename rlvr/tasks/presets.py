"""The data sets that `data=` names, and their fixed splits."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from rlvr.errors import UserError, first_line
from rlvr.tasks.files import Row
from rlvr.tasks.problems import BadRow, identity, to_problems
from rlvr.types import Problem


@dataclass(frozen=True)
class Splits:
    """Sealed problems are held back here: nothing downstream can sample one."""

    train: Sequence[Problem | BadRow]
    dev: Sequence[Problem | BadRow]
    sources: Sequence[dict[str, str]]


@dataclass(frozen=True)
class HubSplit:
    id: str
    subset: str | None
    split: str
    revision: str | None  # None takes the newest, and the run records which that was


@dataclass(frozen=True)
class HubPreset:
    pool: HubSplit
    test: HubSplit  # sealed; pool problems that also occur in it are dropped
    dev_size: int
    sealed_size: int


_GSM8K_REVISION = "740312add88f781978c0658806c59bc2815b9866"
HUB_PRESETS = {
    "math": HubPreset(
        pool=HubSplit("rasbt/math_full_minus_math500", None, "train", None),
        test=HubSplit("HuggingFaceH4/MATH-500", None, "test", "6e4ed1a2a79af7d8630a6b768ec859cb5af4d3be"),
        dev_size=640,
        sealed_size=500,
    ),
    "gsm8k": HubPreset(
        pool=HubSplit("openai/gsm8k", "main", "train", _GSM8K_REVISION),
        test=HubSplit("openai/gsm8k", "main", "test", _GSM8K_REVISION),
        dev_size=500,
        sealed_size=0,
    ),
}


def hub_splits(preset: HubPreset) -> Splits:
    """Split by hash before any answer is checked, so that a change of verifier moves no problem."""
    (pool, pool_source), (test, test_source) = _download(preset.pool), _download(preset.test)
    tested = {identity(each) for each in test if isinstance(each, Problem)}
    problems = {identity(each): each for each in reversed(pool) if isinstance(each, Problem)}
    ranked = sorted(problems.keys() - tested)
    held_out = set(ranked[: preset.dev_size + preset.sealed_size])
    train = [
        BadRow(each.origin, f"the problem is also in {preset.test.id}")
        if isinstance(each, Problem) and identity(each) in tested
        else each
        for each in pool
        if isinstance(each, BadRow) or identity(each) not in held_out
    ]
    return Splits(train, [problems[key] for key in ranked[: preset.dev_size]], [pool_source, test_source])


def _download(source: HubSplit) -> tuple[list[Problem | BadRow], dict[str, str]]:
    import datasets

    try:
        table = datasets.load_dataset(source.id, source.subset, split=source.split, revision=source.revision)
    except Exception as error:  # the errors of datasets, the hub and its HTTP client share no base class
        raise UserError(
            f"The data set {source.id} cannot be loaded: {first_line(error)}. "
            "Check your connection, or train on a local file with data.path=FILE."
        ) from error
    rows = [Row(f"{source.id}, row {number}", cells) for number, cells in enumerate(table, 1)]
    # datasets names the folder that it caches a hub data set in after the commit.
    commit = source.revision or Path(table.cache_files[0]["filename"]).parent.name
    record = {"id": source.id, "split": source.split, "revision": commit}
    return to_problems(source.id, rows, None, None, needs_answer=True), record


def arithmetic_splits() -> Splits:
    """Sums of two numbers from 1 to 19. A quarter is held out, `a + b` always together with `b + a`."""

    def problem(a: int, b: int) -> Problem:
        text = f"{a} + {b}"
        return Problem(text, str(a + b), {"problem": text, "answer": str(a + b)}, f"arithmetic, {text}")

    # 3 + 4 is the worked example of prompt=worked_sum.
    pairs = [(a, b) for a in range(1, 20) for b in range(a, 20) if (a, b) != (3, 4)]
    pairs.sort(key=lambda pair: identity(problem(*pair)))
    dev, train = (
        [problem(*order) for a, b in part for order in sorted({(a, b), (b, a)})]
        for part in (pairs[: len(pairs) // 4], pairs[len(pairs) // 4 :])
    )
    return Splits(train, dev, [{"id": "arithmetic"}])
