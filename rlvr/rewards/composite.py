"""Everything that scores a run's rollouts: weighted components that are trained on, and monitors that are not."""

import math
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import islice
from typing import Any

from rlvr.concurrency import Dispatcher
from rlvr.envs.environment import Environments
from rlvr.errors import RewardError
from rlvr.rewards.contracts import digest
from rlvr.rewards.function import FunctionReward, TrainerState
from rlvr.rewards.reward import Reward
from rlvr.types import NOT_APPLICABLE, Case, Problem, Verdict, last_action

VERSION = 1  # of the rules in `_combined`


Scorer = Reward | FunctionReward


@dataclass(frozen=True)
class Composite:
    """A reward of None stands for the environment's own."""

    components: Mapping[str, tuple[float, Scorer | None]]
    monitors: Mapping[str, Scorer | None]
    environments: Environments | None = None
    optional: frozenset[str] = frozenset()  # components that are no part of success
    dispatcher: Dispatcher = field(default_factory=Dispatcher)
    steps: int = 0  # that the run is to take

    @property
    def sole(self) -> Scorer | None:
        """The one reward that is trained on, if it is that simple."""
        return next(iter(self.components.values()))[1] if self._single else None

    @cached_property
    def contract(self) -> dict[str, Any]:
        if self.sole and not self.monitors and not self.environments:
            return self.sole.contract

        def of(reward: Scorer | None) -> dict[str, Any]:
            return reward.contract if reward else {"name": "environment"}

        rules = {
            "version": str(VERSION),
            "components": {name: {"weight": weight, **of(each)} for name, (weight, each) in self.components.items()},
            "optional": sorted(self.optional),
            "monitors": {name: of(each) for name, each in self.monitors.items()},
            "environment": self.environments and self.environments.contract,
        }
        return {"name": "+".join(self.components), "fingerprint": digest(rules), **rules}

    @property
    def needs_reference(self) -> bool:
        return any(each.needs_reference for each in self._rewards)

    def fault(self, problem: Problem) -> str | None:
        if self.environments and self.environments.fault and (cause := self.environments.fault(problem)):
            return cause
        return next(filter(None, (each.fault(problem) for each in self._rewards)), None)

    def score(self, response: str, problem: Problem) -> Verdict:
        return self.score_all([Case(response, problem)])[0]

    def score_all(self, cases: Sequence[Case], step: int = 0) -> list[Verdict]:
        """Of a whole round, in order. `step` is how many have been taken."""
        rewards = [*(reward for _, reward in self.components.values()), *self.monitors.values()]
        scored = self._verdicts(rewards, cases, TrainerState(step, self.steps))
        components = dict(zip(self.components, scored, strict=False))
        monitors = dict(zip(self.monitors, scored[len(components) :], strict=True))
        verdicts = []
        for index, case in enumerate(cases):
            parts = {name: own[index] for name, own in components.items() if own[index].applies}
            # An environment's monitors are logged even if its reward is not used.
            sources = [*parts.values(), *filter(None, [case.outcome])]
            watched = {name: value for each in sources for name, value in each.monitors.items()}
            watched |= {name: own[index] for name, own in monitors.items() if own[index].applies}
            verdicts.append(replace(self._combined(parts, case), monitors=watched))
        return verdicts

    def _verdicts(
        self, rewards: Sequence[Scorer | None], cases: Sequence[Case], state: TrainerState
    ) -> list[list[Verdict]]:
        """By reward and case. The calls of all the user's functions are in flight together."""
        jobs = [reward.jobs(cases, state) if isinstance(reward, FunctionReward) else [] for reward in rewards]
        replies = iter(self.dispatcher.run([job for own in jobs for job in own]))
        return [
            reward.verdicts(cases, list(islice(replies, len(own))))
            if isinstance(reward, FunctionReward)
            else _built_in_verdicts(reward, cases)
            for reward, own in zip(rewards, jobs, strict=True)
        ]

    def _combined(self, parts: Mapping[str, Verdict], case: Case) -> Verdict:
        """Success takes every component that is paid for, and no penalty. The first that fails gives the reason."""
        if not parts:
            return NOT_APPLICABLE
        if self._single:
            return next(iter(parts.values()))
        weights = {name: weight for name, (weight, _) in self.components.items()}
        failed = [name for name, each in parts.items() if (not each.right if weights[name] > 0 else each.reward > 0)]
        failed = [name for name in failed if name not in self.optional]
        inner = {f"{name}_{item}": own for name, each in parts.items() for item, own in each.components.items()}
        terms = [weights[name] * each.reward for name, each in parts.items()]
        if not math.isfinite(sum(terms)):
            raise RewardError(f"The weighted reward on {case.problem.origin} is not finite. Lower the weights.")
        return Verdict(
            round(math.fsum(terms), 12),  # 0.1 + 0.2 must tie with 0.3, or the difference would be standardised
            f"{failed[0]}:{parts[failed[0]].reason}" if failed else "correct",
            next((each.extracted for each in parts.values() if each.extracted is not None), None),
            any(each.unevaluated for each in parts.values()),
            success=not failed,
            components={**inner, **parts},
        )

    @property
    def _single(self) -> bool:
        return [weight for weight, _ in self.components.values()] == [1]

    @property
    def _rewards(self) -> list[Scorer]:
        return [each for each in (*(own for _, own in self.components.values()), *self.monitors.values()) if each]


def _built_in_verdicts(reward: Reward | None, cases: Sequence[Case]) -> list[Verdict]:
    if reward is None:
        return [case.outcome for case in cases if case.outcome]

    def score(case: Case) -> Verdict:
        whole = getattr(reward, "reads_transcripts", False)
        return reward.score(case.response if whole else last_action(case.response, case.episode), case.problem)

    if (workers := getattr(reward, "workers", 1)) > 1:
        with ThreadPoolExecutor(workers) as pool:
            return list(pool.map(score, cases))
    return list(map(score, cases))
