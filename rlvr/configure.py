"""Settings to a config that stands by itself: paths absolute, the template read, a stored run's settings filled in.

The command line and the Python API both come through here, which is why they give the same run.
"""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from rlvr.config import Config, flatten
from rlvr.config.inputs import LORA_RATE_FACTOR, PLACEHOLDER, DataConfig, ModelConfig
from rlvr.config.outputs import RunConfig
from rlvr.config.presets import with_presets, with_task_templates
from rlvr.config.rewards import JudgeConfig
from rlvr.config.schema import KEYS, build_config
from rlvr.data.hub import names_hub
from rlvr.data.presets import HUB_PRESETS
from rlvr.data.splits import PRESET
from rlvr.errors import UserError, first_line
from rlvr.lab import TINY
from rlvr.runs.folder import RunFolder, open_run
from rlvr.runs.naming import NamedRun, absolute, find_run, model_path, split_name
from rlvr.runs.settings import FORMER_DEFAULTS, dotted, recorded_settings, relocated
from rlvr.text import read_text
from rlvr.types import OBJECT

MAX_TEMPLATE_BYTES = 2**20
_CAP = "rollout.max_new_tokens"
_PROMPT_CHOICES = frozenset({"prompt", "prompt.file", "prompt.template"})


@dataclass(frozen=True)
class _Command:
    """What a command or a call asks for. Settings go by dotted key."""

    name: str
    given: Mapping[str, Any]
    defaults: Mapping[str, Any]
    named: frozenset[str]
    models: Mapping[str, Any]

    @property
    def changed(self) -> dict[str, Any]:
        """Naming a group, as in `prompt=boxed`, sets its keys even where they are the defaults."""
        return {
            key: value
            for key, value in self.given.items()
            if {key, key.partition(".")[0]} & self.named or value != self.defaults[key]
        }


def configure(
    name: str, settings: Mapping[str, Any], named: Collection[str], models: Mapping[str, Any] | None = None
) -> Config:
    """The config of the command `name`. `settings` have their presets filled in.

    `named` are the keys and groups that the user wrote, and `models` are those that a script has loaded. If `resume` or
    `eval.run` names a run, the result is that run's config, under whatever the user set.
    """
    _check_stored_run(name, config := build_config(settings))
    run = _stored_run(config)
    stored = relocated(flatten(run.folder.read_settings()), run.folder.path) if run else {}
    if run and config.resume == "auto" and _stood_for(config.model.name, stored["model.name"]):
        # Gone, it would be refused, or taken for a hub id.
        config = replace(config, model=replace(config.model, name=stored["model.name"]))
    defaults = dotted(build_config(with_presets(name, {})))
    command = _Command(name, dotted(config), defaults, frozenset(named), models or {})

    if run and config.resume != "auto":
        merged = _over_stored(command, run, stored)
    else:
        merged = _completed(command, _resolved(config), run.folder if run else None, stored)
    if run and "reading" not in run.folder.read_manifest():
        unset = (key for key in FORMER_DEFAULTS if key not in named and command.given[key] == defaults[key])
        merged |= {key: FORMER_DEFAULTS[key] for key in unset if stored.get(key) == FORMER_DEFAULTS[key]}
    # A run that an earlier release began without the preset's seal goes on without.
    had_own = config.resume and (stored.get("data.path") or stored.get("data.hub"))
    unsealed = had_own and PRESET + config.data.name not in stored["data.sealed"]
    return _with_preset_seal(_resolved(build_config(merged)), "data.name" in command.changed and not unsealed)


def _over_stored(command: _Command, run: NamedRun, stored: Mapping[str, Any]) -> dict[str, Any]:
    """For `resume=RUN` and `eval.run=RUN`: what the command changes, over the run's own settings."""
    changed, home = command.changed, str(run.folder.path)
    if (
        "optim.lr" not in command.named
    ):  # a packaged rate is for a new run, and this one's may have been raised for LoRA
        changed.pop("optim.lr", None)
    if command.given["eval.run"]:
        return {**command.defaults, **stored, **_evaluating(command, run), **changed, "eval.run": home}
    if absolute(command.given["run.dir"] or home) != home:
        raise UserError("A run is resumed in its own folder. Leave run.dir out, or use resume=auto with it.")
    return {**command.defaults, **stored, **changed, "run.dir": home}


