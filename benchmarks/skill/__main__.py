"""How soon does each trainer teach the skill of `experiment=skill`? docs/skill.md has the method.

    python -m benchmarks.skill race results
    python -m benchmarks.skill search results --libraries trl --rates 2e-5 5e-5 --micro-batches 8 16
    python -m benchmarks.skill recipes results optim.lr=1e-3 'optim.lr=5e-5 lora.rank=null'

The race exits with status 1 unless the script reaches the accuracy 4 times sooner under rlvr.trl than under TRL.
"""

import argparse
import json
import sys
from collections.abc import Sequence
from dataclasses import asdict
from importlib.metadata import version
from itertools import product
from pathlib import Path
from typing import Any

import matplotlib.style
import torch
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter
from rich.console import Console
from rich.table import Table

from benchmarks.skill.referee import GROUP_SIZE, Point, Rules, Task, held_out_accuracy, skill_task
from benchmarks.skill.runs import LIBRARIES, OURS, RECIPE, TRL, Entry, Result, load, run_apart
from rlvr.monitor.report.plots import STYLE

ACCURACY, SOONER = 0.75, 4
RATE, PROMPTS, MICRO_BATCH = 1e-4, 4, 8  # the script's: those that were best for TRL in the search
SEARCH_SEED = 100
LABELS = {TRL: "The script under TRL", OURS: "The script under rlvr.trl", RECIPE: RECIPE}


def parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    shared = argparse.ArgumentParser(add_help=False)
    shared.add_argument("output", type=Path, help="a new folder for results.json, and for the race's plot")
    shared.add_argument("--model", help="in place of the experiment's")
    shared.add_argument("--accuracy", type=float, default=ACCURACY, help="the held-out accuracy that ends a run")
    shared.add_argument("--every", type=int, default=64, help="rollouts between evaluations")
    shared.add_argument("--max-rollouts", type=int, default=640, help="after these a run has not reached it")
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(dest="command", required=True)

    race = commands.add_parser("race", parents=[shared], help="the script under each library, and then the recipe")
    race.add_argument("--seeds", type=int, nargs="+", default=[3, 4, 5], help="the recipe's; the script has the first")
    race.add_argument("--rate", type=float, default=RATE, help="the script's learning rate")
    race.add_argument("--prompts", type=int, default=PROMPTS, help="in each of its steps")
    race.add_argument("--micro-batch", type=int, default=MICRO_BATCH, help="its per_device_train_batch_size")

    search = commands.add_parser("search", parents=[shared], help="the script, with each combination of these")
    search.add_argument("--libraries", nargs="+", choices=LIBRARIES, default=LIBRARIES)
    search.add_argument("--seeds", type=int, nargs="+", default=[SEARCH_SEED])
    search.add_argument("--rates", type=float, nargs="+", default=[2e-5, 5e-5, 1e-4, 2e-4])
    search.add_argument("--prompts", type=int, nargs="+", default=[PROMPTS])
    search.add_argument("--micro-batches", type=int, nargs="+", default=[MICRO_BATCH])

    recipes = commands.add_parser("recipes", parents=[shared], help="the recipe, under each of these changes")
    recipes.add_argument("changes", nargs="+", help="settings as KEY=JSON, parted by spaces")
    recipes.add_argument("--seeds", type=int, nargs="+", default=[SEARCH_SEED])

    options = parser.parse_args(arguments)
    if options.command == "recipes":
        options.entries = [Entry(RECIPE, seed, changes=own) for own, seed in product(options.changes, options.seeds)]
    elif options.command == "search":
        grid = options.libraries, options.seeds, options.rates, options.prompts, options.micro_batches
        options.entries = [Entry(*settings) for settings in product(*grid)]
    else:
        script = options.seeds[0], options.rate, options.prompts, options.micro_batch
        options.entries = [Entry(library, *script) for library in LIBRARIES]
        options.entries += [Entry(RECIPE, seed) for seed in options.seeds]
    scripts = [entry for entry in options.entries if entry.contender != RECIPE]
    if min([options.every, *(min(entry.prompts, entry.micro_batch) for entry in scripts)]) < 1:
        parser.error("--every, --prompts and the micro-batch must be 1 or more.")
    if any(entry.prompts * GROUP_SIZE % entry.micro_batch for entry in scripts):
        parser.error(f"A micro-batch must divide a step's rollouts, which are {GROUP_SIZE} for each prompt.")
    if options.output.exists():
        parser.error(f"{options.output} exists. Delete it, or name another folder.")
    return options


