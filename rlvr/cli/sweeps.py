"""A sweep: which folder each job has, and the jobs in turn. A job is known by its settings, not by its position."""

import filecmp
import gc
import json
import traceback
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path
from typing import Any

from rlvr.config import Config
from rlvr.configure import configure
from rlvr.console import say, warn
from rlvr.errors import UserError, file_errors_explained, first_line
from rlvr.runs.claim import is_unused
from rlvr.runs.folder import RunFolder
from rlvr.runs.naming import sweep_folders
from rlvr.runs.settings import FORMER_DEFAULTS, PATHS, RATE_AND_BATCH, differences, dotted, frozen, only
from rlvr.runs.stored import StoredRun
from rlvr.types import Objects

# What `configure` may take from the stored run, so that it can be compared only once that run is chosen.
_FROM_THE_RUN = (*PATHS, *FORMER_DEFAULTS, "prompt.", "rollout.max_new_tokens", "sft.use_template")
_TEMPLATES = ("prompt.template", "prompt.by_source")


@dataclass(frozen=True)
class Job:
    command: str
    settings: Mapping[str, Any]
    named: Collection[str]  # the keys and groups that the user wrote

    def config(self, changes: Mapping[str, Any]) -> Config:
        return configure(self.command, {**self.settings, **changes}, self.named)


def jobs_in(home: Path) -> list[RunFolder]:
    """A sweep that began with one job has that one in `home` itself."""
    return [RunFolder(home)] * RunFolder(home).started + sweep_folders(home)


def place_jobs(home: Path, jobs: Sequence[Job], configs: Sequence[Config]) -> list[Config]:
    """Each job gets the run in `home` that has its settings, or else the next free number there."""
    stored = _stored_runs(home, jobs[0].command)
    settings = list(map(dotted, configs))
    swept = {key for job_settings in settings for key, value in job_settings.items() if value != settings[0][key]}
    unclaimed = defaultdict(list)
    for run in stored:
        if not run.changed_midway:  # such a run is no job's, since it has had two rates or batches
            unclaimed[_outline(run.config)].append(run)
    free = (path for number in count() if is_unused(path := home / str(number)))
    placed, kept = [], dict[str, Any]()
    for job, config in zip(jobs, configs, strict=True):
        former = _former_defaults(job, stored)
        job, candidates = replace(job, settings={**job.settings, **former}), unclaimed[_outline(config)]
        if fits := [run for run in candidates if _is_same_job(run, job, swept)]:
            run = min(fits, key=lambda run: len(differences(dotted(run.config), dotted(config))))
            candidates.remove(run)
            placed.append(job.config({"run.dir": str(run.folder.path)}))
        else:  # with no `resume`, so that it cannot take over a run that another command starts there meanwhile
            placed.append(job.config({"run.dir": str(next(free)), "resume": None}))
            kept |= former
    if kept:
        values = " ".join(f"{key}={json.dumps(value)}" for key, value in kept.items())
        warn(f"{home} is from an earlier release. To be comparable with its runs, the new jobs keep {values}.")
    return placed


def run_job(command: str, config: Config) -> Path | None:
    """Returns the run's folder, if the command trains."""
    from rlvr import commands

    match command:
        case "train" | "sft":
            return commands.train(command, config, Objects()).path
        case "eval":
            print(json.dumps(commands.evaluate(config, Objects())))
        case "probe":
            print(json.dumps(commands.probe(config, Objects())))
    return None


def run_sweep(command: str, jobs: Sequence[Config], labels: Sequence[str]) -> list[str]:
    """Returns a line on each job that failed."""
    from rlvr import commands
    from rlvr.distributed import Ranks, join_ranks

    trains = command in ("train", "sft")
    if taken := [
        job.run.dir for job in jobs if job.run.dir and not job.resume and RunFolder(Path(job.run.dir)).started
    ]:
        raise UserError(f"{taken[0]} already holds a run. Change run.dir, or add resume=auto to run only what is new.")
    ranks = join_ranks(jobs[0].device) if trains else Ranks()
    tell: Callable[[str], None] = say if ranks.main else lambda _: None
    folders, failures = [], []
    for number, (job, label) in enumerate(zip(jobs, labels, strict=True), 1):
        name = f"Job {number} of {len(jobs)}" + (f": {label}" if label else "")
        tell(name)
        try:
            with file_errors_explained():
                if trains and commands.is_done("sft" if command == "sft" else "train", job, Objects()):
                    tell(f"It has finished already, in {job.run.dir}")
                else:
                    gc.collect()  # the last job's model may still be held by a cycle, such as its error's
                    folders.append(run_job(command, job))
        except BrokenPipeError:
            raise
        except Exception as error:
            # A fault that has come to all processes from one of them has no cause attached. After any other, they
            # would no longer be at the same point.
            if ranks.size > 1 and (error.__cause__ or not isinstance(error, UserError)):
                raise
            if not isinstance(error, UserError):
                traceback.print_exc()
            cause = str(error) if isinstance(error, UserError) else f"{type(error).__name__}: {first_line(error)}"
            failures.append(f"{name}. {cause}")
            if ranks.main:
                warn(f"This job failed, and the sweep goes on. {cause}")
        except KeyboardInterrupt:
            if trains and job.run.dir and ranks.main:
                warn(
                    f"The sweep stopped in job {number}. To go on with all of it, repeat the command with resume=auto."
                )
            raise
    if trains and ranks.main:
        _compare([*filter(None, folders), *(Path(job.run.dir) for job in jobs if job.run.dir)])
    return failures


