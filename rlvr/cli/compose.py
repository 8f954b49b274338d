"""Composes each job's config with Hydra."""

import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any, cast

import yaml
from hydra import compose, initialize_config_dir
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from hydra.errors import HydraException, MissingConfigException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf, open_dict
from omegaconf.errors import OmegaConfBaseException

from rlvr.cli.overrides import expand_jobs, key_of, quoted
from rlvr.cli.sweeps import Job, jobs_in, place_jobs
from rlvr.config import Config, flatten
from rlvr.config.inputs import check_typed_texts, typed_stop_strings
from rlvr.config.presets import CONFIGS, named_by, unknown_preset
from rlvr.config.schema import GROUPS, KEYS, as_settings, unknown_key
from rlvr.errors import UserError, first_line
from rlvr.runs.naming import absolute

_DEFAULTS_LIST = "`defaults: [train, _self_]`"
_HYDRAS_FOLDERS = [f"{home}/${{now:%Y-%m-%d}}/${{now:%H-%M-%S}}" for home in ("outputs", "multirun")]

ConfigStore.instance().store("rlvr_defaults", as_settings(Config()))


def compose_jobs(
    overrides: Sequence[str],
    multirun: bool = False,
    config_dir: str | None = None,
    config_name: str | None = None,
    command: str = "train",
) -> list[Config]:
    """Every job's config, so that a mistake in the last is found before the first has run."""
    directory = _own_configs(config_dir, config_name)
    base = ("command=sft",) if command == "sft" else ()
    jobs = []
    for job in expand_jobs(overrides, multirun):
        settings, own_rate = _compose([*base, *job], directory, config_name, multirun)
        jobs.append(Job(command, settings, _named(job) | own_rate))
    configs, by_folder = [job.config({}) for job in jobs], defaultdict(list)
    for index, config in enumerate(configs):
        by_folder[config.run.dir].append(index)
    for folder, shared in by_folder.items():
        resumed = configs[shared[0]].resume not in (None, "auto")
        if resumed and len(shared) > 1:
            raise UserError(f"The sweep would resume {folder} several times. Resume each run once.")
        if folder and multirun and not resumed and (len(shared) > 1 or jobs_in(Path(folder))):
            placed = place_jobs(Path(folder), [jobs[index] for index in shared], [configs[index] for index in shared])
            for index, config in zip(shared, placed, strict=True):
                configs[index] = config
    return configs


def _named(overrides: Sequence[str]) -> set[str]:
    values = {key_of(override): override.partition("=")[2] for override in overrides}
    rate = ["optim.lr"] if re.search(r"\blr\s*:", values.get("optim", "")) else []  # as in optim={lr:1e-5}
    return {*values, *rate, *named_by(values.get("experiment"))}


def _own_rate(overrides: Sequence[str], directory: Path, name: str) -> set[str]:
    """The key of the rate, if the last file that sets it is the user's. It then stands under LoRA too."""
    used = GlobalHydra.instance().config_loader().compute_defaults_list(name, [*overrides], RunMode.RUN).defaults
    for config in reversed(used):
        file = f"{str(config.config_path).removesuffix('.yaml')}.yaml"
        if (path := (CONFIGS if (CONFIGS / file).is_file() else directory) / file).is_file():
            content: Any = OmegaConf.to_container(OmegaConf.load(path))  # unresolved: it may refer to another's key
            if "optim.lr" in flatten({config.package: content} if config.package else content):
                return set() if path == CONFIGS / file else {"optim.lr"}
    return set()


def _own_configs(config_dir: str | None, config_name: str | None) -> Path | None:
    if config_dir is None:
        if config_name:
            raise UserError("--config-name needs the folder that holds the config. Add --config-dir DIR.")
        return None
    directory = Path(absolute(config_dir))
    if not directory.is_dir():
        raise UserError(f"--config-dir {config_dir} is not a folder. Check the path.")
    for packaged in CONFIGS.rglob("*.yaml"):
        clash = directory / packaged.relative_to(CONFIGS)
        if clash.exists() and not clash.samefile(packaged):
            raise UserError(f"{clash} is named like one of rlvr's own configs, so one would be ignored. Rename it.")
    return directory


def _compose(
    overrides: Sequence[str], directory: Path | None, name: str | None, multirun: bool
) -> tuple[dict[str, Any], set[str]]:
    """The settings, and what `_own_rate` finds."""
    # Hydra looks for the primary config in its first folder only.
    first, second = (directory, CONFIGS) if directory and name else (CONFIGS, directory)
    search = [f"hydra.searchpath=[{quoted(f'file://{second}')}]"] if second else []
    try:
        with initialize_config_dir(str(first), version_base="1.3"):
            composed = compose(name or "train", [*overrides, *search], return_hydra_config=True)
            own_rate = _own_rate([*overrides, *search], directory, name or "train") if directory else set()
        _take_hydras_folder(composed, "sweep" if multirun else "run")
        settings = flatten(cast(dict[str, Any], OmegaConf.to_container(composed, resolve=True, throw_on_missing=True)))
    except MissingConfigException as error:
        group, _, missing = str(error.missing_cfg_file).rpartition("/")
        raise unknown_preset(group, missing, list(error.options or ())) from error
    except (HydraException, OmegaConfBaseException, yaml.YAMLError, ValueError, OSError) as error:
        if (match := re.match(r"Could not override '([^']+)'", str(error))) and match[1] not in KEYS:
            if match[1] in (*GROUPS, "command"):
                raise UserError(f"{name}.yaml has no group {match[1]}. Start it with {_DEFAULTS_LIST}.") from error
            raise unknown_key(match[1]) from error
        where = f" at {key}" if (key := getattr(error, "full_key", None)) else ""
        detail = " ".join(str(error).split())[:400] if not where else first_line(error)
        hint = ". In a template, write {problem} with no $, or use prompt.file." if key == "prompt.template" else ""
        raise UserError(f"The config cannot be composed{where}: {detail}{hint}") from error
    if unset := [key for key in KEYS if not {key, key.partition(".")[0]} & settings.keys()]:
        raise UserError(
            f"{unset[0]} is not set. Set it; a config of your own gets the defaults by starting with {_DEFAULTS_LIST}."
        )
    check_typed_texts(settings)
    return settings | {"rollout.stop": typed_stop_strings(settings.get("rollout.stop"))}, own_rate


def _take_hydras_folder(composed: DictConfig, kind: str) -> None:
    """A config of the user's may name its folder as Hydra applications do."""
    with open_dict(composed):
        folder = cast(dict[str, str], OmegaConf.to_container(composed.pop("hydra")[kind]))["dir"]
    if folder not in _HYDRAS_FOLDERS and OmegaConf.select(composed, "run.dir", default="") is None:
        composed.run.dir = folder
