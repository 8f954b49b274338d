"""A run in sentences and headline figures."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean

from rlvr.config import flatten
from rlvr.monitor.comparison.words import describe_problems
from rlvr.monitor.privacy import without_paths
from rlvr.monitor.report.reading import Run
from rlvr.monitor.summary import against_start, describe_loss, describe_training, number, scored_problems
from rlvr.types import OBJECT, Record


@dataclass(frozen=True)
class Headline:
    label: str
    value: str
    notes: tuple[str, ...] = ()


def percent(record: Record, key: str) -> str:
    return "" if (value := number(record, key)) is None else f"{value:.1%}"


def interval(record: Record) -> str:
    low, high = percent(record, "accuracy_low"), percent(record, "accuracy_high")
    return f"{low} to {high}" if low and high else ""


def headlines(run: Run, problem_sets: Mapping[int, str]) -> list[Headline]:
    """The same for every run, so that several make a table. Each set of problems has a column, under its title."""
    accuracies = [
        _accuracy(run, title) if problem_set == run.problem_set or not run.evals else Headline(title, "")
        for problem_set, title in problem_sets.items()
    ]
    return [*(accuracies or [_accuracy(run, "Held-out accuracy")]), _reward(run), _signal(run), _steps(run)]


def problem_sets(runs: Sequence[Run]) -> dict[int, str]:
    """The title of the accuracy on each, the commonest first."""
    numbers = dict(Counter(run.problem_set for run in runs if run.evals).most_common())
    return {
        problem_set: "Held-out accuracy" + f", set {place}" * (len(numbers) > 1)
        for place, problem_set in enumerate(numbers, 1)
    }


def sentences(run: Run) -> list[str]:
    lines = [*_progress(run), *describe_loss(run.losses), *_evaluations(run)]
    if run.steps:
        try:
            lines += [against_start(run.evals[0], run.evals[-1])] if len(run.evals) > 1 else []
            lines += describe_training(run.steps, run.evals)
        except (AttributeError, KeyError, TypeError, ValueError, ZeroDivisionError):
            lines.append("The log lacks some of the metrics from which the training signal is summed up.")
    lines += [
        f"At step {entry.step:,} it scored {score.accuracy:.1%} on {describe_problems(score.problems)}."
        for entry in run.sealed
        if (score := entry.score)
    ]
    if run.unsealings:
        times = "once" if run.unsealings == 1 else f"{run.unsealings} times"
        lines.append(f"Its checkpoints were evaluated on sealed data {times}, as unsealings.jsonl records.")
    else:
        lines.append("No evaluation of its checkpoints on sealed data is recorded.")
    return lines


def subtitle(runs: Sequence[Run]) -> str:
    """What was trained on what, if the runs agree."""
    if not runs:
        return ""
    models, data = {str(run.settings.get("model.name")) for run in runs}, {_data(run) for run in runs}
    model = _name(models.pop()) if len(models) == 1 else f"{len(models)} models"
    return f"{model}, trained on {', '.join(map(_name, data.pop())) if len(data) == 1 else f'{len(data)} data sets'}"


def setup(run: Run) -> dict[str, str]:
    flat = without_paths(flatten(run.manifest))

    def listed(*parts: tuple[str, str]) -> str:
        return ", ".join(form.format(flat[key]) for key, form in parts if flat.get(key) is not None)

    facts = {
        "Model": listed(("model.name", "{}"), ("model.commit", "commit {!s:.12}")),
        "Problems": listed(("data.train.problems", "{} for training"), ("data.dev.problems", "{} for development")),
        "Rows left out": str(len(flat.get("dropped_rows") or ()) or ""),
        "Reward": listed(
            ("reward.name", "{}"), ("reward.version", "version {}"), ("reward.fingerprint", "fingerprint {!s:.12}")
        ),
        "Device": listed(("device_name", "{}"), ("dtype", "{}")),
        "Software": ", ".join(f"{name} {version}" for name, version in run.manifest.get("versions", {}).items()),
        "Resumed after step": ", ".join(str(resume.get("step")) for resume in flat.get("resumes") or ()),
        "Run id": listed(("run_id", "{}")),
    }
    return {name: value for name, value in facts.items() if value}


def _data(run: Run) -> tuple[str, ...]:
    source = run.settings.get("data.path") or run.settings.get("data.hub") or run.settings.get("data.name")
    return tuple(map(str, source)) if isinstance(source, list) else (str(source),)


def _name(source: str) -> str:
    return f"{source.removeprefix(OBJECT)} from Python" if source.startswith(OBJECT) else without_paths(source)


def _progress(run: Run) -> list[str]:
    done, planned = _done(run), run.settings.get("train.steps")
    if not done:
        return ["The run has not finished a step."]
    if isinstance(planned, int) and done < planned:
        return [f"The run is at step {done:,} of {planned:,}: it is still going, or it stopped early."]
    return []


def _evaluations(run: Run) -> list[str]:
    def at(record: Record) -> str:
        within = f" (95% interval {span})" if (span := interval(record)) else ""
        return f"{percent(record, 'accuracy')}{within} at step {record['step']:,}"

    if run.losses and not run.evals:
        return []
    if not run.evals:
        return ["There is no evaluation on held-out problems, so nothing here shows that a gain carries over."]
    first, last = run.evals[0], run.evals[-1]
    among = f", on {scored_problems(last):,} development problems" if number(last, "problems") else ""
    if first is last:
        return [f"Held-out accuracy was {at(last)}{among}."]
    lines = [f"Held-out accuracy went from {at(first)} to {at(last)}{among}."]
    if (best := _best(run)) and best is not last:
        lines.append(
            f"The best was {at(best)}. A best that is picked after looking is likely to be lower on new problems."
        )
    before, after = number(first, "boxed_rate"), number(last, "boxed_rate")
    if before is not None and after is not None and round(before, 2) != round(after, 2):
        both_rose = after - before > 0.05 and last["accuracy"] > first["accuracy"]
        caution = ", so some or all of the gain may be format" if both_rose else ""
        lines.append(f"The share of boxed answers went from {before:.0%} to {after:.0%}{caution}.")
    return lines


def _accuracy(run: Run, label: str) -> Headline:
    if not run.evals:
        return Headline(label, "none")
    first, last = run.evals[0], run.evals[-1]
    notes = (
        f"at step {last['step']:,}" if last["step"] != _done(run) else "",
        f"interval {span}" if (span := interval(last)) else "",
        f"from {percent(first, 'accuracy')} at step {first['step']:,}" if first is not last else "",
        f"best {percent(best, 'accuracy')} at step {best['step']:,}"
        if (best := _best(run) or last) is not last
        else "",
    )
    return Headline(label, percent(last, "accuracy"), tuple(filter(None, notes)))


def _best(run: Run) -> Record | None:
    return next((record for record in run.evals if record["step"] == run.best_step), None)


def _reward(run: Run) -> Headline:
    label = "Training reward"
    rewards = [value for record in run.steps if (value := number(record, "reward_mean")) is not None]
    if not rewards:
        return Headline(label, "none")
    size = max(1, len(rewards) // 5)
    notes = (
        f"in the last {size:,} steps" if size > 1 else "in the last step",
        f"from {fmean(rewards[:size]):.2f} at the start",
    )
    return Headline(label, f"{fmean(rewards[-size:]):.2f}", notes if len(rewards) > 1 else ())


def _signal(run: Run) -> Headline:
    label = "Groups with signal"
    counted = [line for line in run.steps if number(line, "groups") and number(line, "mixed_groups") is not None]
    if not counted:
        return Headline(label, "none")
    mixed, groups = (sum(line[key] for line in counted) for key in ("mixed_groups", "groups"))
    return Headline(label, f"{mixed / groups:.0%}", (f"{mixed:,} of {groups:,}",))


def _steps(run: Run) -> Headline:
    seconds = sum(number(record, "step_seconds") or 0 for record in run.steps)
    size, unit = (3600, "hours") if seconds >= 3600 else (60, "minutes") if seconds >= 60 else (1, "seconds")
    return Headline("Steps", f"{_done(run):,}", (f"in {seconds / size:.1f} {unit}",) if seconds else ())


def _done(run: Run) -> int:
    return run.steps[-1]["step"] if run.steps else 0
