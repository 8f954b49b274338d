"""Which of a run's evaluations can be compared, which is the best, and whether they still improve."""

from collections.abc import Sequence
from typing import TypeVar

from rlvr.types import Record

R = TypeVar("R", bound=Record)


def measured_alike(evals: Sequence[R]) -> list[R]:
    """Those that were taken as the latest was. A resume may have changed the problems, samples or temperature."""
    return [record for record in evals if _measure(record) == _measure(evals[-1])]


def best_step(evals: Sequence[Record]) -> int | None:
    """The trained step that ranks highest on the development set; of equals, the latest."""
    trained = [record for record in measured_alike(evals) if record["step"]]
    return max(reversed(trained), key=_rank)["step"] if trained else None


def best_steps(evals: Sequence[Record]) -> set[int | None]:
    """The best of each way in which the run was evaluated."""
    measures = set(map(_measure, evals))
    return {best_step([record for record in evals if _measure(record) == measure]) for measure in measures}


def has_stalled(evals: Sequence[Record], patience: int | None) -> bool:
    """Whether none of the last `patience` evaluations ranked higher, or had a lower loss, than all before it."""
    # One that a time budget added would make the run end sooner than an unbroken one.
    alike = [record for record in measured_alike(evals) if not record.get("unscheduled")]
    if not patience or len(alike) <= patience:
        return False
    earlier, recent = alike[:-patience], alike[-patience:]
    return max(map(_rank, recent)) <= max(map(_rank, earlier)) and min(map(_loss, recent)) >= min(map(_loss, earlier))


def _measure(record: Record) -> tuple[object, ...]:
    return tuple(map(record.get, ("problems", "samples", "temperature")))


def _rank(record: Record) -> tuple[float, ...]:
    return record.get("accuracy") or 0, record.get("reward_mean") or 0, -_loss(record)


def _loss(record: Record) -> float:
    """Only rlvr sft measures one."""
    return record.get("loss") or 0
