"""Which rewards score a rollout, and how they are called."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Annotated, Literal

from annotated_types import Interval, Le

from rlvr.config.values import Count, Flag, Float, Int, Many, Positive, Text, must_be
from rlvr.errors import UserError

_WEIGHT = must_be("other than 0; to log a reward only, use reward.monitors", lambda weight: weight != 0)


@dataclass(frozen=True)
class Component:
    reward: Text  # a built-in reward's name, or a function's import path
    weight: Annotated[Float, _WEIGHT] = 1.0
    name: Text | None = None
    required: Flag = True  # for complete success

    @property
    def label(self) -> str:
        return self.name or label_of(self.reward)


@dataclass(frozen=True)
class RewardConfig:
    name: Text | None = None
    version: Int = 2  # of the boxed contract
    function: Text | None = None
    components: Many[Component] = ()
    by_source: dict[Text, Text] = field(default_factory=dict, hash=False)  # `name` or `function` is for the rest
    monitors: Many[Text] = ()
    allow_change: Flag = False
    concurrency: Annotated[Count, Le(4096)] | None = None
    timeout: Positive | None = None  # seconds
    repeatable: Flag = True

    def __post_init__(self) -> None:
        if len(given := [f"reward.{key}" for key in ("name", "function", "components") if getattr(self, key)]) > 1:
            raise UserError(f"{' and '.join(given)} each say what to train on. Set one, and the other to null.")
        if "environment" in self.routes.values():
            raise UserError("An environment plays every source. Name it in reward.components, not reward.by_source.")
        labels = {
            "components": [component.label for component in self.components],
            "monitors": map(label_of, self.monitors),
        }
        if routed := {*self.routes.values()}:
            labels["by_source"] = [*map(label_of, routed), *(component.label for component in self.components)]
        for key, names in labels.items():
            for name, count in Counter(names).items():
                if count > 1 or not name.isidentifier():
                    raise UserError(f"Each of reward.{key} needs a one-word name of its own, and {name!r} is not one.")
        if self.components and not self.by_source and not any(component.required for component in self.components):
            raise UserError("None of reward.components is required, so every rollout would succeed. Require one.")

    @property
    def routes(self) -> dict[str, str]:
        """From sources to their rewards, if those differ."""
        rest = self.function or self.name
        return self.by_source | {"*": rest} if self.by_source and rest else self.by_source

    @property
    def environment_weight(self) -> float:
        """What an environment's own reward counts for, if there is one."""
        if self.components or self.by_source:
            return sum(component.weight for component in self.components if component.reward == "environment")
        return float(self.name in (None, "environment") and not self.function)


@dataclass(frozen=True)
class JudgeConfig:
    rubric: Text | None = None
    model: Text | None = None
    reward_model: Text | None = None


@dataclass(frozen=True)
class CodeConfig:
    seconds: Annotated[Float, Interval(ge=0.1, le=600)] = 2.0
    memory_mib: Annotated[Int, Interval(ge=64, le=65_536)] = 512
    sandbox: Literal["bubblewrap", "unsafe_none"] = "bubblewrap"


def label_of(reward: str) -> str:
    """What a reward is called in the logs: for an import path, its last part."""
    return reward.replace(":", ".").rpartition(".")[2]
