"""A run is signalled at seeded random moments, and each resumed run must end on the bits of an unbroken one."""

import json
import random
import shutil
import signal
import sys
from collections import Counter

import pytest

from rlvr.cli.main import main
from tests import tiny

if sys.platform == "win32":
    pytest.skip("needs POSIX signals", allow_module_level=True)

from tests import killable

SIGNALS = (signal.SIGKILL, signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
CHANGES = [
    *["train.steps=4", "train.prompts_per_step=2", "rollout.group_size=3", "rollout.max_new_tokens=3", "resume=auto"],
    *["checkpoint.every=2", "checkpoint.keep=1", "eval.every=3", "data.dev_path=dev.jsonl", "train.max_rounds=2"],
    *["train.curriculum=true", "loss=grpo", "loss.kl=0.05", "reward.function=tests.runs.catching.reward"],
]


@pytest.mark.parametrize("kills", [6, pytest.param(200, marks=pytest.mark.slow)])
def test_a_run_signalled_at_a_random_moment_resumes_to_the_same_bits(overrides, tmp_path, kills):
    """Every fifth moment is in a reward that catches everything. The others are any line of any function."""
    tiny.write_problems(tmp_path / "dev.jsonl", 3, start=50)
    unbroken, run = tmp_path / "unbroken", tmp_path / "run"
    lines = killable.lines_run([*overrides, *CHANGES, f"run.dir={unbroken}"])
    functions = sorted(name for name in lines if "<module>" not in name)
    draw, command, statuses = random.Random(kills), [*overrides, *CHANGES, f"run.dir={run}"], Counter()
    for index in range(kills):
        function, number = draw.choice(functions) if index % 5 != 1 else "reward", SIGNALS[index % 4]
        moment = function, draw.randint(1, lines[function])
        status = killable.exit_code(command, {moment: number})
        statuses[status] += 1
        assert status in (-number, 128 + number) or (status == 0 and function != "reward"), (moment, number)
        assert main(["train", *command]) == 0, (moment, number)
        tiny.assert_same_run(run, unbroken)
        assert tiny.saved_steps(run) == tiny.saved_steps(unbroken), (moment, number)
        assert trained(run) == trained(unbroken), (moment, number)
        shutil.rmtree(run)
    print(f"Exit statuses: {dict(statuses)}")
    assert statuses[0] <= kills // 6  # a signal after the last step stops nothing


def trained(run):
    return json.loads((run / "step-000004/history.json").read_text())["stages"][-1]["trained"]