def _completed(command: _Command, config: Config, run: RunFolder | None, stored: Mapping[str, Any]) -> dict[str, Any]:
    """For a new run, and for its command repeated with `resume=auto`: what the model and the rewards imply is added."""
    named, source = command.named, _records_of(config.model, command)
    if run is None:
        taught = _taught(source, command.models)
    else:  # the checkpoint that gave the run its prompt may be gone by now, and rlvr sft may have gone by its data
        taught = {**stored} if run.read_manifest().get("ancestors") or command.name == "sft" else {}
    settings = {**command.given, **{key: taught[key] for key in _inheritable(command) & taught.keys()}}
    if command.name == "sft" and {"experiment", *_PROMPT_CHOICES} & named:
        settings["sft.use_template"] = stored.get("sft.use_template", not run)  # an earlier release's has none
    if config.reward.routes and not _PROMPT_CHOICES & named:
        prompt = with_task_templates(build_config(settings).prompt, config.reward.routes)
        settings |= {"prompt.template": prompt.template, "prompt.by_source": prompt.by_source}
    if "optim.lr" not in named and (config.lora.rank or _is_adapter(source, command.models, run)):
        settings["optim.lr"] = float(f"{config.optim.lr * LORA_RATE_FACTOR:g}")  # our rates are for all weights
    if run and "checkpoint.keep" not in named:  # or the default would delete checkpoints
        kept = recorded_settings(run.read_manifest())["checkpoint.keep"]
        settings["checkpoint.keep"] = max(config.checkpoint.keep, kept)
    return settings


def _is_adapter(source: str, models: Mapping[str, Any], run: RunFolder | None) -> bool:
    """A stored run answers too, since the model that it started from may be gone by now."""
    is_adapter = getattr(models.get(source), "has_adapter", Path(source, "adapter_config.json").is_file())
    return bool(is_adapter or (run and run.has_adapter))


def _stored_run(config: Config) -> NamedRun | None:
    if config.resume == "auto":
        started = config.run.dir and RunFolder(Path(absolute(config.run.dir))).started
        return NamedRun(open_run(str(config.run.dir))) if started else None
    if not (name := config.eval.run or config.resume):
        return None
    run = find_run(name)
    if config.resume and run.step not in (None, *run.checkpoints.steps()[-1:]):
        raise UserError(
            f"A run goes on from its newest checkpoint, and step {run.step} is not that. Give "
            f"resume={run.folder.path}, or start a new run from those weights with model.name={name}."
        )
    return run


def _stood_for(name: str, stored: str) -> bool:
    """Whether `name` is the folder `stored`, or picked it from its run and it has since been deleted."""
    checkpoint = Path(stored)
    choices = "", ":best", ":last", ":" + checkpoint.name.removeprefix("step-").lstrip("0")
    picked = checkpoint.name.startswith("step-") and absolute(name) in [
        f"{checkpoint.parent}{choice}" for choice in choices
    ]
    return absolute(name) == stored or (picked and not checkpoint.exists())


def _check_stored_run(command: str, config: Config) -> None:
    if command == "eval" and config.resume:
        raise UserError("An evaluation cannot be resumed. To score a run with its own config, use eval.run=RUN.")
    if command == "probe" and config.resume:
        raise UserError("A probe cannot be resumed. To probe a checkpoint, give it as model.name.")
    if command != "eval" and config.eval.run:
        raise UserError("eval.run is for rlvr eval. To train a run further, use resume=RUN.")
    if config.resume == "auto" and config.run.dir is None:
        raise UserError("resume=auto continues run.dir, which is not set. Add run.dir=FOLDER.")


def _evaluating(command: _Command, run: NamedRun) -> dict[str, Any]:
    """What an evaluation does not take from the run's settings."""
    model = run.folder.path if run.step is None else run.checkpoint()
    overrides = {"run.dir": None, "model.name": str(model), "model.revision": None}
    if {"data.name", "data.path", "data.hub"} & {*command.changed}:  # other problems: the run's say nothing of them
        return overrides | {
            key: value for key, value in command.defaults.items() if key.startswith(("data.", "eval.limit"))
        }
    return overrides


def _records_of(model: ModelConfig, command: _Command) -> str:
    """The model's name, or for one that the user has named on the hub, a local folder with its history."""
    if "model.name" not in command.named or model.name in (*command.models, TINY) or Path(model.name).is_absolute():
        return model.name
    from rlvr.models.folder import hub_records

    return str(hub_records(model.name, model.revision) or model.name)


