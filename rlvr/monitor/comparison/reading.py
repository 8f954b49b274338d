"""What a comparison knows of each run and each evaluated model. Only logs are read."""

import hashlib
import json
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import takewhile
from math import inf, nan
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from pydantic import Field, NonNegativeInt, PositiveInt

from rlvr.config import Config, flatten
from rlvr.config.schema import as_settings, build_config
from rlvr.errors import UserError, file_errors_explained, first_line
from rlvr.monitor.comparison.intervals import Floats
from rlvr.monitor.privacy import own_settings
from rlvr.monitor.summary import number, shares_right
from rlvr.rewards.contracts import digest
from rlvr.runs.evals import best_step, measured_alike
from rlvr.runs.finding import Found
from rlvr.runs.folder import EVALS, METRICS, PROBLEMS, SUMMARY, UNSEALINGS, RunFolder
from rlvr.runs.naming import NamedRun
from rlvr.runs.settings import MEASURE, only, recorded_settings
from rlvr.runs.shapes import Shape, misshapen
from rlvr.runs.stored import StoredRun
from rlvr.types import NOT_APPLICABLE, OBJECT, Record

# What reading a folder raises if a file is missing, or holds something else than it should.
_DAMAGE = (UserError, OSError, LookupError, TypeError, ValueError, AttributeError, ArithmeticError, RecursionError)
# The settings of `rlvr eval` that bear on a score.
_SCORING = (
    "model.dtype",
    "model.quantize",
    "prompt.",
    "rollout.max_new_tokens",
    "rollout.stop",
    "rollout.top_",
    "reward.",
    "judge.",
    "env.",
    "eval.samples",
    "eval.temperature",
)


@dataclass(frozen=True)
class Problems:
    """What a score was measured on."""

    count: int
    hashes: Mapping[str, str]  # by what they cover: whole "rows", "plain" texts and references, or "prompts"
    split: str  # dev, sealed, train or all

    def same_as(self, other: "Problems") -> bool:
        """The most exact kind of hash that both have decides."""
        kinds = [kind for kind in ("rows", "plain", "prompts") if kind in self.hashes and kind in other.hashes]
        return self.count == other.count and bool(kinds) and self.hashes[kinds[0]] == other.hashes[kinds[0]]


@dataclass(frozen=True)
class Score:
    problems: Problems
    judge: str  # identifies the rules that call an answer right
    accuracy: float
    shares: Floats  # right, by problem; NaN where no reward applied
    chosen: bool = False  # the model was picked as the best on these very problems, or trained on them
    sampling: tuple[object, ...] = ()  # the temperature and the cut-offs, unless the answers were greedy
    cap: int | None = None  # rollout.max_new_tokens


@dataclass(frozen=True)
class Entry:
    """A run, or one model of an evaluation. A checkpoint's evaluation has the settings and the costs of its run."""

    folder: Path
    settings: dict[str, Any]  # by dotted key, with the command
    content: dict[str, str]  # hashes of what the settings only name: the model, the data and the code
    score: Score | None  # for a run, that of its last step, or of the one that was named
    seed: int | None = None  # of training. A model whose run is not at hand has none.
    run: Path | None = None
    run_id: str | None = None
    step: int | None = None
    curve: dict[int, float] = field(default_factory=dict)  # a run's accuracy, by step
    best_step: int | None = None
    loss: float | None = None  # held out, of a supervised run that has no accuracy
    rollouts: int | None = None
    seconds: float | None = None
    unfinished: str = ""  # why it cannot be ranked, in words
    cut_short: str = ""  # why its score is not that of the run as it was planned, in words

    @property
    def is_run(self) -> bool:
        return self.folder == self.run


@dataclass(frozen=True)
class Note:
    folder: Path
    text: str  # follows the folder's name, and holds no path


class _Evaluated(Shape):
    accuracy: Annotated[float, Field(ge=0, le=1)] | None = None
    reward_mean: float | None = None
    loss: float | None = None
    problems: PositiveInt | None = None
    unscored_problems: NonNegativeInt = 0
    samples: PositiveInt | None = None
    right_by_problem: Annotated[list[NonNegativeInt], Field(min_length=1)] | None = None
    scored_by_problem: list[NonNegativeInt] | None = None


class _Scored(Shape):
    model: str
    accuracy: Annotated[float, Field(ge=0, le=1)]
    problems: Annotated[int, Field(ge=1)]
    run_id: str | None = None
    step: int | None = None


class _Summary(_Scored):
    reward: dict[str, Any]
    unsealed: int
    baseline: _Scored | None = None


