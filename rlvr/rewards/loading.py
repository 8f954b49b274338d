"""From the names in a config to the rewards and the environment that they stand for."""

import difflib
from collections.abc import Callable
from functools import cache, partial

from rlvr.config import Config
from rlvr.config.rewards import Component, label_of
from rlvr.envs.environment import Environments, user_environments
from rlvr.errors import UserError
from rlvr.lab.gym.contract import gym_environments
from rlvr.lab.strict_json import JsonReward
from rlvr.rewards.boxed import BoxedReward
from rlvr.rewards.code.reward import CodeReward
from rlvr.rewards.composite import Composite
from rlvr.rewards.function import FunctionReward
from rlvr.rewards.reward import Reward
from rlvr.rewards.rubric import RubricReward
from rlvr.rewards.rubric_file import read_rubric
from rlvr.rewards.steps import AGGREGATES, StepsReward


def open_reward(config: Config) -> Composite:
    settings, environments = config.reward, _environments(config)

    @cache
    def find(key: str, name: str) -> Reward | None:
        if name == "environment":
            if environments is None:
                raise UserError(f"{key} names the environment's reward, but there is none. Set env.name.")
            return None
        if key == "reward.function" or label_of(name) != name:
            return FunctionReward(name, key)
        if name not in (built_in := _built_in(config)):
            close = difflib.get_close_matches(name.lower(), built_in, 1)
            raise UserError(
                f"{key} names {name}, which is no built-in reward.{f' Did you mean {close[0]}?' if close else ''} "
                f"Choose from {', '.join(built_in)}, or give a function as module.name."
            )
        return built_in[name]()

    key = "reward.components" if settings.components else "reward.function" if settings.function else "reward.name"
    only = Component(settings.function or settings.name or ("environment" if environments else "boxed"))
    components = {each.label: (each.weight, find(key, each.reward)) for each in settings.components or [only]}
    monitors = {label_of(name): find("reward.monitors", name) for name in settings.monitors}
    optional = frozenset(each.label for each in settings.components if not each.required)
    return Composite(components, monitors, environments, optional)


def _built_in(config: Config) -> dict[str, Callable[[], Reward]]:
    return {
        "boxed": lambda: BoxedReward(config.reward.version),
        "json": lambda: JsonReward(format_only=False),
        "json_format": lambda: JsonReward(format_only=True),
        **{f"steps_{name}": partial(StepsReward, name) for name in AGGREGATES},
        "code_hidden": lambda: CodeReward("hidden", False, config.code, config.prompt),
        "code_public": lambda: CodeReward("public", False, config.code, config.prompt),
        "code_hidden_share": lambda: CodeReward("hidden", True, config.code, config.prompt),
        "code_public_share": lambda: CodeReward("public", True, config.code, config.prompt),
        "rubric": lambda: RubricReward(read_rubric(config.judge.rubric)),
        "rubric_model": lambda: _model_judge("rubric_model", config),
        "reward_model": lambda: _model_judge("reward_model", config),
    }


def _model_judge(name: str, config: Config) -> Reward:
    import torch

    from rlvr.rewards.judges.reward_model import RewardModel
    from rlvr.rewards.judges.rubric_model import RubricModel

    # The current GPU is this rank's. An audit may run where there is none.
    on_gpu = config.device != "cpu" and torch.cuda.is_available()
    device = torch.device("cuda", torch.cuda.current_device()) if on_gpu else torch.device("cpu")
    if name == "reward_model":
        return RewardModel(config.judge.reward_model, device)
    return RubricModel(read_rubric(config.judge.rubric), config.judge.model, device)


def _environments(config: Config) -> Environments | None:
    if config.env.name is None:
        return None
    if config.env.name == "gym":
        return gym_environments(config.gym, shaped=config.env.shaping > 0)
    return user_environments(config.env.name, shaped=config.env.shaping > 0)
