"""One self-contained HTML page for one run or several."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from math import ceil
from pathlib import Path
from typing import Any

from jinja2 import Environment, FileSystemLoader
from markupsafe import Markup

from rlvr.console import printable
from rlvr.monitor.comparison.groups import Group
from rlvr.monitor.comparison.words import Worded, describe_notes, put_in_words
from rlvr.monitor.report import plots, words
from rlvr.monitor.report.reading import Run, Study, differences, shown
from rlvr.monitor.rollouts import describe_reward, grade
from rlvr.monitor.summary import number

# How every report begins, and so how one is told from a file that must not be overwritten.
OPENING = '<!doctype html>\n<html lang="en" data-generator="rlvr report">\n'
MAX_COLUMNS, MAX_CHARACTERS = 100, 3000
_KINDS = {"right": "all right", "mixed": "mixed", "tied": "tied or unscored", "wrong": "all wrong"}
_BAND = "The mean over seeds, and their range"
_SHOWN_UNLESS_ZERO = ("unevaluated_share", "clip_share", "boxed_rate")
_CURVES = (
    ("boxed_rate", "Boxed answers", "Share of rollouts with a closed box"),
    ("length_mean", "Response length", "Mean tokens"),
    ("truncated_share", "Truncated", "Share of rollouts that reached the cap"),
    ("entropy", "Entropy", "Nats a sampled token"),
    ("gradient_norm", "Gradient norm", "Before clipping; 0 with no mixed group"),
    ("policy_loss", "Policy loss", "Under RL, it hovers around 0 while the model learns"),
    ("clip_share", "Clipped", "Share of trained tokens"),
    ("kl", "KL to the starting model", "Nats a trained token"),
    ("rounds", "Dynamic sampling", "Rounds of problems a step"),
    ("turns_mean", "Episode length", "Mean turns"),
    ("tool_calls_mean", "Tool calls", "Mean calls"),
    ("tool_error_share", "Failed tool calls", "Share of calls"),
    ("logprob_gap", "Sampler against trainer", "Mean log-probability gap a token"),
    ("tokens_per_second", "Sampling speed", "Tokens a second"),
    ("step_seconds", "Step time", "Seconds"),
    ("unevaluated_share", "Unevaluated answers", "An expression was rewarded for a number"),
)


@dataclass(frozen=True)
class Chart:
    title: str
    note: str
    svg: Markup
    legend: Sequence[str] = ()  # where the lines are metrics, not runs


@dataclass(frozen=True)
class Column:
    """The groups of one step, or of a few in a long run."""

    steps: str
    counts: dict[str, int]


@dataclass(frozen=True)
class Ranking:
    """One table of the comparison."""

    words: Worded
    pens: list[int | None]  # by row, for the groups that have curves
    folders: list[list[str]]
    charts: list[Chart]
    has_winner: bool


def render(study: Study) -> str:
    groups = [group for table in study.tables for group in table.groups if _runs_of(group, study)]
    runs = _coloured_by_group(study, groups)
    environment = Environment(
        loader=FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        finalize=_as_text,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(shown=shown, shortened=_shortened, percent=words.percent, interval=words.interval)
    environment.filters.update(grade=grade, describe_reward=describe_reward)
    environment.globals.update(
        pen=plots.pen, headlines=words.headlines, sentences=words.sentences, setup=words.setup, number=number
    )
    strips = [strip(run) for run in runs]
    return OPENING + environment.get_template("page.html").render(
        runs=runs,
        rankings=_rankings(study, groups),
        notes=describe_notes(study.notes, study.names.__getitem__),
        problem_sets=words.problem_sets(runs),
        differences=differences(runs),
        main_charts=_main_charts(runs),
        charts=_charts(runs),
        reward_charts=[_reward_charts(run, index) for index, run in enumerate(runs)],
        window=plots.window(runs),
        subtitle=words.subtitle(runs),
        strips=strips,
        kinds=_KINDS,
        has_ties=any("tied" in column.counts for columns in strips for column in columns),
    )


def strip(run: Run) -> list[Column]:
    size = max(1, ceil(len(run.steps) / MAX_COLUMNS))
    keys = ("groups", "all_right_groups", "mixed_groups", "all_wrong_groups")
    columns = []
    for start in range(0, len(run.steps), size):
        chunk = run.steps[start : start + size]
        counted = [record for record in chunk if all(number(record, key) is not None for key in keys)]
        groups, right, mixed, wrong = (sum(record[key] for record in counted) for key in keys)
        counts = dict(zip(_KINDS, (right, mixed, groups - right - mixed - wrong, wrong), strict=True))
        first, last = chunk[0]["step"], chunk[-1]["step"]
        steps = f"step {first:,}" if first == last else f"steps {first:,} to {last:,}"
        columns.append(Column(steps, {kind: count for kind, count in counts.items() if count}))
    return columns if any(column.counts for column in columns) else []


def _runs_of(group: Group, study: Study) -> list[Run]:
    """One for each seed."""
    return [study.runs[entry.folder] for entry, *_ in group.repeats if entry.folder in study.runs]


def _coloured_by_group(study: Study, groups: Sequence[Group]) -> list[Run]:
    """Where there are pens enough, a run has the colour of its group and a dash of its own."""
    colours = len(plots.COLOURS)
    bundles = [[entry.folder for entry in group.entries] for group in groups]
    bundles += [[path] for path in study.runs if not any(path in bundle for bundle in bundles)]
    if not 1 < len(bundles) <= colours or max(map(len, bundles)) > len(plots.DASHES):
        return list(study.runs.values())
    pens = {path: colour + colours * dash for colour, bundle in enumerate(bundles) for dash, path in enumerate(bundle)}
    return [replace(run, pen=pens[path]) for path, run in study.runs.items()]


def _rankings(study: Study, drawn: Sequence[Group]) -> list[Ranking]:
    rankings = []
    for index, (table, worded) in enumerate(zip(study.tables, put_in_words(study.tables, shown), strict=True)):
        pens = [drawn.index(group) if group in drawn else None for group in table.groups]
        curves = {pen: _runs_of(drawn[pen], study) for pen in pens if pen is not None}
        runs = [run for group_runs in curves.values() for run in group_runs]
        charts = [
            Chart(
                title,
                note,
                Markup(plots.svg(f"{key} {index}", partial(plots.draw_groups, groups=curves, key=key), True)),
            )
            for key, title, note, has_values in (
                ("accuracy", "Held-out accuracy", f"{_BAND}. A ring marks the best step.", runs and table.problems),
                ("reward_mean", "Training reward", _BAND, _values(runs, "reward_mean")),
            )
            if has_values
        ]
        folders = [[*dict.fromkeys(study.names[entry.folder] for entry in group.entries)] for group in table.groups]
        rankings.append(Ranking(worded, pens, folders, charts, table.outcome == "winner"))
    return rankings


def _main_charts(runs: Sequence[Run]) -> list[Chart]:
    found = []
    for problem_set, title in words.problem_sets(runs).items():
        evaluated = [run for run in runs if run.evals and run.problem_set == problem_set]
        bars = any(words.interval(record) for run in evaluated for record in run.evals)
        note = f"{'With 95% intervals. ' * bars}A ring marks the best step."
        found.append(
            Chart(title, note, Markup(plots.svg(title, partial(plots.draw_accuracy, runs=evaluated), large=True)))
        )
    for run in (run for run in runs if run.losses):  # each has targets of its own
        svg = plots.svg(f"loss {run.pen}", partial(plots.draw_loss, run=run), large=True)
        found.append(Chart("Held-out loss", f"Of {run.name}, in nats a token of its development targets", Markup(svg)))
    if _values(runs, "reward_mean"):
        svg = Markup(plots.curve_svg(runs, "reward_mean", large=True))
        found.append(Chart("Training reward", "Mean over a step's rollouts", svg))
    return found


def _reward_charts(run: Run, index: int) -> list[Chart]:
    def named(kind: str) -> dict[str, str]:
        names = dict.fromkeys(name for record in run.steps for name in record.get(kind) or ())
        return {f"{kind}.{name}": "exploit share" if name == "exploit" else name for name in names}

    def chart(title: str, note: str, lines: dict[str, str]) -> Chart:
        lines = {"reward_mean": "training reward", **lines}
        svg = plots.svg(f"{title} {index}", lambda axes: plots.draw_together(axes, run, list(lines)), large=True)
        return Chart(title, note, Markup(svg), list(lines.values()))

    monitors, components, found = named("monitors"), named("components"), []
    if monitors:
        held_out = {"accuracy": "held-out accuracy"} if run.evals else {}
        found.append(chart("Reward and independent measures", "Only the reward is trained on", held_out | monitors))
    if components:
        lines = {"success_rate": "complete success", **components}
        found.append(chart("The reward's components", "Before weighting", lines))
    return found


def _charts(runs: Sequence[Run]) -> list[Chart]:
    return [
        Chart(title, note, Markup(plots.curve_svg(runs, key, share=key.endswith(("_rate", "_share")))))
        for key, title, note in _CURVES
        if (values := _values(runs, key)) and (key not in _SHOWN_UNLESS_ZERO or any(values))
    ]


def _values(runs: Sequence[Run], key: str) -> set[float]:
    return {value for run in runs for record in run.steps if (value := number(record, key)) is not None}


def _as_text(value: Any) -> Any:
    """Autoescaping disarms markup; this spells out control characters, which a browser would hide or obey."""
    return value if isinstance(value, Markup) else printable(str(value))


def _shortened(text: str) -> str:
    """Both ends are kept, since the answer comes last."""
    half = MAX_CHARACTERS // 2
    if len(text) <= MAX_CHARACTERS:
        return text
    return f"{text[:half]}\n\n[{len(text) - 2 * half:,} characters left out]\n\n{text[-half:]}"
