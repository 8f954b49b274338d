"""Does a run cost the same at step 10,000 as at step 100?

    python -m benchmarks.long_run

A tiny model takes 100 steps. A copy of that run gets the logs of 10,000 steps, by repeating them, and both are resumed
in turn. The model is so small that any cost which grows with the logs shows. Times are this process's CPU time.
"""

import argparse
import io
import json
import shutil
import sys
import time
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any

import rlvr
from rlvr.runs.folder import EVALS, METRICS, ROLLOUTS, RunFolder
from tests import tiny

SHORT, TIMED_STEPS, EVERY = 100, 50, 25
STEP_LIMIT, RESUME_LIMIT = 1.2, 2.0


def train(home: Path, run: Path, steps: int) -> list[float]:
    """The CPU time at the end of each step, counted from the call."""
    settings = {"run.dir": str(run), "resume": "auto", "train.steps": steps, "eval.every": EVERY, "prompt": "plain"}
    settings |= {"rollout.max_new_tokens": 6, "device": "cpu", "wandb.mode": "disabled"}
    inputs: dict[str, Any] = {"model": home / "model", "data": home / "train.jsonl", "dev_data": home / "dev.jsonl"}
    began, ends = time.process_time(), list[float]()
    with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
        rlvr.train(
            **inputs,
            rewards="tests.rewards.examples.starts_with_a_digit",
            callbacks=[lambda _: ends.append(time.process_time() - began)],
            settings=settings,
        )
    return ends


def lengthen(run: Path, steps: int) -> None:
    """As if its steps had been taken again and again, up to `steps`."""
    folder = RunFolder(run)
    for log in (METRICS, ROLLOUTS, EVALS):
        records = [record for record in folder.stream(log) if record["step"]]
        offsets = range(SHORT, steps, SHORT)
        folder.append(log, ({**record, "step": record["step"] + offset} for offset in offsets for record in records))
    checkpoint = (run / f"step-{SHORT:06d}").rename(run / f"step-{steps:06d}") / "checkpoint.json"
    checkpoint.write_text(json.dumps(json.loads(checkpoint.read_text()) | {"step": steps}))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=10_000, help=f"of the long run; a multiple of {SHORT}")
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    with TemporaryDirectory() as scratch:
        home = Path(scratch)
        tiny.write_model(home / "model")
        tiny.write_problems(home / "train.jsonl", 200)
        tiny.write_problems(home / "dev.jsonl", 4, start=500)
        imports = time.process_time()
        train(home, home / str(SHORT), SHORT)
        lengthen(shutil.copytree(home / str(SHORT), home / str(options.steps)), options.steps)
        starts, steps = ({SHORT: list[float](), options.steps: list[float]()} for _ in range(2))
        for _ in range(options.repeats):
            for length in starts:
                run = shutil.copytree(home / str(length), home / "resumed")
                ends = train(home, run, length + 1 + TIMED_STEPS)
                starts[length].append(ends[0])
                steps[length].append((ends[-1] - ends[0]) / TIMED_STEPS)
                shutil.rmtree(run)

    (step_short, step_long), (start_short, start_long) = (map(median, times.values()) for times in (steps, starts))
    rows = {
        "A step, with its share of evaluations and saves": (step_short, step_long),
        "A resume, up to the end of its first step": (imports + start_short, imports + start_long),
        "The same, without starting Python and its libraries": (start_short, start_long),
    }
    print(f"{'Seconds':52} {f'step {SHORT}':>11} {f'step {options.steps}':>11} {'ratio':>6}")
    for name, (short, long) in rows.items():
        print(f"{name:52} {short:11.3f} {long:11.3f} {long / short:6.2f}")
    return int(step_long > STEP_LIMIT * step_short or imports + start_long > RESUME_LIMIT * (imports + start_short))


if __name__ == "__main__":
    sys.exit(main())
