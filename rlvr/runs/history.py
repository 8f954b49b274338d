"""What a checkpoint knows of the runs that made it. Every command opens its models through `open_checked`."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import takewhile
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import BaseModel, StringConstraints, TypeAdapter, ValidationError

from rlvr.config import Config, nest
from rlvr.config.inputs import ModelConfig
from rlvr.config.schema import as_settings
from rlvr.console import warn
from rlvr.data.overlap import ProblemSet, Wrapper
from rlvr.errors import UserError
from rlvr.models.folder import ModelFolder, hub_records, open_model
from rlvr.models.loaded import LoadedModel
from rlvr.runs.checkpoints import OPTIMIZER, ORDER, RECORD, altered_file, follow_umask, read_record, write_record
from rlvr.runs.folder import ROLLOUTS, RunFolder
from rlvr.runs.settings import recorded_settings, relocated
from rlvr.runs.shapes import RolloutLine
from rlvr.runs.stored import StoredRun

HISTORY = "history.json"
_REMEMBERED = "rlvr_history"  # an attribute of a loaded model that a run has trained
_Mark = Annotated[str, StringConstraints(pattern=r"^(first-|later-)?[0-9a-f]{64}(:[0-9]{1,10}:[0-9]{1,10})?$")]


class Stage(BaseModel, frozen=True):
    """One run's part in a model. Problems are hashes, so a checkpoint gives away no data."""

    run_id: str
    command: str
    step: int
    prompt: dict[str, Any]
    max_new_tokens: int
    reward: dict[str, Any]
    sealed: tuple[_Mark, ...]
    trained: tuple[_Mark, ...] = ()

    @classmethod
    def begin(cls, run_id: str, command: str, config: Config, reward: dict[str, Any], sealed: Iterable[str]) -> Self:
        return cls(
            run_id=run_id,
            command=command,
            step=0,
            prompt=as_settings(config)["prompt"],
            max_new_tokens=config.rollout.max_new_tokens,
            reward=reward,
            sealed=tuple(sealed),
        )

    def had_another_prompt(self, config: Config) -> bool:
        """Keys that are newer than the stage do not count."""
        prompt: dict[str, Any] = as_settings(config)["prompt"]
        return prompt | self.prompt != prompt


@dataclass(frozen=True)
class History:
    stages: tuple[Stage, ...] = ()  # the oldest first; none for a model that rlvr has not trained

    @cached_property
    def sealed(self) -> ProblemSet:
        return ProblemSet({mark: _made_by(stage) for stage in self.stages for mark in stage.sealed})

    @cached_property
    def trained(self) -> ProblemSet:
        return ProblemSet({mark: _made_by(stage) for stage in self.stages for mark in stage.trained})

    def before(self, run_id: str) -> "History":
        return History(tuple(takewhile(lambda stage: stage.run_id != run_id, self.stages)))

    def write(self, folder: Path) -> None:
        content = {"stages": [stage.model_dump() for stage in self.stages]}
        (folder / HISTORY).write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")

    def hand_on(self, folder: Path) -> None:
        """For a model that leaves its run. Only its weights and history are checked later; the rest may be edited."""
        self.write(folder)
        if self.stages:
            last = self.stages[-1]
            write_record(folder, {"step": last.step, "run_id": last.run_id}, ("*.safetensors", HISTORY))
        else:
            follow_umask(folder, folder / HISTORY)


class Ledger:
    """The history of a model that is being trained."""

    def __init__(self, history: History, stage: Stage, problems: Iterable[str]) -> None:
        """If the run of `stage` resumes, `history` has its earlier steps. `problems` are all that it may train on."""
        self._inherited, self._wrapper = history.before(stage.run_id), Wrapper.around(problems)
        earlier = History(history.stages[len(self._inherited.stages) :])
        self._stage = stage.model_copy(update={"sealed": tuple(sorted({*stage.sealed, *earlier.sealed.origins}))})
        self._trained = set(earlier.trained.origins)

    def add(self, problems: Iterable[str]) -> None:
        self._trained.update(*map(self._wrapper.marks, set(problems)))

    def history(self, step: int) -> History:
        stage = self._stage.model_copy(update={"step": step, "trained": tuple(sorted(self._trained))})
        return History((*self._inherited.stages, stage))


def open_checked(
    name: str, revision: str | None = None, options: ModelConfig | None = None
) -> tuple[ModelFolder, History]:
    """A model and its history. If rlvr wrote it, it is refused unless its bytes are the ones that were written."""
    if Path(name).is_dir():
        verify(Path(name))
    folder = open_model(name, revision, options)
    if folder.base.path != folder.path and not folder.base.commit:
        verify(folder.base.path)
    if folder.commit:
        verify(folder.path, partly_downloaded=True)
    history = _history_or_warning(folder.path)
    return folder, history if history.stages or not folder.lora else _history_or_warning(folder.base.path)


