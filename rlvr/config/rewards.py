"""Which rewards score a rollout."""

from collections import Counter
from dataclasses import dataclass

from rlvr.config.checks import require
from rlvr.errors import UserError


@dataclass(frozen=True)
class Component:
    reward: str  # a built-in reward's name, or a function's import path
    weight: float = 1.0
    name: str | None = None
    required: bool = True  # for complete success

    def __post_init__(self) -> None:
        require(
            self.weight != 0, f"The weight of {self.reward}", 0, "other than 0; to log it only, use reward.monitors"
        )

    @property
    def label(self) -> str:
        return self.name or label_of(self.reward)


@dataclass(frozen=True)
class RewardConfig:
    name: str | None
    version: int
    function: str | None
    components: tuple[Component, ...]
    monitors: tuple[str, ...]
    allow_change: bool

    def __post_init__(self) -> None:
        if len(given := [f"reward.{key}" for key in ("name", "function", "components") if getattr(self, key)]) > 1:
            raise UserError(f"{' and '.join(given)} each say what to train on. Set one, and the other to null.")
        labels = {"components": [each.label for each in self.components], "monitors": map(label_of, self.monitors)}
        for key, names in labels.items():
            for name, count in Counter(names).items():
                if count > 1 or not name.isidentifier():
                    raise UserError(f"Each of reward.{key} needs a one-word name of its own, and {name!r} is not one.")
        if self.components and not any(each.required for each in self.components):
            raise UserError("None of reward.components is required, so every rollout would succeed. Require one.")

    @property
    def environment_weight(self) -> float:
        """What an environment's own reward counts for, if there is one."""
        if self.components:
            return sum(each.weight for each in self.components if each.reward == "environment")
        return float(self.name in (None, "environment") and not self.function)


def label_of(reward: str) -> str:
    """What a reward is called in the logs: for an import path, its last part."""
    return reward.replace(":", ".").rpartition(".")[2]