def _taught(name: str, models: Mapping[str, Any]) -> dict[str, Any]:
    """The prompt and the cap that a model was last trained with, if rlvr trained it."""
    ours = ("history.json", "checkpoint.json")
    if name not in models and not (Path(name).is_absolute() and any(Path(name, file).is_file() for file in ours)):
        return {}
    from rlvr.models.loaded import LoadedModel  # these import torch, which takes seconds
    from rlvr.runs.history import loaded_history, read_history

    loaded = models.get(name)
    history = loaded_history(loaded) if isinstance(loaded, LoadedModel) else read_history(Path(name))
    if not history.stages:
        return {}
    return flatten({"prompt": history.stages[-1].prompt, _CAP: history.stages[-1].max_new_tokens})


def _inheritable(command: _Command) -> set[str]:
    """The keys of the prompt and the cap that the user has left open. An experiment settles them all."""
    if "experiment" in command.named:
        return set()
    changed = {*command.changed}
    other_prompt = {"prompt.template", "prompt.file"} & changed
    return {key for key in KEYS if key == _CAP or (key.startswith("prompt.") and not other_prompt)} - changed


def _with_preset_seal(config: Config, named: bool) -> Config:
    """A preset that is named beside the user's own problems gives none of its own, but keeps its seal."""
    data = config.data
    sealing = data.name in (*HUB_PRESETS, "json") and (named or data.name != DataConfig.name)
    if sealing and (data.path or data.hub) and PRESET + data.name not in data.sealed:
        return replace(config, data=replace(data, sealed=(*data.sealed, PRESET + data.name)))
    return config


def _resolved(config: Config) -> Config:
    """A resume then works from anywhere, and the default model's pin is kept to that model."""
    model, data, prompt, judge, evaluation = config.model, config.data, config.prompt, config.judge, config.eval
    if model.name != ModelConfig.name and model.revision == ModelConfig.revision:
        model = replace(model, revision=None)
    if model.chat_template:
        model = replace(model, chat_template=_chat_template(model.chat_template))
    if prompt.file:
        prompt = replace(prompt, template=_read_template(Path(absolute(prompt.file))), file=None)
    data = replace(
        data,
        path=_mapped(absolute, data.path),
        dev_path=_mapped(_source, data.dev_path),
        sealed=tuple(map(_source, data.sealed)),
    )
    return replace(
        config,
        model=replace(model, name=_if_local(model.name)),
        data=data,
        prompt=prompt,
        judge=JudgeConfig(
            rubric=judge.rubric and absolute(judge.rubric),
            model=judge.model and _if_local(judge.model),
            reward_model=judge.reward_model and absolute(judge.reward_model),
        ),
        eval=replace(evaluation, baseline=evaluation.baseline and _if_local(evaluation.baseline)),
        sft=replace(config.sft, rollouts=config.sft.rollouts and _pinned(config.sft.rollouts)),
        run=RunConfig(config.run.dir and absolute(config.run.dir)),
    )


def _mapped(resolve: Callable[[str], str], names: str | tuple[str, ...] | None) -> str | tuple[str, ...] | None:
    return resolve(names) if isinstance(names, str) else names and tuple(map(resolve, names))


def _source(name: str) -> str:
    return name if name.startswith(PRESET) or names_hub(name) else absolute(name)


def _if_local(name: str) -> str:
    """What names nothing on this machine may be a hub id. A folder called like the tiny model is `./tiny`."""
    if name == TINY or name.startswith(OBJECT):
        return name
    name = model_path(name)
    return absolute(name) if Path(absolute(name)).is_dir() else name


def _pinned(run: str) -> str:
    """RUN:best as the folder of that step, since a run that goes on may find a better one."""
    if split_name(run)[1] is None:
        return absolute(run)
    named = find_run(run, any_step=True)
    return str(named.checkpoints.path(named.step or 0))


def _read_file(key: str, path: Path) -> str:
    try:
        if path.stat().st_size > MAX_TEMPLATE_BYTES:
            raise UserError(f"{key}={path} is larger than 1 MiB. Give the file that holds the template.")
        return read_text(path)
    except OSError as error:
        raise UserError(f"{key}={path} cannot be read: {error.strerror or first_line(error)}.") from error


def _chat_template(given: str) -> str:
    """From its text, or from the name of its file."""
    text = given if "{{" in given else _read_file("model.chat_template", Path(absolute(given)))
    if "{{" not in text:
        raise UserError(f"model.chat_template={given} is no chat template. Give a Jinja file, as transformers takes.")
    return text


def _read_template(path: Path) -> str:
    text = _read_file("prompt.file", path)
    if "{" not in text:
        raise UserError(f"prompt.file={path} has no {PLACEHOLDER}. Put it where the problem's text goes.")
    return text.removesuffix("\n")  # the one that an editor adds
