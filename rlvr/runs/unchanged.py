"""For an evaluation under a run's own config: its files and its reward are checked as for a resume."""

from collections.abc import Mapping
from dataclasses import replace
from operator import attrgetter
from typing import Any

from rlvr.config import Config, flatten
from rlvr.config.schema import as_settings
from rlvr.config.values import each_of
from rlvr.console import warn
from rlvr.data.dataset import Dataset
from rlvr.errors import UserError
from rlvr.models.folder import ModelFolder
from rlvr.rewards.composite import Composite
from rlvr.runs.history import History
from rlvr.runs.reading import check_inputs, inputs_record, load_stored, same_sources
from rlvr.runs.rescoring import check_scores
from rlvr.runs.settings import differences, frozen, recorded_settings
from rlvr.runs.stored import StoredRun, has_user_code
from rlvr.types import OBJECT, Prompt

_SCORING = ("reward.", "env.name", "env.tools", "code.", "gym.")


def has_own_data(stored: StoredRun, config: Config) -> bool:
    """Data that a script passes in has the same name, whichever it is."""
    names = *each_of(config.data.path), *each_of(config.data.dev_path)
    sources = attrgetter("name", "path", "hub", "dev_path", "dev_size", "sealed_size")
    return sources(config.data) == sources(stored.config.data) and not any(name.startswith(OBJECT) for name in names)


def check_unchanged(
    stored: StoredRun,
    config: Config,
    reward: Composite,
    given: Mapping[str, Any],
    scored: Dataset[Any],
    folder: ModelFolder,
    history: History,
) -> None:
    """Whatever `config` takes from the run must be what the run had. `scored` is the data that is to be scored."""
    recorded = stored.config
    if changes := differences(frozen(recorded_settings(stored.manifest)), flatten(stored.folder.read_settings())):
        raise stored.refusal([f"in config.yaml, {change}" for change in changes])
    stored.sealed()
    own_reward = _scoring(config) == _scoring(recorded)
    if own_reward:
        stored.check_code({"reward": reward.contract}, config.reward.allow_change)
    rescored = own_reward and has_user_code(reward.contract)

    def own_data() -> Dataset[Prompt]:
        data = load_stored(stored, reward, given, folder, history)
        check_inputs(stored, inputs_record(recorded, data, folder), data, folder)
        return data

    data = None
    if has_own_data(stored, config):
        same_files = same_sources(stored.latest("data_sources", ()), scored.sources)
        if own_reward and (rescored or not same_files):
            data = own_data()
        elif same_files is False:  # another reward keeps other rows, so only the bytes can be compared
            raise stored.refusal(["its data files have changed"])
    elif rescored and has_own_data(stored, recorded):
        try:
            data = own_data()
        except UserError:  # the problems that are to be scored do not depend on it
            warn("The run's own data has gone or changed, so its reward is compared by its source alone.")
    if data and history.stages:
        as_run = replace(recorded, reward=config.reward)
        check_scores(stored, history.stages[-1].step, as_run, replace(reward, steps=recorded.train.steps), data.train)


def _scoring(config: Config) -> dict[str, Any]:
    settings = frozen(flatten(as_settings(config)))
    return {"judge": config.judge} | {key: value for key, value in settings.items() if key.startswith(_SCORING)}
