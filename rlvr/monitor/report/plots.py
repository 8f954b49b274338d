"""The report's charts. No text from a run passes through matplotlib: the page writes titles and legends."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from io import StringIO
from math import ceil, isnan, nan
from statistics import fmean
from typing import Any

import matplotlib.style
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, MaxNLocator

from rlvr.config import flatten
from rlvr.monitor.report.reading import Run
from rlvr.monitor.summary import number
from rlvr.types import Record

MAX_POINTS, _MAX_MARKERS = 150, 25
COLOURS = ("#2f7ed8", "#e8812a", "#1fa37a", "#c75fa8", "#8a6fdf", "#b89a1c", "#d9534f", "#3fb0c9")
DASHES = ("solid", "dashed", "dotted")
_INK, _RULE = "#656d78", "#dfe3e8"
STYLE: dict[Any, Any] = {
    "svg.fonttype": "none",
    "font.size": 10,
    "axes.grid": True,
    "axes.grid.axis": "y",
    "axes.axisbelow": True,
    "axes.edgecolor": _RULE,
    "axes.labelcolor": _INK,
    "grid.color": _RULE,
    **{f"axes.spines.{side}": False for side in ("left", "right", "top")},
    **{f"{axis}tick.color": _INK for axis in "xy"},
    **{f"{axis}tick.major.size": 0 for axis in "xy"},
    **{f"{axis}tick.major.pad": 5 for axis in "xy"},
}


@dataclass(frozen=True)
class Point:
    step: float
    mean: float
    low: float
    high: float


def pen(index: int) -> tuple[str, str]:
    """A run's colour and dash, in words that both matplotlib and CSS know."""
    return COLOURS[index % len(COLOURS)], DASHES[index // len(COLOURS) % len(DASHES)]


def window(runs: Sequence[Run]) -> int:
    """How many steps one point stands for."""
    return max([1, *(ceil(len(run.steps) / MAX_POINTS) for run in runs)])


def _points(steps: Sequence[Record], key: str, size: int) -> list[Point]:
    """Where a metric has no value the point is NaN, which breaks the line."""
    found = []
    for start in range(0, len(steps), size):
        chunk = steps[start : start + size]
        values = [value for record in chunk if (value := number(record, key)) is not None] or [nan]
        found.append(Point(fmean(record["step"] for record in chunk), fmean(values), min(values), max(values)))
    return found


def draw_curve(axes: Axes, runs: Sequence[Run], key: str, share: bool = False) -> None:
    size = window(runs)
    for run in runs:
        points, (colour, dash) = _points(run.steps, key, size), pen(run.pen)
        x, y = [point.step for point in points], [point.mean for point in points]
        known = [False, *(not isnan(value) for value in y), False]
        alone = [at for at in range(len(y)) if not known[at] and not known[at + 2]]  # no line shows these
        axes.plot(x, y, color=colour, linestyle=dash, linewidth=1.7, marker="o", markersize=3, markevery=alone)
        if size > 1 and len(runs) == 1:
            low, high = [point.low for point in points], [point.high for point in points]
            axes.fill_between(x, low, high, color=colour, alpha=0.15, linewidth=0)
    _scale(axes, runs, share)


def draw_accuracy(axes: Axes, runs: Sequence[Run]) -> None:
    # Runs are set side by side, so that one interval does not hide another.
    gap = _last_step(runs) * min(0.015, 0.08 / len(runs))
    for index, run in enumerate(runs):
        colour, few = pen(run.pen)[0], len(run.evals) <= _MAX_MARKERS
        shift = (index - (len(runs) - 1) / 2) * gap * few
        x = [record["step"] + shift for record in run.evals]
        y, low, high = (_column(run.evals, key) for key in ("accuracy", "accuracy_low", "accuracy_high"))
        _line(axes, x, y, run.pen)
        if few:
            axes.vlines(x, low, high, color=colour, alpha=0.55, linewidth=1.7)
        else:
            axes.fill_between(x, low, high, color=colour, alpha=0.15, linewidth=0)
        for record in run.evals:
            if record["step"] == run.best_step:
                _ring(axes, record["step"] + shift, record["accuracy"], colour)
    _scale(axes, runs, share=True)


def draw_loss(axes: Axes, run: Run) -> None:
    _line(axes, _column(run.losses, "step"), _column(run.losses, "loss"), run.pen)
    _scale(axes, [run], share=False)


def draw_groups(axes: Axes, groups: Mapping[int, Sequence[Run]], key: str) -> None:
    """By its pen, each group's mean over its runs, in a band from the lowest to the highest."""
    runs = [run for group_runs in groups.values() for run in group_runs]
    size = window(runs)
    for index, group_runs in groups.items():
        curves = [
            _points(run.evals, key, 1) if key == "accuracy" else _points(run.steps, key, size) for run in group_runs
        ]
        by_step = [{point.step: point.mean for point in curve if not isnan(point.mean)} for curve in curves]
        x = [step for step in by_step[0] if all(step in curve for curve in by_step)]
        values, colour = [[curve[step] for curve in by_step] for step in x], pen(index)[0]
        y = list(map(fmean, values))
        _line(axes, x, y, index)
        axes.fill_between(x, list(map(min, values)), list(map(max, values)), color=colour, alpha=0.18, linewidth=0)
        if key == "accuracy" and (trained := [(mean, step) for step, mean in zip(x, y, strict=True) if step]):
            mean, step = max(trained)
            _ring(axes, step, mean, colour)
    _scale(axes, runs, share=key == "accuracy")


def draw_together(axes: Axes, run: Run, keys: Sequence[str]) -> None:
    """Several metrics of one run, each with the pen of its place in `keys`."""
    steps = [flatten(metrics) for metrics in run.steps]
    for index, key in enumerate(keys):
        points = _points(run.evals, key, 1) if key == "accuracy" else _points(steps, key, window([run]))
        _line(axes, [point.step for point in points], [point.mean for point in points], index, marked=key == "accuracy")
    _scale(axes, [run], share=False)


def curve_svg(runs: Sequence[Run], key: str, share: bool = False, large: bool = False) -> str:
    return svg(key, lambda axes: draw_curve(axes, runs, key, share), large)


def svg(name: str, draw: Callable[[Axes], None], large: bool) -> str:
    """`name` keeps the ids of one chart apart from another's."""
    with matplotlib.style.context(["default", STYLE, {"svg.hashsalt": name}]):
        figure = Figure(figsize=(4.8, 2.9) if large else (3.7, 2.1), layout="constrained")
        draw(figure.subplots())
        text = StringIO()
        figure.savefig(
            text, format="svg", transparent=True, metadata=dict.fromkeys(("Creator", "Date", "Format", "Type"))
        )
    source = text.getvalue()
    source = re.sub(r'(?<=<g) id="[^"]*"', "", source[source.index("<svg") :])  # they would repeat from chart to chart
    return source.replace(_INK, "var(--muted)").replace(_RULE, "var(--rule)")


def _column(records: Sequence[Record], key: str) -> list[float]:
    return [nan if (value := number(record, key)) is None else value for record in records]


def _line(axes: Axes, x: Sequence[float], y: Sequence[float], index: int, marked: bool = True) -> None:
    colour, dash = pen(index)
    marker = "o" if marked and len(x) <= _MAX_MARKERS else ""
    axes.plot(x, y, color=colour, linestyle=dash, linewidth=1.7, marker=marker, markersize=4.5)


def _ring(axes: Axes, x: float, y: float, colour: str) -> None:
    axes.scatter(x, y, s=110, facecolors="none", edgecolors=colour, linewidths=1.2, clip_on=False)


def _scale(axes: Axes, runs: Sequence[Run], share: bool) -> None:
    last = _last_step(runs)
    axes.set_xlim(-0.05 * last, 1.05 * last)
    axes.set_xlabel("step", loc="right", labelpad=1)
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, steps=[1, 2, 4, 5, 10]))
    axes.xaxis.set_major_formatter("{x:,.0f}")
    axes.yaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 2.5, 5, 10]))
    axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{100 * value:g}%" if share else f"{value:,g}"))
    if axes.dataLim.ymin >= 0:
        top = 1 if axes.dataLim.ymax <= 0 or (share and axes.dataLim.ymax > 0.6) else axes.dataLim.ymax
        axes.set_ylim(-0.03 * top, 1.05 * top)


def _last_step(runs: Sequence[Run]) -> int:
    return max([1, *(log[-1]["step"] for run in runs for log in (run.steps, run.evals) if log)])
