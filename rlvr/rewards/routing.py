"""A reward for each source of problems, as verl chooses one by `data_source`."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from rlvr.config.inputs import for_source, unmatched
from rlvr.errors import UserError, excerpt
from rlvr.rewards.composite import Composite, Scorer
from rlvr.rewards.contracts import digest
from rlvr.rewards.reward import Reward
from rlvr.types import Problem


@dataclass(frozen=True)
class Routed(Composite):
    """Of the components that `routes` name, a problem meets only its source's. The others score every problem."""

    routes: Mapping[str, str] = field(default_factory=dict)  # from a source, or a pattern, to a component's name

    @cached_property
    def contract(self) -> dict[str, Any]:
        rules = {**super().contract, "routes": [list(route) for route in self.routes.items()]}
        return rules | {"fingerprint": digest(rules)}

    def takes(self, at: int, problem: Problem) -> bool:
        return self._takes(at, problem.source)

    def fault(self, problem: Problem) -> str | None:
        if for_source(self.routes, problem.source) is None:
            return f"its source {excerpt(problem.source)} has no reward; give one in reward.by_source or reward.name"
        if self.environments and self.environments.fault and (cause := self.environments.fault(problem)):
            return cause
        return next(filter(None, (reward.fault(problem) for reward in self.rewards_of(problem.source))), None)

    def rewards_of(self, source: str) -> list[Scorer]:
        return [reward for at, reward in enumerate(self.scorers) if reward and self._takes(at, source)]

    def check_sources(self, sources: Collection[str]) -> None:
        """A misspelt source would go to the reward for the rest, and one that is forgotten could be dropped whole."""
        listed = excerpt(", ".join(sources), 200)
        if unknown := [name for name in unmatched(self.routes, sources) if name != "*"]:
            raise UserError(f"reward.by_source names {excerpt(unknown[0])}, but the data's sources are {listed}.")
        if missing := [source for source in sources if for_source(self.routes, source) is None]:
            raise UserError(
                f"The source {excerpt(missing[0])} has no reward. Add it to reward.by_source, or give the reward of "
                "all other sources as reward.name."
            )

    def _takes(self, at: int, source: str) -> bool:
        names = list(self.components)
        routed = at < len(names) and names[at] in self.routes.values()
        return not routed or names[at] == for_source(self.routes, source)


def needs_reference(reward: Reward, source: str) -> bool:
    """Whether this source's rows must have an answer."""
    return any(own.needs_reference for own in (reward.rewards_of(source) if isinstance(reward, Routed) else [reward]))


def with_note(reward: Reward, problem: Problem) -> Problem:
    """With what the first of its rewards that has something to add says."""
    rewards = reward.scorers if isinstance(reward, Composite) else [reward]
    own = reward.rewards_of(problem.source) if isinstance(reward, Routed) else rewards
    notes = (write(problem) for scorer in own if (write := getattr(scorer, "note", None)))
    return replace(problem, note=note) if (note := next(filter(None, notes), "")) else problem
