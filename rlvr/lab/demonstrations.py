"""Scripted attempts at a preset's problems, which `model.name=tiny` imitates before it is trained."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from random import Random

from rlvr.config.inputs import DataConfig
from rlvr.errors import UserError
from rlvr.lab.gym.policies import demonstrate
from rlvr.lab.strict_json import rough_attempt
from rlvr.types import Problem

Turns = Sequence[tuple[str, str | None]]  # each action and its observation; the last observation is not used
Script = Callable[[Problem, Random], Turns]


@dataclass(frozen=True)
class Demonstration:
    problem: Problem
    turns: Turns


def _near_sum(problem: Problem, random: Random) -> Turns:
    return [(rf"\boxed{{{int(problem.reference or 0) + random.choice((-1, 0, 0, 1))}}}", None)]


# A script should be wrong some of the time, or training has nothing left to teach.
SCRIPTS: Mapping[str, Script] = {
    "arithmetic": _near_sum,
    "json": rough_attempt,
    "gym": demonstrate,
}
# Shown first. Among wrong guesses alone, some seeds never find the part of the text that decides the right action.
OPENINGS: Mapping[str, Script] = {"gym": partial(demonstrate, name="oracle")}


def script_of(config: DataConfig) -> Script:
    if config.path or config.hub or config.name not in SCRIPTS:
        raise UserError(
            "model.name=tiny is warmed up on a preset's demonstrations, and this data has none. "
            f"Choose data={' or data='.join(SCRIPTS)}, or another model. For a folder called tiny, write ./tiny."
        )
    return SCRIPTS[config.name]


def demonstrations(script: Script, problems: Sequence[Problem], seed: int) -> Iterator[Demonstration]:
    """Without end."""
    random = Random(f"demonstrations {seed}")
    while True:
        problem = random.choice(problems)
        yield Demonstration(problem, script(problem, random))