def verify(folder: Path, partly_downloaded: bool = False) -> None:
    """The optimiser's state is needed only by a resume, so a checkpoint may be handed on without it."""
    if (record := read_record(folder)) is None:
        in_run = folder.name.startswith("step-") and RunFolder(folder.parent).started
        ours = in_run or ((folder / RECORD).exists() and (folder / HISTORY).exists())
        fault = f"its {RECORD} is missing or damaged" if ours else None
    else:
        names = [name for name in record["files"] if name not in (OPTIMIZER, ORDER)]
        names = [name for name in names if not partly_downloaded or (folder / name).exists()]
        fault = altered_file(folder, {name: record["files"][name] for name in names})
    if fault:
        raise UserError(
            f"{folder} cannot be used: {fault}. Restore it, or name another checkpoint. If you changed it on purpose, "
            f"use a copy outside its run, without {RECORD}."
        )


def verify_judges(config: Config) -> None:
    for name in filter(None, (config.judge.model, config.judge.reward_model)):
        verify(Path(name))


def read_history(folder: Path) -> History:
    if not (folder / HISTORY).is_file():
        return History(tuple(reversed(list(_stages_from_runs(folder)))))
    try:
        content = TypeAdapter(dict[str, tuple[Stage, ...]]).validate_json((folder / HISTORY).read_bytes())
        return History(content["stages"])
    except (ValidationError, KeyError) as error:
        raise UserError(f"{folder / HISTORY} is cut or altered. Restore it, or name another checkpoint.") from error


def loaded_history(loaded: LoadedModel) -> History:
    """What a run has left on the model, or else the history of the folder that it was loaded from."""
    if history := getattr(loaded.model, _REMEMBERED, None):
        return history
    if not (name := loaded.model.name_or_path):
        return History()
    if not (source := Path(name)).is_dir():
        records = hub_records(name, getattr(loaded.model.config, "_commit_hash", None))
        return read_history(records) if records else History()
    verify(source)
    return _history_or_warning(source)


def remember(loaded: LoadedModel, history: History) -> None:
    """The model's own `save_pretrained`, and so its `push_to_hub`, then write the history too."""
    setattr(loaded.model, _REMEMBERED, history)
    loaded.model.save_pretrained = partial(_save_with_history, loaded.model)


def _save_with_history(model: Any, save_directory: str | Path, *arguments: Any, **options: Any) -> None:
    type(model).save_pretrained(model, save_directory, *arguments, **options)
    getattr(model, _REMEMBERED).write(Path(save_directory))


def runs_at_hand(folder: Path) -> Iterator[tuple[StoredRun, dict[str, Any]]]:
    """The run that a checkpoint lies in, with the checkpoint's record; then those of its starting model, and so on."""
    seen = set()
    while (record := read_record(folder)) and record["run_id"] not in seen:
        seen.add(record["run_id"])
        homes = (RunFolder(path.parent) for path in (folder.absolute(), folder.resolve()))
        runs = (StoredRun(home, home.read_manifest()) for home in homes if home.started)
        if not (run := next((run for run in runs if run.manifest["run_id"] == record["run_id"]), None)):
            return
        yield run, record
        folder = Path(relocated(recorded_settings(run.manifest), run.folder.path)["model.name"])


def _stages_from_runs(folder: Path) -> Iterator[Stage]:
    """The newest first. Checkpoints from before `history.json` have theirs in their run's folder."""
    for run, record in runs_at_hand(folder):
        settings, step = nest(recorded_settings(run.manifest)), record["step"]
        if not run.has_all_rollouts(step):
            warn(
                f"{run.folder.path / ROLLOUTS} is incomplete, so not all that the run trained on is known. Restore it."
            )
        rollouts = run.folder.between(ROLLOUTS, 1, step, RolloutLine)
        trained = ProblemSet.of({rollout["problem"]: "" for rollout in rollouts})
        yield Stage(
            run_id=record["run_id"],
            command=run.manifest["command"],
            step=step,
            prompt=settings["prompt"],
            max_new_tokens=settings["rollout"]["max_new_tokens"],
            reward=run.at(step, "reward"),
            sealed=tuple(sorted(run.sealed())),
            trained=tuple(sorted(trained.origins)),
        )


def _history_or_warning(folder: Path) -> History:
    history = read_history(folder)
    if not history.stages and read_record(folder):
        warn(
            f"{folder} is from an earlier release, which kept its prompt and its sealed and trained problems only in "
            "its run's folder. Put it back there, or give its prompt and data.sealed yourself."
        )
    return history


def _made_by(stage: Stage) -> str:
    return f"in the {stage.command} run {stage.run_id}, which trained this model"
