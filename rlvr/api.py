"""The Python API. Each function turns its arguments into settings and objects, and runs what the command line runs."""

import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, TypedDict, Unpack

from rlvr import commands
from rlvr.config import Config, flatten
from rlvr.config.inputs import check_typed_texts
from rlvr.config.presets import named_by, with_presets
from rlvr.configure import configure
from rlvr.errors import UserError, file_errors_explained
from rlvr.models.loaded import LoadedModel
from rlvr.runs.run import Run
from rlvr.types import OBJECT, Callback, Objects
from rlvr.user_code import name_of

if TYPE_CHECKING:
    from torch.nn import Module
    from transformers import PreTrainedTokenizerBase

Code = Callable[..., Any] | str  # a function or class, or its name


class Arguments(TypedDict, total=False):
    """What `train`, `sft` and `evaluate` take. `train` describes them."""

    model: "str | os.PathLike[str] | Module | None"
    tokenizer: "PreTrainedTokenizerBase | None"
    data: str | os.PathLike[str] | Iterable[Any] | None
    dev_data: str | os.PathLike[str] | Iterable[Any] | None
    rewards: Code | Sequence[Code] | Mapping[str, Code] | None
    reward_weights: Sequence[float] | None
    env: Code | None
    tools: Sequence[Code] | None
    advantages: Code | None
    loss: Code | None
    callbacks: Sequence[Callback] | None
    settings: Mapping[str, Any] | None


def train(**arguments: Unpack[Arguments]) -> Run:
    """Train a model by reinforcement learning, as `rlvr train` does. With no arguments, this is the reference run.

    Wherever a function or class is taken, its import path is too.

    You can train twice in one process, from a thread, and inside a notebook's event loop. Signal handlers and torch's
    global settings are left as they were. Under torchrun every process makes the same call, and callbacks run in the
    first one.

    Keyword Args:
        model: A hub id, a folder, a checkpoint such as `"RUN:best"`, or a loaded transformers or PEFT model. A loaded
            one holds the trained weights afterwards.
        tokenizer: The tokenizer of a loaded model.
        data: The training problems, as a list of dicts, a `datasets.Dataset`, a DataFrame, a path or a list of paths.
        dev_data: Held-out problems to evaluate on, in any of the same forms.
        rewards: One reward, a list whose scores are added, or a dict from each source of data to its reward. A reward
            is a built-in one's name, or a function: `f(response, task)`, or one in TRL's or verl's form. The default
            is `"boxed"`.
        reward_weights: One for each reward of a list. A reward with the weight 0 is only logged.
        env: A class that meets the `Environment` protocol, for episodes of several turns.
        tools: Functions that the model may call, or `"python"` for the sandboxed interpreter.
        advantages: A function from a `[groups, group_size]` tensor of rewards to advantages of the same shape.
        loss: A preset's name, such as `"dapo"`, or a function that gives each token's loss.
        callbacks: Functions that get each step's metrics as a dict. If one returns `True`, the run is saved and ends.
        settings: Any config key, dotted or nested, and any preset, as in `{"train.steps": 20, "prompt": "plain"}`.
            To resume a run, repeat the call with its `"run.dir"` and `"resume": "auto"`.

    Returns:
        The run, with its folder, checkpoints and metrics.

    Raises:
        UserError: For a mistake that you can put right. If a reward or a callback fails, the finished steps are saved.
        KeyboardInterrupt: After Ctrl-C or a notebook's stop button, once the finished steps are saved.
    """
    return commands.train("train", *prepare("train", arguments))


def sft(**arguments: Unpack[Arguments]) -> Run:
    """Fine-tune a model on conversations, completions or worked solutions, as `rlvr sft` does.

    It takes the arguments of `train`, and its run's `last` or `best` can be the `model` of that.
    """
    return commands.train("sft", *prepare("sft", arguments))


def evaluate(**arguments: Unpack[Arguments]) -> dict[str, Any]:
    """Score a model, as `rlvr eval` does. It takes the arguments of `train`.

    Returns:
        The JSON object that the command prints. Its `accuracy` has the 95% interval `accuracy_low` to `accuracy_high`.
    """
    return commands.evaluate(*prepare("eval", arguments))


