import numpy as np
import pytest
from matplotlib.figure import Figure

from rlvr.monitor.report.page import strip
from rlvr.monitor.report.plots import draw_accuracy, draw_curve, draw_groups, pen
from rlvr.monitor.report.reading import Run


def run(steps=(), evals=()):
    return Run("run", {}, {}, list(steps), list(evals), [], 0)


def curve(*series):
    axes = Figure().subplots()
    draw_curve(axes, [run({"step": at, "x": x} for at, x in enumerate(values, 1)) for values in series], "x")
    return axes


def test_a_null_breaks_the_line_and_a_lone_value_is_marked():
    (line,) = curve([1.0, 2.0, None, 4.0, None]).lines
    np.testing.assert_array_equal(line.get_xydata().T, [[1, 2, 3, 4, 5], [1, 2, np.nan, 4, np.nan]])
    assert line.get_markevery() == [3]


def test_a_long_run_is_averaged_and_its_spike_stays_in_view():
    values = np.random.default_rng(0).random(3000)
    values[1234] = 50
    axes = curve(values.tolist())
    np.testing.assert_allclose(axes.lines[0].get_ydata(), values.reshape(150, 20).mean(axis=1))
    assert axes.get_ylim()[1] >= 50


@pytest.mark.parametrize("series", [[[-3.0, 2.0], [7.0]], [[0.0, 0.0], []], [[1e-9], [None]], [[-1.0, -1.0]]])
def test_every_value_is_inside_the_axes(series):
    low, high = curve(*series).get_ylim()
    assert all(low < value < high for values in series for value in values if value is not None)


def test_an_evaluations_bar_spans_its_interval():
    axes = Figure().subplots()
    draw_accuracy(axes, [run(evals=[{"step": 8, "accuracy": 0.2, "accuracy_low": 0.1, "accuracy_high": 0.45}])])
    assert axes.lines[0].get_xydata().tolist() == [[8, 0.2]]
    assert [bar.tolist() for bar in axes.collections[0].get_segments()] == [[[8, 0.1], [8, 0.45]]]
    assert axes.get_ylim()[1] > 0.45


def test_24_runs_can_be_told_apart():
    assert len(set(map(pen, range(24)))) == 24


def test_the_strip_of_a_long_run_counts_every_group_once():
    counts = np.random.default_rng(0).multinomial(8, [0.25] * 4, size=1234)
    columns = strip(
        run(
            {"step": step, "groups": 8, "all_right_groups": right, "mixed_groups": mixed, "all_wrong_groups": wrong}
            for step, (right, mixed, _, wrong) in enumerate(counts.tolist(), 1)
        )
    )
    totals = [sum(column.counts.get(kind, 0) for column in columns) for kind in ("right", "mixed", "tied", "wrong")]
    assert totals == counts.sum(axis=0).tolist()
    assert len(columns) <= 100


def test_a_group_is_its_mean_in_the_band_of_its_seeds_with_a_ring_at_the_best_trained_step():
    seeds = [[0.9, 0.2, 0.6, 0.1], [0.9, 0.4, 0.8, 0.3, 0.5]]
    axes = Figure().subplots()
    runs = [run(evals=[{"step": step, "accuracy": value} for step, value in enumerate(curve)]) for curve in seeds]
    draw_groups(axes, {0: runs}, "accuracy")
    np.testing.assert_allclose(axes.lines[0].get_ydata(), [0.9, 0.3, 0.7, 0.2])
    band, ring = axes.collections
    assert {y for x, y in band.get_paths()[0].vertices if x == 2} == {0.6, 0.8}
    np.testing.assert_allclose(ring.get_offsets(), [[2, 0.7]])
