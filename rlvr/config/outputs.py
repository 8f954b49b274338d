"""What a run measures and keeps."""

from dataclasses import dataclass
from typing import Annotated, Literal

from annotated_types import Interval, Le

from rlvr.config.training import MAX_GROUP_SIZE
from rlvr.config.values import Count, Flag, Float, Int, Many, Natural, Text
from rlvr.errors import impossible


@dataclass(frozen=True)
class EvalConfig:
    every: Natural = 25
    samples: Annotated[Count, Le(MAX_GROUP_SIZE)] = 1
    temperature: Float | None = None
    limit: Count | None = None
    patience: Count | None = None  # evaluations in a row with no improvement, after which the run ends
    # The rest is for rlvr eval alone.
    run: Text | None = None
    split: Literal["auto", "all", "train", "dev", "sealed"] = "auto"
    unseal: Flag = False
    k: Many[Int] = ()
    by: Text | None = None
    baseline: Text | None = None

    def __post_init__(self) -> None:
        greedy = self.temperature == 0 and self.samples == 1
        if self.temperature is not None and self.temperature < 1e-4 and not greedy:
            raise impossible("eval.temperature", self.temperature, "0.0001 or more, or 0 for one greedy sample")
        if not all(1 <= k <= self.samples for k in self.k):
            rule = f"from 1 to eval.samples={self.samples}, since pass@k has no unbiased estimate from fewer samples"
            raise impossible("eval.k", list(self.k), rule)


@dataclass(frozen=True)
class ProbeConfig:
    problems: Count = 32
    samples: Annotated[Int, Interval(ge=2, le=MAX_GROUP_SIZE)] = 16


@dataclass(frozen=True)
class RunConfig:
    dir: Text | None = None


@dataclass(frozen=True)
class CheckpointConfig:
    every: Natural = 25
    keep: Count = 2
    optimizer: Literal["all", "last"] = "all"  # which of them hold the optimiser's state
