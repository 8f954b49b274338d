"""What a run measures and keeps."""

from dataclasses import dataclass
from typing import Literal

from rlvr.config.checks import at_least, require, within
from rlvr.config.training import MAX_GROUP_SIZE


@dataclass(frozen=True)
class EvalConfig:
    every: int
    samples: int
    temperature: float | None
    limit: int | None
    run: str | None
    split: Literal["auto", "train", "dev", "sealed"]
    unseal: bool
    k: tuple[int, ...]
    by: str | None
    baseline: str | None

    def __post_init__(self) -> None:
        at_least(0, "eval.every", self.every)
        require(1 <= self.samples <= MAX_GROUP_SIZE, "eval.samples", self.samples, f"from 1 to {MAX_GROUP_SIZE}")
        if self.temperature is not None:
            greedy = self.temperature == 0 and self.samples == 1
            rule = "0.0001 or more, or 0 for one greedy sample"
            require(greedy or self.temperature >= 1e-4, "eval.temperature", self.temperature, rule)
        if self.limit is not None:
            at_least(1, "eval.limit", self.limit)
        rule = f"from 1 to eval.samples={self.samples}, since pass@k has no unbiased estimate from fewer samples"
        require(all(1 <= k <= self.samples for k in self.k), "eval.k", list(self.k), rule)


@dataclass(frozen=True)
class ProbeConfig:
    problems: int
    samples: int

    def __post_init__(self) -> None:
        at_least(1, "probe.problems", self.problems)
        within(2, MAX_GROUP_SIZE, "probe.samples", self.samples)


@dataclass(frozen=True)
class RunConfig:
    dir: str | None


@dataclass(frozen=True)
class CheckpointConfig:
    every: int
    keep: int

    def __post_init__(self) -> None:
        at_least(0, "checkpoint.every", self.every)
        at_least(1, "checkpoint.keep", self.keep)


@dataclass(frozen=True)
class WandbConfig:
    mode: Literal["auto", "online", "offline", "disabled"]
    project: str
