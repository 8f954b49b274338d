"""Does `rlvr compare` read a large study in seconds?

    python -m benchmarks.study

The study is 20 rates times 5 seeds. Each run has 1,000 steps, and an evaluation on 500 problems every 25. The command
is timed as a whole process, by its CPU time, beside a process that only parses the same logs.
"""

import json
import os
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from tests.monitor.comparison.folders import write_run

RATES, SEEDS, STEPS, EVERY, PROBLEMS = 20, 5, 1000, 25, 500
LIMIT_SECONDS = 10
PARSE = """
import json, pathlib, sys
for log in pathlib.Path(sys.argv[1]).rglob("*.jsonl"):
    for line in log.open():
        json.loads(line)
"""


def timed(*arguments: str) -> tuple[float, float, bytes]:
    """CPU seconds, seconds on the clock, and what Python printed."""
    before, began = os.times(), time.perf_counter()
    printed = subprocess.check_output([sys.executable, *arguments])
    after = os.times()
    cpu = after.children_user + after.children_system - before.children_user - before.children_system
    return cpu, time.perf_counter() - began, printed


def main() -> int:
    random = np.random.default_rng(0)
    with TemporaryDirectory() as home:
        for rate in range(RATES):
            for seed in range(SEEDS):
                rights = random.binomial(1, 0.3 + rate / 50, (STEPS // EVERY + 1, PROBLEMS)).tolist()
                write_run(Path(home, f"{rate}/{seed}"), *rights, seed=seed, steps=STEPS, optim__lr=rate * 1e-6)
        parsing, _, _ = timed("-c", PARSE, home)
        cpu, clock, printed = timed("-m", "rlvr", "compare", home, "--json")
    assert [group["seeds"] for group in json.loads(printed)["groups"]] == [SEEDS] * RATES
    print(f"{RATES * SEEDS} runs of {STEPS:,} steps: {cpu:.1f} s of CPU and {clock:.1f} s on the clock")
    print(f"That is {cpu / parsing:.1f} times the {parsing:.1f} s that parsing their logs takes.")
    return int(cpu > LIMIT_SECONDS)


if __name__ == "__main__":
    sys.exit(main())
