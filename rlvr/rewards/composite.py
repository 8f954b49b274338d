"""Everything that scores a run's rollouts: weighted components that are trained on, and monitors that are not."""

import math
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from rlvr.concurrency import Dispatcher
from rlvr.config.inputs import for_source
from rlvr.envs.environment import Environments, with_tools
from rlvr.envs.tools import Toolbox
from rlvr.errors import RewardError, excerpt
from rlvr.rewards.contracts import digest
from rlvr.rewards.function import FunctionReward, TrainerState
from rlvr.rewards.reward import Reward
from rlvr.types import NOT_APPLICABLE, Case, Problem, Schema, Verdict

VERSION = 1  # of the rules in `_combined`

Scorer = Reward | FunctionReward


@dataclass(frozen=True)
class Composite:
    """A reward of None stands for the environment's own.

    Of the components that `routes` name, a problem meets only its source's, as verl chooses one by `data_source`.
    """

    components: Mapping[str, tuple[float, Scorer | None]]
    monitors: Mapping[str, Scorer | None]
    environments: Environments | None = None
    optional: frozenset[str] = frozenset()  # components that are no part of success
    dispatcher: Dispatcher = field(default_factory=Dispatcher)
    steps: int = 0  # that the run is to take
    tools: Toolbox | None = None
    routes: Mapping[str, str] = field(default_factory=dict)  # from a source, or a pattern, to a component's name

    @classmethod
    def of(cls, reward: Reward) -> "Composite":
        return reward if isinstance(reward, Composite) else cls({"reward": (1.0, reward)}, {})

    @cached_property
    def episodes(self) -> Environments | None:
        """What answers the model, if a rollout has several turns."""
        return with_tools(self.environments, self.tools, self.dispatcher) if self.tools else self.environments

    @property
    def schemas(self) -> tuple[Schema, ...]:
        return self.tools.schemas if self.tools else ()

    @property
    def sole(self) -> Scorer | None:
        """The one reward that is trained on, if it is that simple."""
        return next(iter(self.components.values()))[1] if self._single else None

    @property
    def scorers(self) -> list[Scorer | None]:
        return [*(reward for _, reward in self.components.values()), *self.monitors.values()]

    @cached_property
    def contract(self) -> dict[str, Any]:
        if not self.routes:
            return self._unrouted_contract()
        rules = {**self._unrouted_contract(), "routes": [list(route) for route in self.routes.items()]}
        return rules | {"fingerprint": digest(rules)}

    def _unrouted_contract(self) -> dict[str, Any]:
        if self.sole and not self.monitors and not self.episodes:
            return self.sole.contract

        def of(reward: Scorer | None) -> dict[str, Any]:
            return reward.contract if reward else {"name": "environment"}

        rules = {
            "version": str(VERSION),
            "components": {name: {"weight": weight, **of(part)} for name, (weight, part) in self.components.items()},
            "optional": sorted(self.optional),
            "monitors": {name: of(monitor) for name, monitor in self.monitors.items()},
            "environment": self.environments and self.environments.contract,
            **({"tools": self.tools.contract} if self.tools else {}),
        }
        return {"name": "+".join(self.components), "fingerprint": digest(rules), **rules}

    @property
    def needs_reference(self) -> bool:
        return any(reward.needs_reference for reward in self.scorers if reward)

    def needs_answers(self, source: str) -> bool:
        return any(reward.needs_reference for reward in self._rewards_of(source))

    def fault(self, problem: Problem) -> str | None:
        if self.routes and for_source(self.routes, problem.source) is None:
            return f"its source {excerpt(problem.source)} has no reward; give one in reward.by_source or reward.name"
        if self.environments and self.environments.fault and (cause := self.environments.fault(problem)):
            return cause
        return next(filter(None, (reward.fault(problem) for reward in self._rewards_of(problem.source))), None)

    def with_note(self, problem: Problem) -> Problem:
        """With what the first of its rewards that has something to add says."""
        writers = (getattr(reward, "note", None) for reward in self._rewards_of(problem.source))
        note = next(filter(None, (write(problem) for write in writers if write)), None)
        return replace(problem, note=note) if note else problem

    def takes(self, at: int, source: str) -> bool:
        """Whether that one of `scorers` is to score this source's problems."""
        if not self.routes or at >= len(self.components):
            return True
        name = list(self.components)[at]
        return name not in self.routes.values() or name == for_source(self.routes, source)

    def score(self, response: str, problem: Problem) -> Verdict:
        return self.score_all([Case(response, problem)])[0]

    def score_all(self, cases: Sequence[Case], step: int = 0) -> list[Verdict]:
        """Of a whole round, in order. `step` is how many have been taken."""
        with self.scoring(step) as scoring:
            for index, case in enumerate(cases):
                scoring.add(index, case)
            return scoring.verdicts(len(cases))

    @contextmanager
    def scoring(self, step: int) -> Iterator["Scoring"]:
        """For a round whose rollouts end one by one."""
        with self.dispatcher.dropped_on_failure(), ExitStack() as pools:
            yield Scoring(self, TrainerState(step, self.steps), pools)

    def joined(self, cases: Sequence[Case], scored: Sequence[Sequence[Verdict]]) -> list[Verdict]:
        """From the verdicts of each of `scorers` on each case."""
        components = dict(zip(self.components, scored, strict=False))
        monitors = dict(zip(self.monitors, scored[len(components) :], strict=True))
        verdicts = []
        for index, case in enumerate(cases):
            parts = {name: verdicts[index] for name, verdicts in components.items() if verdicts[index].applies}
            # An environment's monitors are logged even if its reward is not used.
            sources = [*parts.values(), *filter(None, [case.outcome])]
            watched = {name: value for source in sources for name, value in source.monitors.items()}
            watched |= {name: verdicts[index] for name, verdicts in monitors.items() if verdicts[index].applies}
            verdicts.append(replace(self._combined(parts, case), monitors=watched))
        return verdicts

    def _combined(self, parts: Mapping[str, Verdict], case: Case) -> Verdict:
        """Success takes every component that is paid for, and no penalty. The first that fails gives the reason."""
        if not parts:
            return NOT_APPLICABLE
        if self._single:
            return next(iter(parts.values()))
        weights = {name: weight for name, (weight, _) in self.components.items()}
        failed = [name for name, part in parts.items() if (not part.right if weights[name] > 0 else part.reward > 0)]
        failed = [name for name in failed if name not in self.optional]
        inner = {
            f"{name}_{item}": component for name, part in parts.items() for item, component in part.components.items()
        }
        terms = [weights[name] * part.reward for name, part in parts.items()]
        if not math.isfinite(sum(terms)):
            raise RewardError(f"The weighted reward on {case.problem.origin} is not finite. Lower the weights.")
        return Verdict(
            round(math.fsum(terms), 12),  # 0.1 + 0.2 must tie with 0.3, or the difference would be standardised
            f"{failed[0]}:{parts[failed[0]].reason}" if failed else "correct",
            next((part.extracted for part in parts.values() if part.extracted is not None), None),
            any(part.unevaluated for part in parts.values()),
            success=not failed,
            components={**inner, **parts},
        )

    @property
    def _single(self) -> bool:
        return [weight for weight, _ in self.components.values()] == [1]

    def _rewards_of(self, source: str) -> list[Scorer]:
        return [reward for at, reward in enumerate(self.scorers) if reward and self.takes(at, source)]


