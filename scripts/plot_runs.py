"""Save the report's two learning curves as one picture, as for the README.

python scripts/plot_runs.py RUN... --output docs/images/quickstart.png
"""

import argparse
import sys
from pathlib import Path

import matplotlib.style
from matplotlib.figure import Figure

from rlvr.errors import UserError
from rlvr.monitor.report.plots import STYLE, draw_accuracy, draw_curve
from rlvr.monitor.report.reading import differences, read_study


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="+", metavar="RUN", help="a run folder, or a folder of runs")
    parser.add_argument("--output", required=True, type=Path, help="a new .png, .svg or .pdf file")
    options = parser.parse_args()
    if options.output.exists():
        sys.exit(f"error: {options.output} exists. Delete it, or choose another --output.")
    try:
        runs = list(read_study(options.runs).runs.values())
    except UserError as error:
        sys.exit(f"error: {error}")
    if len({run.problem_set for run in runs if run.evals}) != 1:
        sys.exit("error: One chart takes runs that were scored on the same development problems. Name such runs.")
    labels = [run.name for run in runs]
    if len(varied := differences(runs)) == 1:
        labels = [f"{key}={value}" for key, values in varied.items() for value in values]
    with matplotlib.style.context(["default", STYLE, {"text.parse_math": False, "axes.titlelocation": "left"}]):
        figure = Figure(figsize=(9, 2.9), layout="constrained")
        accuracy, reward = figure.subplots(1, 2, gridspec_kw={"wspace": 0.06})
        draw_accuracy(accuracy, runs)
        draw_curve(reward, runs, "reward_mean")
        accuracy.set_title("Held-out accuracy, with 95% intervals", fontsize=11)
        reward.set_title("Training reward", fontsize=11)
        accuracy.legend(accuracy.lines, labels, loc="lower right", frameon=False)
        figure.savefig(options.output, dpi=160)


if __name__ == "__main__":
    main()
