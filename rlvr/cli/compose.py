"""Composes each job's config with Hydra."""

import os
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

import yaml
from hydra import compose, initialize_config_dir
from hydra.errors import HydraException, MissingConfigException
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from rlvr.cli.overrides import expand_jobs, key_of, quoted
from rlvr.cli.schema import KEYS, build_config, unknown_key
from rlvr.config import Config, RunConfig, flatten
from rlvr.errors import UserError, first_line
from rlvr.runs.folder import RunFolder

_PACKAGE = Path(__file__).resolve().parents[1]
# A wheel carries the configs inside the package; a checkout has them beside it.
CONFIGS = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"


def compose_jobs(
    overrides: Sequence[str],
    multirun: bool = False,
    config_dir: str | None = None,
    config_name: str | None = None,
) -> list[Config]:
    """Every job's config, so that a mistake in the last is found before the first has run."""
    own = _own_configs(config_dir, config_name)
    defaults = _compose([], None, None)
    jobs = []
    for job in expand_jobs(overrides, multirun):
        given = _compose(job, own, config_name)
        config = _resolved(build_config(given), defaults)
        if config.resume == "auto" and config.run.dir is None:
            raise UserError("resume=auto continues run.dir, which is not set. Add run.dir=FOLDER.")
        if config.resume not in (None, "auto"):
            config = _resolved(_stored_config(config, given, defaults, {key_of(each) for each in job}), defaults)
        jobs.append(config)
    shared = Counter(config.run.dir for config in jobs)
    return [
        replace(config, run=RunConfig(str(Path(config.run.dir, str(index)))))
        if config.run.dir and shared[config.run.dir] > 1
        else config
        for index, config in enumerate(jobs)
    ]


def _own_configs(config_dir: str | None, config_name: str | None) -> Path | None:
    if config_dir is None:
        if config_name:
            raise UserError("--config-name needs the folder that holds the config. Add --config-dir DIR.")
        return None
    own = Path(_absolute(config_dir))
    if not own.is_dir():
        raise UserError(f"--config-dir {config_dir} is not a folder. Check the path.")
    for packaged in CONFIGS.rglob("*.yaml"):
        clash = own / packaged.relative_to(CONFIGS)
        if clash.exists() and not clash.samefile(packaged):
            raise UserError(f"{clash} is named like one of rlvr's own configs, so one would be ignored. Rename it.")
    return own


def _compose(overrides: Sequence[str], own: Path | None, name: str | None) -> dict[str, Any]:
    # Hydra looks for the primary config in its first folder only.
    first, second = (own, CONFIGS) if own and name else (CONFIGS, own)
    search = [f"hydra.searchpath=[{quoted(f'file://{second}')}]"] if second else []
    try:
        with initialize_config_dir(str(first), version_base="1.3"):
            composed = compose(name or "train", [*overrides, *search])
        return cast(dict[str, Any], OmegaConf.to_container(composed, resolve=True, throw_on_missing=True))
    except MissingConfigException as error:
        choices = f"Choose from {', '.join(sorted(error.options))}." if error.options else "Check its name."
        raise UserError(f"There is no config {error.missing_cfg_file}. {choices}") from error
    except (HydraException, OmegaConfBaseException, yaml.YAMLError, ValueError, OSError) as error:
        if (match := re.match(r"Could not override '([^']+)'", str(error))) and match[1] not in KEYS:
            raise unknown_key(match[1]) from error
        where = f" at {key}" if (key := getattr(error, "full_key", None)) else ""
        detail = " ".join(str(error).split())[:400] if not where else first_line(error)
        raise UserError(f"The config cannot be composed{where}: {detail}") from error


def _stored_config(config: Config, given: dict[str, Any], defaults: dict[str, Any], named: set[str]) -> Config:
    """The config of the run that `resume` names, with whatever this command line sets laid over it."""
    run = RunFolder(Path(_absolute(str(config.resume))))
    if not run.started:
        raise UserError(f"resume={config.resume} is not a run folder. Give the folder that holds manifest.json.")
    if config.run.dir not in (None, str(run.path)):
        raise UserError("A run is resumed in its own folder. Leave run.dir out, or use resume=auto with it.")
    run.read_manifest()
    usual = flatten(defaults)
    changed = {key: value for key, value in flatten(given).items() if key in named or value != usual[key]}
    settings: dict[str, Any] = {}
    for key, value in {**usual, **flatten(run.read_settings()), **changed, "run.dir": str(run.path)}.items():
        section, dot, name = key.partition(".")
        (settings.setdefault(section, {}) if dot else settings)[name or key] = value
    return build_config(settings)


def _resolved(config: Config, defaults: dict[str, Any]) -> Config:
    """Paths made absolute, so that a resume works from anywhere, and the pin kept to its own model."""
    model, data = config.model, config.data
    if model.name != defaults["model"]["name"] and model.revision == defaults["model"]["revision"]:
        model = replace(model, revision=None)
    if Path(_absolute(model.name)).is_dir():
        model = replace(model, name=_absolute(model.name))
    data = replace(data, path=data.path and _absolute(data.path), dev_path=data.dev_path and _absolute(data.dev_path))
    return replace(config, model=model, data=data, run=RunConfig(config.run.dir and _absolute(config.run.dir)))


def _absolute(path: str) -> str:
    # Not Path.resolve: the hub's cache links to files without a suffix. Not Path.expanduser: it can raise.
    return os.path.abspath(os.path.expanduser(path))  # noqa: PTH100, PTH111
