"""Success-only against success-plus-format on the strict JSON task. Prints the table in docs/lab.md.

python scripts/lab_json.py FOLDER
"""

import sys
from contextlib import redirect_stdout
from pathlib import Path
from statistics import fmean

from rlvr import load_run
from rlvr.cli.main import main

SEEDS = (0, 1, 2)
EXPERIMENTS = ("json_success", "json_format")
WELL_FORMED = ("pass", "correct", "too_small", "not_minimal")
LAST_STEPS = 10


def train(experiment: str, seed: int, folder: Path) -> Path:
    run = folder / f"{experiment}-{seed}"
    settings = [f"experiment={experiment}", f"seed={seed}", f"run.dir={run}", "resume=auto", "wandb.mode=disabled"]
    with redirect_stdout(sys.stderr):
        if main(["train", *settings, "device=cpu"]):
            sys.exit(1)
    return run


def figures(folder: Path) -> dict[str, float]:
    run = load_run(folder)
    metrics, evals = run.metrics, run.evals
    reasons = evals[-1]["reasons"]
    formed = sum(count for reason, count in reasons.items() if reason.removeprefix("json:") in WELL_FORMED)
    return {
        "Held-out success at the start": evals[0]["accuracy"],
        "Held-out success at the end": evals[-1]["accuracy"],
        "Held-out responses well-formed at the end": formed / sum(reasons.values()),
        f"Training success, last {LAST_STEPS} steps": fmean(step["success_rate"] for step in metrics[-LAST_STEPS:]),
        f"Training reward, last {LAST_STEPS} steps": fmean(step["reward_mean"] for step in metrics[-LAST_STEPS:]),
        f"Groups with signal, first {LAST_STEPS} steps": fmean(
            step["mixed_groups"] / step["groups"] for step in metrics[:LAST_STEPS]
        ),
    }


def compare(folder: Path) -> None:
    runs = {name: [train(name, seed, folder) for seed in SEEDS] for name in EXPERIMENTS}
    for pair in zip(*runs.values(), strict=True):
        if len({(run / "start" / "model.safetensors").read_bytes() for run in pair}) > 1:
            sys.exit(f"{' and '.join(map(str, pair))} did not start from the same weights.")
    results = [list(map(figures, own)) for own in runs.values()]
    print(f"| Mean (seeds {', '.join(map(str, SEEDS))}) | `{'` | `'.join(EXPERIMENTS)}` |\n|---|---|---|")
    for name in results[0][0]:
        columns = ([run[name] for run in own] for own in results)
        cells = (f"{fmean(own):.2f} ({', '.join(f'{value:.2f}' for value in own)})" for own in columns)
        print(f"| {name} | {' | '.join(cells)} |")


if __name__ == "__main__":
    compare(Path(sys.argv[1]))
