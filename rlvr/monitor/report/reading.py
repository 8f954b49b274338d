"""What a report knows of its runs."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from rlvr.errors import UserError, file_errors_explained
from rlvr.monitor.comparison.ranking import Table, rank, same_problems
from rlvr.monitor.comparison.reading import (
    Entry,
    Note,
    content_of,
    fault_in,
    read_entries,
    read_evals,
    settings_of,
)
from rlvr.monitor.comparison.words import as_text, describe_notes, distinct_texts
from rlvr.monitor.privacy import without_paths
from rlvr.monitor.rollouts import Sample, sample
from rlvr.monitor.summary import number
from rlvr.runs.evals import best_step, measured_alike
from rlvr.runs.finding import find, short_names
from rlvr.runs.folder import METRICS, UNSEALINGS, RunFolder
from rlvr.runs.shapes import StepLine
from rlvr.runs.stored import StoredRun
from rlvr.types import Record

_CONTENT = {
    "model.hash": "model's commit or hash",
    "reward.code": "reward's code",
    "loss.code": "code of the advantages and the loss",
    "data.hash": "training problems' hash",
    "data.dev_hash": "development problems' hash",
    "sft.targets_hash": "targets' hash",
}


class _Step(StepLine):
    monitors: dict[str, Any] | None = None
    components: dict[str, Any] | None = None


@dataclass(frozen=True)
class Run:
    name: str
    settings: dict[str, Any]  # with dotted keys; `shown` takes the local paths out
    manifest: dict[str, Any]
    steps: list[dict[str, Any]]
    evals: list[dict[str, Any]]
    samples: list[Sample]
    unsealings: int
    pen: int = 0
    problem_set: int = 0  # runs share a number if they were scored on the same problems
    sealed: Sequence[Entry] = ()  # evaluations of its checkpoints
    losses: Sequence[Record] = ()  # the evaluations of rlvr sft that have one
    content: dict[str, str] = field(default_factory=dict)  # hashes of the model, the data and the code, by their titles

    @cached_property
    def best_step(self) -> int | None:
        return best_step(self.evals)


@dataclass(frozen=True)
class Study:
    runs: dict[Path, Run]
    tables: Sequence[Table]
    notes: Sequence[Note]
    names: dict[Path, str]  # of every folder


def read_study(paths: Sequence[str]) -> Study:
    """A folder stands for every run and evaluation below it. Among several, one that cannot be read is only named."""
    found = find(paths)
    entries, notes = read_entries(found)
    folders = [folder.path for folder in found if folder.is_run]
    everything = [*(folder.path for folder in found), *(entry.folder for entry in entries)]
    names = short_names(everything) | short_names(folders)  # a run's name has only to tell it from other runs
    runs = {}
    for path in folders:
        try:
            with file_errors_explained():
                runs[path] = _read(RunFolder(path), names[path], entries)
        except UserError as error:
            if len(found) == 1:
                raise
            if not any(note.folder == path for note in notes):
                notes.append(Note(path, f"is not shown in detail: {fault_in(path, error)}"))
    if not (runs or entries):
        raise UserError(" ".join(["There is nothing to report on.", *describe_notes(notes, str)]))
    comparison = rank(entries, notes)
    tables, several = comparison.tables, len(found) > 1 or found[0].choice is not None
    if not several:
        tables = [table for table in tables if not table.groups[0].entries[0].is_run]
    return Study(_with_problem_sets(runs, entries), tables, comparison.notes if several else (), names)


def differences(runs: Sequence[Run]) -> dict[str, list[str]]:
    """Each setting in which the runs differ, with every run's value. Models, data and code are compared by content."""
    facts = [{"command": run.manifest["command"], **run.settings, **run.content} for run in runs]
    values = {key: [run_facts.get(key, "not set") for run_facts in facts] for keys in facts for key in keys}
    return {
        key: distinct_texts(row, partial(shown, key=key))
        for key, row in values.items()
        if len({*map(as_text, row)}) > 1
    }


def shown(value: Any, key: str) -> str:
    """A setting, with a file's name in place of its path."""
    return as_text(without_paths(value, key))


def _with_problem_sets(runs: dict[Path, Run], entries: Sequence[Entry]) -> dict[Path, Run]:
    """A run whose scores could not be read shares its number with none."""
    parts = same_problems([entry for entry in entries if entry.is_run and entry.score])
    numbers = {entry.folder: index for index, part in enumerate(parts) for entry in part}
    return {
        path: replace(run, pen=index, problem_set=numbers.get(path, len(parts) + index))
        for index, (path, run) in enumerate(runs.items())
    }


def _read(folder: RunFolder, name: str, entries: Sequence[Entry]) -> Run:
    manifest, steps = folder.read_manifest(), list(folder.stream(METRICS, _Step))
    evals = measured_alike(read_evals(folder))
    sampled = sorted({steps[at]["step"] for at in (0, (len(steps) - 1) // 2, -1)}) if steps else []
    return Run(
        name=name,
        settings=settings_of(folder),
        manifest=manifest,
        steps=steps,
        evals=[record for record in evals if number(record, "accuracy") is not None],
        samples=[found for step in sampled if (found := sample(folder, step))],
        unsealings=len(folder.records(UNSEALINGS)),
        losses=[record for record in evals if number(record, "loss") is not None],
        content={_CONTENT[key]: value for key, value in content_of(StoredRun(folder, manifest)).items()},
        sealed=[
            entry
            for entry in entries
            if entry.run == folder.path and entry.score and entry.score.problems.split == "sealed"
        ],
    )
