"""The settings of `model.name=tiny`: its shape, and its warm-up."""

from dataclasses import dataclass

from rlvr.config.checks import positive, require, within

TINY = "tiny"
HEAD_DIM = 16


@dataclass(frozen=True)
class TinyConfig:
    hidden: int
    layers: int
    tied: bool
    steps: int
    batch: int
    lr: float

    def __post_init__(self) -> None:
        holds = self.hidden in range(HEAD_DIM, 513, HEAD_DIM)
        require(holds, "tiny.hidden", self.hidden, f"a multiple of {HEAD_DIM}, up to 512")
        within(1, 8, "tiny.layers", self.layers)
        within(1, 10_000, "tiny.steps", self.steps)
        within(1, 256, "tiny.batch", self.batch)
        positive("tiny.lr", self.lr)
