"""Composes each job's config with Hydra."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any, cast

import yaml
from hydra import compose, initialize_config_dir
from hydra.errors import HydraException, MissingConfigException
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from rlvr.cli.overrides import expand_jobs, key_of, quoted
from rlvr.cli.resolve import absolute, resolved, with_stored_run
from rlvr.cli.schema import DEFAULTS_LIST, GROUPS, KEYS, build_config, unknown_key
from rlvr.config import Config, flatten, nest
from rlvr.config.outputs import RunConfig
from rlvr.errors import UserError, first_line
from rlvr.runs.folder import RunFolder
from rlvr.runs.settings import recorded_settings

_PACKAGE = Path(__file__).resolve().parents[1]
# A wheel carries the configs inside the package; a checkout has them beside it.
CONFIGS = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"


def compose_jobs(
    overrides: Sequence[str],
    multirun: bool = False,
    config_dir: str | None = None,
    config_name: str | None = None,
    command: str = "train",
) -> list[Config]:
    """Every job's config, so that a mistake in the last is found before the first has run."""
    own = _own_configs(config_dir, config_name)
    base = ("command=sft",) if command == "sft" else ()
    defaults = _defaults(base)
    jobs = []
    for job in expand_jobs(overrides, multirun):
        given = _compose([*base, *job], own, config_name)
        config = resolved(build_config(given), defaults)
        jobs.append(with_stored_run(config, command, flatten(given), defaults, {key_of(each) for each in job}))
    shared = Counter(config.run.dir for config in jobs)
    if stored := [
        config.resume for config in jobs if config.resume not in (None, "auto") and shared[config.run.dir] > 1
    ]:
        raise UserError(f"The sweep would resume {stored[0]} several times. Resume each run once.")
    return [
        replace(config, run=RunConfig(str(Path(config.run.dir, str(index)))))
        if config.run.dir and shared[config.run.dir] > 1
        else config
        for index, config in enumerate(jobs)
    ]


def recorded_config(run: RunFolder) -> Config:
    """As the manifest has it. Keys that are newer than the run take their defaults."""
    return build_config(nest({**flatten(_defaults(())), **recorded_settings(run.read_manifest())}))


@cache
def _defaults(base: tuple[str, ...]) -> Mapping[str, Any]:
    return _compose(base, None, None)


def _own_configs(config_dir: str | None, config_name: str | None) -> Path | None:
    if config_dir is None:
        if config_name:
            raise UserError("--config-name needs the folder that holds the config. Add --config-dir DIR.")
        return None
    own = Path(absolute(config_dir))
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
        if str(error.missing_cfg_file).startswith("data/"):
            choices += " For a file of your own, use data.path=FILE; for a hub data set, data.hub=OWNER/NAME."
        raise UserError(f"There is no config {error.missing_cfg_file}. {choices}") from error
    except (HydraException, OmegaConfBaseException, yaml.YAMLError, ValueError, OSError) as error:
        if (match := re.match(r"Could not override '([^']+)'", str(error))) and match[1] not in KEYS:
            if match[1] in (*GROUPS, "command"):
                raise UserError(f"{name}.yaml has no group {match[1]}. Start it with {DEFAULTS_LIST}.") from error
            raise unknown_key(match[1]) from error
        where = f" at {key}" if (key := getattr(error, "full_key", None)) else ""
        detail = " ".join(str(error).split())[:400] if not where else first_line(error)
        hint = ". In a template, write {problem} with no $, or use prompt.file." if key == "prompt.template" else ""
        raise UserError(f"The config cannot be composed{where}: {detail}{hint}") from error