def read_entries(found: Sequence[Found]) -> tuple[list[Entry], list[Note]]:
    """With the sealed evaluations that the runs record, wherever those are. The notes name what could not be read."""
    runs: list[Entry] = []  # whole
    named_steps: list[Entry] = []
    evaluations: list[Entry] = []
    notes = []
    for folder in sorted(found, key=lambda folder: not folder.is_run):
        try:
            with file_errors_explained():
                if folder.fault:
                    raise folder.fault
                if folder.is_run:
                    runs.append(read_run(folder.path))
                    named_steps.append(runs[-1] if folder.choice is None else _at_step(runs[-1], folder.choice))
                else:
                    evaluations += _read_evaluation(folder.path, runs)
        except _DAMAGE as error:
            notes.append(Note(folder.path, f"is left out: {fault_in(folder.path, error)}"))
    named, compared = {folder.path.resolve() for folder in found if not folder.fault}, {run.run for run in runs}
    for path in dict.fromkeys(path for run in runs for path in _sealed_folders(run.folder) if path not in named):
        with suppress(*_DAMAGE):  # nobody asked for these
            models = _read_evaluation(path, runs)
            evaluations += models if any(model.run in compared for model in models) else []
    return [*named_steps, *evaluations], notes


def fault_in(folder: Path, error: Exception) -> str:
    """With no path, since a report shows it."""
    ours = isinstance(error, UserError)
    cause = str(error) if ours else f"its files are not as rlvr wrote them ({type(error).__name__}). Restore them."
    return cause.replace(f"{folder}{os.sep}", "").replace(str(folder), "it")


def read_run(path: Path, until: float = inf) -> Entry:
    """As it stood after its last step, or after step `until`."""
    folder = RunFolder(path)
    stored, settings = StoredRun(folder, folder.read_manifest()), settings_of(folder)
    changed, size = stored.changed_midway, settings["rollout.group_size"]
    done, rollouts, seconds = 0, 0.0, 0.0
    for metrics in takewhile(lambda metrics: metrics["step"] <= until, folder.stream(METRICS)):
        done = metrics["step"]
        rollouts += (number(metrics, "groups") or 0) * (stored.config_at(done).rollout.group_size if changed else size)
        seconds += number(metrics, "step_seconds") or 0
    records = measured_alike([record for record in read_evals(folder) if record["step"] <= until])
    evals = [record for record in records if record.get("accuracy") is not None]
    planned, scored = settings["train.steps"], evals[-1]["step"] if evals else done
    ended_early, unfinished, cut_short = done in stored.manifest.get("finished", ()), "", ""
    if done < planned and not ended_early:
        unfinished = f"it is unfinished, at step {done:,} of {planned:,}"
    elif scored != done and not (scored and (ended_early or not settings["eval.every"])):
        unfinished = f"its last step, {done:,}, has not been evaluated"
    elif scored != done:
        cut_short = f"it ended at step {done:,}, and was last evaluated at step {scored:,}"
    elif stored.out_of_time:
        cut_short = f"train.max_minutes stopped it at step {done:,} of {planned:,}"
    return Entry(
        folder=path,
        settings={"command": stored.manifest["command"], **settings, **changed, "checkpoint": "last"},
        content=content_of(stored),
        score=_score(stored, evals[-1]) if evals else None,
        seed=int(settings["seed"]),
        run=path,
        run_id=stored.manifest["run_id"],
        step=scored,
        curve={record["step"]: record["accuracy"] for record in evals},
        best_step=best_step(evals),
        loss=number(records[-1], "loss") if records and not evals and records[-1]["step"] == done else None,
        rollouts=int(rollouts),
        seconds=seconds,
        unfinished=unfinished,
        cut_short=cut_short,
    )


def _at_step(run: Entry, choice: str) -> Entry:
    """What RUN:best, RUN:N or a checkpoint's folder stands for."""
    step = NamedRun(RunFolder(run.folder)).pick(choice).step or 0
    if step == run.step and (choice == "last" or (choice != "best" and step == run.settings["train.steps"])):
        return run
    at_step = read_run(run.folder, until=step)
    if at_step.step != step or (at_step.score is None and at_step.loss is None):
        raise UserError(f"step {step:,} was not evaluated. If it has a checkpoint, score that with rlvr eval.")
    return replace(
        at_step,
        settings={**at_step.settings, "checkpoint": choice if choice == "best" else step},
        score=at_step.score and replace(at_step.score, chosen=choice == "best" or step == run.best_step != run.step),
        best_step=None,
        unfinished="",
        cut_short="",
    )


