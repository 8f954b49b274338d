"""From the names in a config to the rewards and the environment that they stand for."""

import difflib
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cache, partial
from typing import Any

from rlvr.concurrency import Dispatcher
from rlvr.config import Config
from rlvr.config.rewards import Component, label_of
from rlvr.envs.environment import Environments, user_environments
from rlvr.envs.tools import Tool, Toolbox, make_tool
from rlvr.errors import UserError
from rlvr.rewards.boxed import BoxedReward
from rlvr.rewards.code.interpreter import python_tool
from rlvr.rewards.code.reward import CodeReward
from rlvr.rewards.composite import Composite, Scorer
from rlvr.rewards.countdown import CountdownReward
from rlvr.rewards.function import function_reward
from rlvr.rewards.reasoning.reward import ReasoningReward
from rlvr.rewards.reward import Reward
from rlvr.rewards.rubric import RubricReward
from rlvr.rewards.rubric_file import read_rubric
from rlvr.rewards.steps import AGGREGATES, StepsReward
from rlvr.user_code import find_function


def open_reward(config: Config, given: Mapping[str, Any]) -> Composite:
    """`given` holds what came from Python: functions and classes, or a finished `Reward` or `Environments`."""
    settings = config.reward
    dispatcher = Dispatcher(settings.concurrency, settings.timeout)
    environments = _environments(config, given, dispatcher)
    tools = Toolbox([_tool(name, config, given) for name in config.env.tools]) if config.env.tools else None
    ready = {name: reward for name, reward in given.items() if isinstance(reward, Reward)}

    @cache
    def find(key: str, name: str) -> Scorer | None:
        if name == "environment":
            if environments is None:
                raise UserError(f"{key} names the environment's reward, but there is none. Set env.name.")
            return None
        if name in ready:
            return ready[name]
        if key == "reward.function" or label_of(name) != name:
            return function_reward(find_function(key, name, given))
        if name not in (built_in := _built_in(config)):
            names = [*built_in, *ready]
            close = difflib.get_close_matches(name.lower(), names, 1)
            raise UserError(
                f"{key} names {name}, which is no built-in reward.{f' Did you mean {close[0]}?' if close else ''} "
                f"Choose from {', '.join(names)}, or give a function as module.name."
            )
        return built_in[name]()

    key = "reward.components" if settings.components else "reward.function" if settings.function else "reward.name"
    only = Component(settings.function or settings.name or ("environment" if environments else "boxed"))
    paid = settings.components or ([] if settings.routes else [only])
    components = {label_of(name): (1.0, find("reward.by_source", name)) for name in sorted(settings.routes.values())}
    components |= {part.label: (part.weight, find(key, part.reward)) for part in paid}
    monitors = {label_of(name): find("reward.monitors", name) for name in settings.monitors}
    optional = frozenset(part.label for part in settings.components if not part.required)
    routes = {source: label_of(name) for source, name in sorted(settings.routes.items())}
    return Composite(components, monitors, environments, optional, dispatcher, config.train.steps, tools, routes)


def _built_in(config: Config) -> dict[str, Callable[[], Reward]]:
    return {
        "boxed": lambda: BoxedReward(config.reward.version),
        "boxed_ordered": lambda: BoxedReward(config.reward.version, ordered=True),
        **{f"steps_{name}": partial(StepsReward, name, config.reward.version) for name in AGGREGATES},
        "code_hidden": lambda: CodeReward("hidden", False, config.code, config.prompt),
        "code_public": lambda: CodeReward("public", False, config.code, config.prompt),
        "code_hidden_share": lambda: CodeReward("hidden", True, config.code, config.prompt),
        "code_public_share": lambda: CodeReward("public", True, config.code, config.prompt),
        "countdown": CountdownReward,
        "reasoning_gym": lambda: ReasoningReward(config.data.task_kwargs, partial_credit=False),
        "reasoning_gym_partial": lambda: ReasoningReward(config.data.task_kwargs, partial_credit=True),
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
    cap = config.env.max_tokens if config.env.has_turns else config.rollout.max_new_tokens
    if name == "reward_model":
        return RewardModel(config.judge.reward_model, device, cap)
    return RubricModel(read_rubric(config.judge.rubric), config.judge.model, device, cap)


def _environments(config: Config, given: Mapping[str, Any], dispatcher: Dispatcher) -> Environments | None:
    if (name := config.env.name) is None:
        return None
    shaped = config.env.shaping > 0
    if not isinstance(environments := given.get(name), Environments):
        environments = user_environments(find_function("env.name", name, given), shaped)
    return replace(environments, shaped=shaped, dispatcher=dispatcher)


def _tool(name: str, config: Config, given: Mapping[str, Any]) -> Tool:
    if name == "python":
        return python_tool(config.code)
    code = find_function("env.tools", name, given)
    return make_tool(code.name, code.function, {"path": code.path, "source_hash": code.source_hash})
