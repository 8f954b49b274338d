"""The gym as a run sees it: problems, and an environment under a frozen contract."""

from collections.abc import Iterator
from dataclasses import asdict
from functools import partial
from random import Random

from rlvr.config.lab import GymConfig
from rlvr.envs.environment import Environments
from rlvr.lab.gym.environment import Gym
from rlvr.lab.gym.policies import POLICIES
from rlvr.lab.gym.tasks import tasks, tickets
from rlvr.lab.gym.verifiers import validation_fault
from rlvr.rewards.contracts import contract
from rlvr.types import Episode, Problem, Turn, Verdict

VERSION = 1


def gym_problems(held_out: bool) -> list[Problem]:
    return [
        Problem(text, None, {"problem": text, "task": task.name, "fix": task.fix}, f"gym, {task.name}, {text[4:-1]}")
        for text, ticket in tickets().items()
        if (task := ticket.task).held_out == held_out
    ]


def gym_environments(config: GymConfig) -> Environments:
    def fault(problem: Problem) -> str | None:
        if problem.text not in tickets() or problem.row.get("problem") != problem.text:
            return "env.name=gym has no such problem, so set data=gym"
        return validation_fault(tickets()[problem.text], config)

    frozen = contract("gym", VERSION, _rules(config), **asdict(config))
    return Environments("gym", partial(Gym, config), frozen, fault)


def scripted_episodes(
    policy: str, config: GymConfig, problems: list[Problem], seed: int = 0
) -> Iterator[tuple[Episode, Verdict]]:
    """One for each problem, played as the loop would play it."""
    environments, random = Environments("gym", partial(Gym, config), {}, shaped=True), Random(seed)
    for problem in problems:
        seed = random.getrandbits(32)
        yield environments.replay(problem, seed, POLICIES[policy](tickets()[problem.text].task.fix, random))


def _rules(config: GymConfig) -> object:
    """The tasks, and how scripted episodes go."""
    problems = gym_problems(held_out=False)[:5]
    played = [
        ({"seed": episode.seed, "turns": [_scored(turn) for turn in episode.turns]}, asdict(verdict))
        for name in POLICIES
        for episode, verdict in scripted_episodes(name, config, problems)
    ]
    sources = {text: ticket.source for text, ticket in tickets().items()}
    return [asdict(task) for task in tasks()], sources, played


def _scored(turn: Turn) -> dict[str, object]:
    """By name, so that a turn's other fields do not move the fingerprint that stored runs have."""
    return {name: getattr(turn, name) for name in ("action", "observation", "reward", "potential")}