def read_evals(folder: RunFolder) -> list[dict[str, Any]]:
    """A figure may be missing, but none may contradict another."""
    records = folder.records(EVALS)
    for record in records:
        fault = misshapen(record, _Evaluated)
        if not fault and (rights := record.get("right_by_problem")):
            scored, problems = record.get("scored_by_problem") or rights, record.get("problems") or len(rights)
            adds_up = len(rights) == len(scored) == problems
            fault = _discord(record.get("accuracy"), _shares(record)) if adds_up else "it miscounts its problems"
        if fault:
            raise UserError(f"{folder.path / EVALS} is damaged at step {record['step']}: {fault}. Restore it.")
    return records


def _shares(record: Record) -> Floats:
    return np.array(shares_right(record), float)  # None becomes NaN


def _discord(accuracy: float | None, shares: Floats) -> str | None:
    known = shares[~np.isnan(shares)]
    if not (known.size and known.min() >= 0 and known.max() <= 1):
        return "it counts more right answers than samples"
    agrees = accuracy is None or abs(known.mean() - accuracy) < 1e-3
    return None if agrees else "its accuracy is not that of its right answers"


def content_of(stored: StoredRun) -> dict[str, str]:
    model, data = stored.manifest["model"], stored.latest("data")
    # The lab's toy is made anew from each seed, so its name says more than its weights.
    is_given = Path(model["name"]).is_absolute() or model["name"].startswith(OBJECT)
    content = {
        "model.hash": model["commit"] or (model["sha256"] if is_given else model["name"]),
        "reward.code": digest(stored.latest("reward")),
        "loss.code": stored.latest("functions") and digest(stored.latest("functions")),
        "data.hash": data["train"]["sha256"],
        "data.dev_hash": data["dev"]["sha256"],
        "sft.targets_hash": stored.latest("targets", {}).get("sha256"),
    }
    return {key: value[:12] for key, value in content.items() if value}


def settings_of(folder: RunFolder) -> dict[str, Any]:
    """Keys that are newer than the folder have their defaults. A config file that was cut short still parses."""
    recorded = recorded_settings(folder.read_manifest()) if folder.started else {}
    return _defaults() | own_settings(recorded) | own_settings(folder.read_settings())


@cache
def _defaults() -> dict[str, Any]:
    return own_settings(as_settings(Config()))


def _score(stored: StoredRun, record: Record) -> Score:
    earlier = [resume for resume in stored.manifest["resumes"] if resume["step"] < record["step"]]
    settings = recorded_settings({**stored.manifest, "resumes": earlier})
    config, shares = build_config(only(settings, ("reward.", "env.", "rollout.", *MEASURE))), _shares(record)
    hashes = {"plain": stored.latest("plain_dev"), "prompts": stored.latest("prompts")}
    hashes["rows" if config.reads_rows else "plain"] = stored.latest("data")["dev"]["sha256"]
    problems = Problems(len(shares), {kind: value for kind, value in hashes.items() if value}, "dev")
    judge, cap = _judge(stored.latest("reward")), config.rollout.max_new_tokens
    return Score(problems, judge, record["accuracy"], shares, sampling=_sampling(config), cap=cap)


def _sampling(config: Config) -> tuple[object, ...]:
    return (config.eval_temperature, config.rollout.top_p, config.rollout.top_k) if config.eval_temperature else ()


def _judge(contract: Record) -> str:
    """Weights, monitors and optional components change the reward, but not which answers are right."""
    parts = contract.get("components", {"": contract})
    required = [part for name, part in parts.items() if name not in contract.get("optional", ())]
    rules = sorted(digest({key: value for key, value in part.items() if key != "weight"}) for part in required)
    return digest([rules, contract.get("environment"), contract.get("routes")])


