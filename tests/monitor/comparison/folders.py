"""Run folders with scores of a test's choosing, made from the stored run of the first release."""

import json
from pathlib import Path

import numpy as np
import yaml

from rlvr.config import flatten, nest

STORED = Path(__file__).parents[2] / "stored/format-1/run"


def rights(count, problems=100):
    """The first `count` problems are answered rightly."""
    return [1] * count + [0] * (problems - count)


def write_run(path, *evaluations, seed=0, steps=None, done=None, manifest=(), **settings):
    """`evaluations` are the right answers at steps 0, 1 and so on; a single one is that of step 1.

    `settings` have `__` for a dot, and `manifest` has dotted keys.
    """
    path, evaluations = Path(path), [evaluations[0], *evaluations] if len(evaluations) == 1 else evaluations
    steps = steps or max(1, len(evaluations) - 1)
    path.mkdir(parents=True)
    stored = json.loads((STORED / "manifest.json").read_text())
    changes = {key.replace("__", "."): value for key, value in settings.items()}
    config = nest(flatten(stored["config"]) | {"seed": seed, "train.steps": steps, "run.dir": str(path)} | changes)
    stored |= {"config": config, "resumes": [], "run_id": str(path)}
    for key, value in dict(manifest).items():
        *parents, name = key.split(".")
        section = stored
        for parent in parents:
            section = section[parent]
        section[name] = value
    (path / "manifest.json").write_text(json.dumps(stored))
    (path / "config.yaml").write_text(yaml.safe_dump(config, sort_keys=False))
    metrics, evaluated = (
        json.loads((STORED / log).read_text().splitlines()[0]) for log in ("metrics.jsonl", "evals.jsonl")
    )
    logs = {
        "metrics": [metrics | {"step": step, "step_seconds": 2.0} for step in range(1, (done or steps) + 1)],
        "evals": [
            evaluated
            | {
                "step": step * steps // (len(evaluations) - 1),
                "accuracy": float(np.mean(own)),
                "problems": len(own),
                "right_by_problem": list(own),
            }
            for step, own in enumerate(evaluations)
        ],
    }
    for name, records in logs.items():
        (path / f"{name}.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def write_sweep(home="sweep", good=(80, 82, 84), poor=(40, 41, 45)):
    for rate, counts in ((1e-5, poor), (1e-4, good)):
        for seed, count in enumerate(counts):
            write_run(f"{home}/{rate}/{seed}", rights(10), rights(count), seed=seed, optim__lr=rate)
