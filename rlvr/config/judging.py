"""The settings of the judges and of the code verifier."""

from dataclasses import dataclass
from typing import Literal

from rlvr.config.checks import within


@dataclass(frozen=True)
class JudgeConfig:
    rubric: str | None
    model: str | None
    reward_model: str | None


@dataclass(frozen=True)
class CodeConfig:
    seconds: float
    memory_mib: int
    sandbox: Literal["bubblewrap", "unsafe_none"]

    def __post_init__(self) -> None:
        within(0.1, 600, "code.seconds", self.seconds)
        within(64, 65_536, "code.memory_mib", self.memory_mib)