def prepare(command: Literal["train", "sft", "eval"], arguments: Arguments) -> tuple[Config, Objects]:
    if unknown := sorted(arguments.keys() - Arguments.__annotations__.keys()):
        raise UserError(
            f"There is no argument called {unknown[0]}. Choose from {', '.join(Arguments.__annotations__)}; "
            'a config key goes in settings, as in settings={"train.steps": 20}.'
        )
    if not isinstance(overrides := arguments.get("settings") or {}, Mapping):
        raise UserError(f'settings is a {type(overrides).__name__}. Give a dict, such as {{"train.steps": 20}}.')
    given = _Given()
    given.add_model(arguments.get("model"), arguments.get("tokenizer"), trained=command != "eval")
    given.add_data("data.path", "data", arguments.get("data"))
    given.add_data("data.dev_path", "dev_data", arguments.get("dev_data"))
    given.add_rewards(arguments.get("rewards"), arguments.get("reward_weights"))
    for key, argument in (("env.name", "env"), ("loss.advantages", "advantages"), ("loss.function", "loss")):
        if (code := arguments.get(argument)) is not None:
            given.settings[key] = given.name_code(argument, code)
    if tools := _listed(arguments.get("tools")):
        given.settings["env.tools"] = [given.name_code("tools", tool) for tool in tools]
    if isinstance(loss := arguments.get("loss"), str) and loss.isidentifier():  # a preset, as on the command line
        given.settings["loss"] = given.settings.pop("loss.function")

    settings = flatten(overrides)
    check_typed_texts(settings)
    if twice := [key for key, value in given.settings.items() if value and settings.get(key, value) != value]:
        raise UserError(f"{twice[0]} is set by an argument, and again in settings. Leave one of the two out.")
    settings = given.settings | settings
    named = {*settings, *named_by(settings.get("experiment"))}
    with file_errors_explained():
        config = configure(command, with_presets(command, settings), named, given.models)
    callbacks = _listed(arguments.get("callbacks"))
    if odd := [callback for callback in callbacks if not callable(callback)]:
        raise UserError(f"callbacks holds a {type(odd[0]).__name__}. Each must be a function of a step's metrics.")
    return config, Objects(given.models, given.data, given.code, callbacks)


@dataclass
class _Given:
    """Each object gets a name, which stands for it in the config."""

    settings: dict[str, Any] = field(default_factory=dict)
    models: dict[str, Callable[[Path], None]] = field(default_factory=dict)
    data: dict[str, Any] = field(default_factory=dict)
    code: dict[str, Any] = field(default_factory=dict)

    def add_model(self, model: Any, tokenizer: Any, trained: bool) -> None:
        if model is None or isinstance(model, str | os.PathLike):
            if tokenizer is not None:
                raise UserError("tokenizer goes with a loaded model. Load the model too, or leave tokenizer out.")
            self.settings |= {} if model is None else {"model.name": os.fspath(model)}
            return
        loaded = LoadedModel(model, tokenizer, trained)
        self.settings["model.name"] = name = OBJECT + loaded.name
        self.models[name] = loaded

    def add_data(self, key: str, argument: str, data: Any) -> None:
        if isinstance(data, str | os.PathLike):
            self.settings[key] = os.fspath(data)
        elif isinstance(data, list | tuple) and data and all(isinstance(item, str | os.PathLike) for item in data):
            self.settings[key] = list(map(os.fspath, data))
        elif data is not None:
            self.settings[key] = name = OBJECT + argument
            self.data[name] = data

    def add_rewards(self, rewards: Any, weights: Any) -> None:
        if weights is not None and (isinstance(rewards, Mapping) or not isinstance(weights, Iterable)):
            raise UserError("reward_weights is a list with a number for each of a list of rewards. Give both as lists.")
        if isinstance(rewards, Mapping):
            self.settings["reward.by_source"] = {
                key: self.name_code("rewards", reward) for key, reward in rewards.items()
            }
            return
        names = [self.name_code("rewards", reward) for reward in _listed(rewards)]
        weights = [1.0] * len(names) if weights is None else list(weights)
        if len(weights) != len(names):
            raise UserError(f"There are {len(names)} rewards and {len(weights)} reward_weights. Give one for each.")
        if rewards is None:
            return
        if not any(weights):
            raise UserError("rewards has nothing to train on. Give at least one reward with a weight other than 0.")
        pairs = list(zip(names, weights, strict=True))
        paid = [{"reward": name, "weight": weight} for name, weight in pairs if weight != 0]
        alone = [component["weight"] for component in paid] == [1]
        self.settings |= {
            "reward.name": paid[0]["reward"] if alone else None,
            "reward.function": None,
            "reward.components": [] if alone else paid,
        }
        if monitors := [name for name, weight in pairs if weight == 0]:
            self.settings["reward.monitors"] = monitors

    def name_code(self, argument: str, code: Any) -> str:
        if isinstance(code, str):
            return code
        if not callable(code):
            raise UserError(f"{argument} has a {type(code).__name__}. Give a function or class, or its import path.")
        base = OBJECT + (re.sub(r"\W", "", name_of(code)) or argument)
        names = (base if number == 1 else f"{base}_{number}" for number in range(1, len(self.code) + 2))
        self.code[name := next(name for name in names if name not in self.code)] = code
        return name


def _listed(value: Any) -> list[Any]:
    return [] if value is None else list(value) if isinstance(value, list | tuple) else [value]
