"""Settings to a config that stands by itself: paths absolute, the template read, a stored run's settings filled in.

The command line and the Python API both come through here, which is why they give the same run.
"""

import os
from collections.abc import Collection, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from rlvr import lab
from rlvr.config import Config, flatten
from rlvr.config.inputs import PLACEHOLDER, ModelConfig
from rlvr.config.outputs import RunConfig
from rlvr.config.presets import with_presets
from rlvr.config.rewards import JudgeConfig
from rlvr.config.schema import as_settings, build_config
from rlvr.data.hub import names_hub
from rlvr.errors import UserError, first_line
from rlvr.runs.folder import RunFolder, open_run
from rlvr.runs.settings import recorded_settings
from rlvr.text import read_text
from rlvr.types import OBJECT

MAX_TEMPLATE_BYTES = 2**20


def configure(command: str, settings: Mapping[str, Any], named: Collection[str]) -> Config:
    """`settings` have their presets filled in. `named` are the keys and groups that the user wrote.

    If `resume` or `eval.run` names a run, the result is that run's config, under whatever the user set.
    """
    given = flatten(as_settings(build_config(settings)))
    usual = flatten(as_settings(build_config(with_presets(command, {}))))
    config = _resolved(build_config(given))
    # Naming a group, as in `prompt=boxed`, sets its keys even where they are the defaults.
    changed = {
        key: value for key, value in given.items() if {key, key.partition(".")[0]} & {*named} or value != usual[key]
    }

    def over(run: RunFolder, under: Mapping[str, Any]) -> Config:
        return _resolved(build_config({**usual, **flatten(run.read_settings()), **under, **changed}))

    if command == "eval":
        if config.resume:
            raise UserError("An evaluation cannot be resumed. To score a run with its own config, use eval.run=RUN.")
        if config.eval.run is None:
            return config
        run = open_run(config.eval.run)
        under: dict[str, Any] = {"run.dir": None, "model.name": str(run.path), "model.revision": None}
        if changed.keys() & {"data.name", "data.path", "data.hub"}:  # other problems: the run's say nothing of them
            under |= {key: value for key, value in usual.items() if key.startswith(("data.", "eval.limit"))}
        elif flatten(run.read_settings()).get("data.dev_path"):
            under["eval.split"] = "dev"
        return over(run, under)
    if command == "probe" and config.resume:
        raise UserError("A probe cannot be resumed. To probe a checkpoint, give it as model.name.")
    if config.eval.run:
        raise UserError("eval.run is for rlvr eval. To train a run further, use resume=RUN.")
    if config.resume == "auto" and config.run.dir is None:
        raise UserError("resume=auto continues run.dir, which is not set. Add run.dir=FOLDER.")
    if config.resume in (None, "auto"):
        return config
    run = open_run(str(config.resume))
    if config.run.dir not in (None, str(run.path)):
        raise UserError("A run is resumed in its own folder. Leave run.dir out, or use resume=auto with it.")
    return replace(over(run, {}), run=RunConfig(str(run.path)))


def recorded_config(run: RunFolder) -> Config:
    """As the manifest has it. Keys that are newer than the run take their defaults."""
    return build_config(recorded_settings(run.read_manifest()))


def absolute(path: str) -> str:
    # Not Path.resolve: the hub's cache links to files without a suffix. Not Path.expanduser: it can raise.
    return path if path.startswith(OBJECT) else os.path.abspath(os.path.expanduser(path))  # noqa: PTH100, PTH111


def _resolved(config: Config) -> Config:
    """A resume then works from anywhere, and the default model's pin is kept to that model."""
    model, data, prompt, judge, evaluation = config.model, config.data, config.prompt, config.judge, config.eval
    if model.name != ModelConfig.name and model.revision == ModelConfig.revision:
        model = replace(model, revision=None)
    if prompt.file:
        prompt = replace(prompt, template=_read_template(Path(absolute(prompt.file))), file=None)
    data = replace(
        data,
        path=data.path and absolute(data.path),
        dev_path=data.dev_path and _source(data.dev_path),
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
        sft=replace(config.sft, rollouts=config.sft.rollouts and absolute(config.sft.rollouts)),
        run=RunConfig(config.run.dir and absolute(config.run.dir)),
    )


def _source(name: str) -> str:
    return name if names_hub(name) else absolute(name)


def _if_local(name: str) -> str:
    """What names nothing on this machine may be a hub id. A folder called like a built-in model is `./name`."""
    return absolute(name) if name not in lab.MODELS and Path(absolute(name)).is_dir() else name


def _read_template(path: Path) -> str:
    try:
        if path.stat().st_size > MAX_TEMPLATE_BYTES:
            raise UserError(f"prompt.file={path} is larger than 1 MiB. Give the file that holds the prompt's template.")
        text = read_text(path)
    except OSError as error:
        raise UserError(f"prompt.file={path} cannot be read: {error.strerror or first_line(error)}.") from error
    if PLACEHOLDER not in text:
        raise UserError(f"prompt.file={path} has no {PLACEHOLDER}. Put it where the problem's text goes.")
    return text.removesuffix("\n")  # the one that an editor adds