def _read_evaluation(path: Path, runs: Sequence[Entry]) -> list[Entry]:
    """The model, and the baseline if there was one."""
    folder = RunFolder(path)
    try:
        summary = json.loads((path / SUMMARY).read_bytes())
    except ValueError as error:
        raise UserError(f"{path / SUMMARY} cannot be read: {first_line(error)}. Evaluate again.") from error
    if fault := misshapen(summary, _Summary):
        raise UserError(f"{path / SUMMARY} is damaged: {fault}. Evaluate again.")
    subjects = [summary, *filter(None, [summary.get("baseline")])]
    texts, shares = hashlib.sha256(), []
    for record in folder.stream(PROBLEMS):
        texts.update(ascii((record["problem"], record["reference"])).encode())  # as a run's manifest has plain problems
        shares.append([_share(answers) for answers in (record, record.get("baseline", {}))[: len(subjects)]])
    if len(shares) != summary["problems"]:
        raise UserError(f"{path / PROBLEMS} has {len(shares)} of {summary['problems']} problems. Evaluate again.")
    split = "sealed" if summary["unsealed"] else summary.get("split", "all")
    problems = Problems(len(shares), {"plain": texts.hexdigest(), **summary.get("problem_hashes", {})}, split)
    settings = settings_of(folder)
    config = build_config(only(settings, ("rollout.temperature", "rollout.top_", *MEASURE)))
    inherits_temperature = config.eval.temperature is None and config.eval.samples > 1
    scoring = only(settings, (*_SCORING, *["rollout.temperature"] * inherits_temperature))
    judge, cap = _judge(summary["reward"]), settings["rollout.max_new_tokens"]
    trained_on = split == "train" and bool(summary.get("trained_on"))
    entries = []
    for subject, subject_shares in zip(subjects, np.array(shares).T, strict=True):
        if fault := _discord(subject["accuracy"], subject_shares):
            raise UserError(f"{path / SUMMARY} or {path / PROBLEMS} is damaged: {fault}. Evaluate again.")
        score = Score(problems, judge, subject["accuracy"], subject_shares, trained_on, _sampling(config), cap)
        run, step = _run_of(subject, runs, path, summary.get("folder"))
        entries.append(_checkpoint(path, run, step, score, scoring) if run else _model(path, subject, score, scoring))
    return entries


def _share(answers: Record) -> float:
    scored = sum(sample["reason"] != NOT_APPLICABLE.reason for sample in answers["samples"])
    return answers["right"] / scored if scored else nan


def _model(path: Path, subject: Record, score: Score, scoring: Record) -> Entry:
    weights = digest([subject.get(key) for key in ("model", "commit", "run_id", "step")])
    settings = {"command": "eval", "model.name": subject["model"], **scoring}
    content = {"model.hash": weights[:12], "eval.reward.code": score.judge[:12]}
    return Entry(path, settings, content, score, run_id=subject.get("run_id"))


def _checkpoint(path: Path, run: Entry, step: int, score: Score, scoring: Record) -> Entry:
    """Where it was scored otherwise than it was trained, that is a setting too, such as `eval.prompt.template`."""
    own = only(scoring, ("eval.",))
    own |= {
        f"eval.{key}": None if value == run.settings.get(key) else value
        for key, value in scoring.items()
        if key not in own
    }
    best = step == run.best_step != run.step and run.score is not None and run.score.problems.same_as(score.problems)
    return replace(
        run,
        folder=path,
        settings={key: value for key, value in run.settings.items() if key != "checkpoint"} | own | {"step": step},
        content={**run.content, "eval.reward.code": score.judge[:12]},
        score=replace(score, chosen=score.chosen or best),
        step=step,
        curve={},
        best_step=None,
        unfinished="",
        cut_short="",
    )


def _run_of(subject: Record, runs: Sequence[Entry], path: Path, written_at: str | None) -> tuple[Entry | None, int]:
    """The run that trained an evaluated model, and the step. Earlier releases recorded only the checkpoint's path."""
    checkpoint, run_id = _moved(subject["model"], written_at, path), subject.get("run_id")
    in_name = checkpoint.name.removeprefix("step-")
    if not (step := subject.get("step") or (in_name.isdecimal() and int(in_name))):
        return None, 0
    beside = [run for run in runs if run.folder.resolve() == checkpoint.parent.resolve()]
    if not beside and RunFolder(checkpoint.parent).started:
        with suppress(*_DAMAGE):
            beside = [read_run(checkpoint.parent)]
    candidates = [run for run in (*beside, *runs) if run.run_id == run_id] if run_id else beside
    return next(iter(candidates), None), step


def _sealed_folders(run: Path) -> Iterator[Path]:
    folder = RunFolder(run)
    with suppress(*_DAMAGE):
        written_at = flatten(folder.read_manifest()["config"])["run.dir"]
        yield from (_moved(record["folder"], written_at, run).resolve() for record in folder.stream(UNSEALINGS))


def _moved(path: str, written_at: str | None, folder: Path) -> Path:
    """A path that `folder` recorded when it was at `written_at`. What has moved or been copied along is preferred."""
    with suppress(ValueError):  # on Windows, another drive
        if written_at and Path(path).is_absolute():
            along = Path(os.path.normpath(folder / os.path.relpath(path, written_at)))
            return along if along.exists() else Path(path)
    return Path(path)
