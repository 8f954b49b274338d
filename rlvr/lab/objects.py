"""The lab's model, problems, rewards and environment, under the names that a config has for them."""

from dataclasses import replace
from functools import partial
from pathlib import Path

from rlvr.config import Config
from rlvr.config.lab import GymConfig
from rlvr.data.presets import Splits
from rlvr.data.problems import identity
from rlvr.errors import UserError
from rlvr.lab import TINY
from rlvr.lab.gym.contract import gym_environments, gym_problems
from rlvr.lab.strict_json import JsonReward, json_splits
from rlvr.lab.warm_up import write_tiny
from rlvr.runs.folder import RunFolder
from rlvr.types import Objects


def with_lab(command: str, config: Config, objects: Objects) -> Objects:
    in_gym = config.env.name == "gym"
    if not in_gym and config.gym != GymConfig():
        raise UserError("The gym.* settings apply only to the gym. Set env.name=gym, or experiment=gym_hidden.")
    named = TINY in (config.model.name, config.eval.baseline)
    if named and command != "audit" and Path(TINY, "config.json").is_file() and not (config.resume and _exists(config)):
        raise UserError(
            f"{TINY} is the name of rlvr's built-in toy model, and also of a model's folder here. "
            f"For the folder, write ./{TINY}; for the toy, work in another directory."
        )
    if named and command == "eval":
        raise UserError("The tiny model is made by rlvr train. Score a run with eval.run=RUN, or RUN/start by name.")
    rewards = {"json": JsonReward(format_only=False), "json_format": JsonReward(format_only=True)}
    environment = {"gym": gym_environments(config.gym)} if in_gym else {}
    objects = replace(
        objects,
        data={"json": _json_preset, "gym": _gym_preset, **objects.data},
        code={**rewards, **environment, **objects.code},
    )
    return replace(objects, models={TINY: partial(write_tiny, config, objects), **objects.models})


def _exists(config: Config) -> bool:
    return bool(config.run.dir) and RunFolder(Path(str(config.run.dir))).started


def _json_preset() -> Splits:
    train, dev, sealed = json_splits()
    origins = {identity(problem.text): problem.origin for problem in sealed}
    return Splits(train, dev, sealed, origins, [{"id": "json", "role": "train"}])


def _gym_preset() -> Splits:
    return Splits(gym_problems(held_out=False), gym_problems(held_out=True), [], {}, [{"id": "gym", "role": "train"}])
