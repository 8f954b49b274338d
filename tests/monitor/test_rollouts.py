import json
import random

import pytest

from rlvr.errors import UserError
from rlvr.monitor.rollouts import read_steps, sample
from rlvr.runs.folder import RunFolder
from tests.monitor.report.pages import write_log


def rollout(step, response="", reward=0.0, group=0):
    return {"step": step, "group": group, "response": response, "reward": reward, "reason": ""}


@pytest.mark.parametrize("seed", range(5))
def test_bisection_finds_what_a_scan_finds(tmp_path, seed):
    rng = random.Random(seed)
    steps = sorted(rng.choices(range(1, 9), k=rng.choice([0, 1, 5, 40])))
    rollouts = [rollout(step, "x" * rng.choice([0, 3, 9000])) for step in steps]
    lines = [json.dumps(each) + rng.choice(["\n", "\r\n", "\n\n"]) for each in rollouts]
    (tmp_path / "rollouts.jsonl").write_bytes(("".join(lines) + rng.choice(["", '{"step": 9, "gr'])).encode())
    for first in range(10):
        last = rng.randrange(first, 11)
        expected = [each for each in rollouts if first <= each["step"] <= last]
        assert list(read_steps(RunFolder(tmp_path), first, last)) == expected


def test_one_step_is_read_without_parsing_the_others(tmp_path, monkeypatch):
    write_log(tmp_path, "rollouts", map(rollout, range(1, 10_001)))
    parsed = []
    monkeypatch.setattr(json, "loads", lambda line, real=json.loads: parsed.append(line) or real(line))
    assert list(read_steps(RunFolder(tmp_path), 7000, 7000)) == [rollout(7000)]
    assert len(parsed) < 30


@pytest.mark.parametrize(
    "damage", ["{oops", "[]", '{"step": "two"}', json.dumps(rollout(2) | {"components": {"a": 1}})]
)
def test_a_damaged_line_is_named(tmp_path, damage):
    (tmp_path / "rollouts.jsonl").write_text(f"{json.dumps(rollout(1))}\n{damage}\n{json.dumps(rollout(3))}\n")
    with pytest.raises(UserError, match="line 2 is damaged"):
        list(read_steps(RunFolder(tmp_path), 1, 3))


def test_a_sample_is_the_best_and_worst_of_the_first_mixed_group(tmp_path):
    mixed = zip("aabcdef", [0.0, 0.0, 1.0, 0.5, 0.25, 0.75, 0.1], strict=True)
    silent = [rollout(2, "first"), rollout(2, "second", group=1)]
    write_log(tmp_path, "rollouts", [rollout(1), rollout(1), *(rollout(1, *each, group=1) for each in mixed), *silent])
    run = RunFolder(tmp_path)
    found = sample(run, 1)
    assert [(each["response"], count) for each, count in found.responses] == [("b", 1), ("e", 1), ("f", 1), ("a", 2)]
    assert (found.rollouts, found.left_out) == (7, 2)
    assert sample(run, 2).responses == [(silent[0], 1)]
    assert sample(run, 3) is None