class Scoring:
    """Scores one round. What can work beside the sampler starts on a rollout as soon as that has ended.

    That is a user's function of one rollout, and a built-in reward with `workers`. A function of the whole round has
    to wait. So do the other built-in rewards, which would only take the interpreter or the device from the sampler.
    """

    def __init__(self, reward: Composite, state: TrainerState, pools: ExitStack) -> None:
        self._reward, self._state, self._dispatcher = reward, state, reward.dispatcher
        self.cases: dict[int, Case] = {}
        self._unbroken = 0  # cases from the first on that have all ended
        self._scored: list[dict[int, Verdict | Future[Verdict]]] = [{} for _ in reward.scorers]
        self._pools: dict[int, ThreadPoolExecutor] = {}
        for at, scorer in enumerate(reward.scorers):
            if (workers := getattr(scorer, "workers", 1)) > 1:
                self._pools[at] = ThreadPoolExecutor(workers)
                pools.callback(self._pools[at].shutdown, cancel_futures=True)

    def add(self, index: int, case: Case) -> None:
        """`index` is its place in the round. Calls are made when the dispatcher next advances."""
        self.cases[index], first = case, self._unbroken
        while self._unbroken in self.cases:
            self._unbroken += 1
        for at, scorer in enumerate(self._reward.scorers):
            if not (taken := self._reward.takes(at, case.problem.source)):
                self._scored[at][index] = NOT_APPLICABLE
            if not isinstance(scorer, FunctionReward):
                if taken and at in self._pools:
                    self._scored[at][index] = self._pools[at].submit(_built_in_verdict, scorer, case)
            elif not scorer.takes_rounds:
                # A function that is called one at a time may keep state, so the order must not be the sampler's.
                any_order = scorer.is_async or self._dispatcher.threads > 1
                for due in [index] if any_order else range(first, self._unbroken):
                    self._submit(at, scorer, [due])

    def verdicts(self, count: int) -> list[Verdict]:
        """Of all `count` cases, in order."""
        self._dispatcher.wait(lambda: len(self.cases) == count)  # environments may still be scoring their episodes
        cases = [self.cases[index] for index in range(count)]
        for at, scorer in enumerate(self._reward.scorers):
            if isinstance(scorer, FunctionReward) and scorer.takes_rounds:
                self._submit(at, scorer, range(count))
        self._dispatcher.wait()

        def verdict(at: int, scorer: Scorer | None, index: int) -> Verdict:
            found = self._scored[at].get(index) or _built_in_verdict(scorer, cases[index])
            return found.result() if isinstance(found, Future) else found

        scorers = enumerate(self._reward.scorers)
        return self._reward.joined(
            cases, [[verdict(*numbered, index) for index in range(count)] for numbered in scorers]
        )

    def _submit(self, at: int, scorer: FunctionReward, indices: Sequence[int]) -> None:
        indices = [index for index in indices if self._reward.takes(at, self.cases[index].problem.source)]
        cases = [self.cases[index] for index in indices]

        def then(reply: Any) -> None:
            self._scored[at] |= zip(indices, scorer.verdicts(cases, reply), strict=True)

        if cases:
            self._dispatcher.submit(scorer.job(cases, self._state), then)


def _built_in_verdict(reward: Scorer | None, case: Case) -> Verdict:
    assert not isinstance(reward, FunctionReward)
    if reward is None:
        return case.outcome or NOT_APPLICABLE
    if getattr(reward, "reads_transcripts", False) or not case.episode:
        return reward.score(case.response, case.problem)
    last = case.episode.turns[-1]
    problem = case.problem if last.in_reasoning is None else replace(case.problem, in_reasoning=last.in_reasoning)
    return reward.score(last.action, problem)