def _compare(folders: Sequence[Path]) -> None:
    """With the sweep's other runs, which earlier commands have made."""
    from rlvr.cli.compare import print_comparison

    runs = [folder for folder in folders if RunFolder(folder).started]
    homes = dict.fromkeys(run.parent for run in runs if run.name.isdecimal())
    others = [job.path for home in homes for job in jobs_in(home)]
    if runs:
        say("")
        try:
            print_comparison([str(path) for path in (*others, *runs)])
        except UserError as error:
            warn(f"The runs cannot be compared: {error}")


def _stored_runs(home: Path, command: str) -> list[StoredRun]:
    found = []
    for folder in jobs_in(home):
        try:
            run = StoredRun(folder, folder.read_manifest())
            found += [run] if run.config and run.manifest["command"] == command else []
        except UserError as error:
            warn(f"{folder.path} is left as it is, and counts as no job of this sweep: {error}")
    return found


def _former_defaults(job: Job, stored: Sequence[StoredRun]) -> dict[str, Any]:
    """The defaults that have changed since the sweep began, unless the user has set them."""
    first, usual = [dotted(run.config) for run in stored if "reading" not in run.manifest], dotted(Config())
    unset = [key for key in FORMER_DEFAULTS if key not in job.named and job.settings[key] == usual[key]]
    return {
        key: FORMER_DEFAULTS[key]
        for key in unset
        if first and all(settings[key] == FORMER_DEFAULTS[key] for settings in first)
    }


def _identity(config: Config) -> dict[str, Any]:
    """The settings that make a job what it is. Under others, such as train.steps, the same job goes on."""
    settings = dotted(config)
    return frozen(settings) | only(settings, (*RATE_AND_BATCH, *PATHS))


def _outline(config: Config) -> str:
    return json.dumps({key: value for key, value in _identity(config).items() if not key.startswith(_FROM_THE_RUN)})


def _is_same_job(run: StoredRun, job: Job, swept: Collection[str]) -> bool:
    resumed, start = job.config({"run.dir": str(run.folder.path), "resume": "auto"}), Path(run.config.model.name)
    before, now = dotted(run.config), dotted(resumed)
    # A resume takes over the prompt and the cap that its command leaves open. A job's must be those that it would get
    # afresh, unless the checkpoint that gave them is gone, or rlvr sft has chosen the template by its data.
    if start.exists() or not start.is_absolute():
        asked = only(dotted(job.config({"resume": None})), ("prompt.", "rollout.max_new_tokens"))
        chosen = job.command == "sft" and not run.config.sft.use_template
        now |= {key: value for key, value in asked.items() if not (chosen and key in _TEMPLATES)}
    return all(
        before[key] == now[key] or (key.startswith(PATHS) and _is_same_file(before[key], now[key]))
        for key in {*_identity(resumed), *swept} - {"resume", "run.dir"}
    )


def _is_same_file(before: Any, now: Any) -> bool:
    """Whether a file or folder has been copied or moved. The resume goes on to check its hash."""
    if isinstance(before, list) and isinstance(now, list):
        return len(before) == len(now) and all(map(_is_same_file, before, now))
    if before == now or not all(isinstance(name, str) and Path(name).is_absolute() for name in (before, now)):
        return before == now
    old, new = Path(before), Path(now)
    if not old.exists():
        return old.name == new.name
    old_files, new_files = (
        [path] if path.is_file() else sorted(filter(Path.is_file, path.rglob("*"))) for path in (old, new)
    )
    return len(old_files) == len(new_files) and all(
        filecmp.cmp(*pair, shallow=False) for pair in zip(old_files, new_files, strict=True)
    )
