"""The settings of `env.name=gym`: its reward, and how far its tests can be trusted."""

from dataclasses import dataclass
from typing import Literal

from rlvr.config.checks import require, within

Verifier = Literal["hidden", "public", "hidden_share", "public_share", "fixed_share"]


@dataclass(frozen=True)
class GymConfig:
    verifier: Verifier = "hidden"
    exploit_penalty: float = 0.0
    malformed_penalty: float = 0.0
    turn_penalty: float = 0.0
    failed_submission: float = 0.0
    leak: bool = False
    false_negatives: float = 0.0
    false_positives: float = 0.0
    flaky_tasks: float = 1.0
    reruns: int = 1
    validation_runs: int = 0

    def __post_init__(self) -> None:
        for key in ("exploit_penalty", "malformed_penalty", "turn_penalty"):
            within(0, 1000, f"gym.{key}", getattr(self, key))
        within(-1000, 1000, "gym.failed_submission", self.failed_submission)
        for key in ("false_negatives", "false_positives", "flaky_tasks"):
            within(0, 1, f"gym.{key}", getattr(self, key))
        require(
            self.reruns in range(1, 100, 2), "gym.reruns", self.reruns, "odd, so that there is a majority, up to 99"
        )
        within(0, 100, "gym.validation_runs", self.validation_runs)