def run_all(options: argparse.Namespace, task: Task, rules: Rules, facts: dict[str, Any]) -> list[Result]:
    """The file is written after each run, so that an interruption loses only one."""
    results = []
    for entry in options.entries:
        results.append(run_apart(entry, task, rules))
        record = {**facts, "rules": asdict(rules), "runs": [asdict(result) for result in results]}
        (options.output / "results.json").write_text(json.dumps(record, indent=2) + "\n", encoding="utf-8")
    return results


def show(results: Sequence[Result], rules: Rules) -> None:
    """Each run is compared with the first."""
    columns = (
        "Run",
        "Seed",
        "Rate",
        "Prompts",
        "Micro-batch",
        "Changes",
        "Accuracy",
        "Seconds",
        "Rollouts",
        "Sooner",
        "Share of rollouts",
    )
    table, first = Table(*columns, title=f"Time to {rules.accuracy:.0%} on held-out problems"), results[0].reached
    for result in results:
        settings = ("" if value is None else str(value) for value in asdict(result.entry).values())
        last = result.points[-1]
        accuracy = f"{last.accuracy:.1%}" + ("" if result.reached else ", not reached")
        compared = first and result.reached
        ratios = (f"{first.seconds / last.seconds:.1f}x", f"{last.rollouts / first.rollouts:.0%}") if compared else ()
        table.add_row(*settings, accuracy, f"{last.seconds:.1f}", str(last.rollouts), *ratios)
    Console(width=None if sys.stdout.isatty() else 150, markup=False, highlight=False).print(table)


def plot(results: Sequence[Result], start: float, rules: Rules, path: Path) -> None:
    with matplotlib.style.context(["default", STYLE, {"axes.titlelocation": "left"}]):
        figure = Figure(figsize=(9, 3.4), layout="constrained")
        axes, lines = figure.subplots(), {}
        axes.axhline(rules.accuracy, color="grey", linestyle=":", linewidth=1)
        for result in results:
            points, contender = [Point(0, 0, start), *result.points], result.entry.contender
            seconds, accuracies = [point.seconds for point in points], [point.accuracy for point in points]
            colour = f"C{list(LABELS).index(contender)}"
            lines[LABELS[contender]] = axes.plot(seconds, accuracies, color=colour, marker="o", markersize=3)[0]
        axes.set(xlabel="Seconds of training", xlim=(0, None), ylim=(0, 1))
        axes.yaxis.set_major_formatter(PercentFormatter(1))
        axes.set_title("Held-out accuracy", fontsize=11)
        axes.legend(lines.values(), lines, loc="lower right", frameon=False)
        figure.savefig(path, dpi=160)


def main(arguments: Sequence[str] | None = None) -> int:
    options = parse(arguments)
    task, rules = skill_task(options.model), Rules(options.accuracy, options.every, options.max_rollouts)
    options.output.mkdir(parents=True)
    versions = {name: version(name) for name in ("torch", "transformers", "trl")}
    facts = {"model": task.model, "threads": torch.get_num_threads(), "versions": versions}
    if options.command != "race":
        show(run_all(options, task.for_tuning(), rules, facts), rules)
        return 0
    start = held_out_accuracy(*load(task), task)
    results = run_all(options, task, rules, facts | {"starting_accuracy": start})
    show(results, rules)
    plot(results, start, rules, options.output / "time_to_accuracy.png")
    theirs, ours = results[:2]
    # If TRL has not reached the accuracy, it needs at least the time that it has had.
    return 0 if ours.reached and theirs.points[-1].seconds >= SOONER * ours.reached.seconds else 1


if __name__ == "__main__":
    sys.exit(main())
