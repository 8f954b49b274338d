import inspect
from itertools import product

import pytest

from rlvr.cli.main import main
from rlvr.errors import RewardError
from rlvr.lab import strict_json
from rlvr.lab.strict_json import JsonReward, check, json_splits
from rlvr.types import Problem
from tests import tiny


def by_formula(n, a, b):
    """The independent evaluator computes the answer, which the checker never does."""
    answer = max(0, -((a - b) // 3))
    return "type_or_range" if n < 0 else "too_small" if n < answer else "not_minimal" if n > answer else "pass"


def disagreements(checker):
    cases = list(product(range(-2, 22), range(21), range(21)))
    assert len(cases) == 10_584
    return sum(checker(f'{{"n": {n}}}', a, b) != by_formula(n, a, b) for n, a, b in cases)


def test_checker_agrees_with_the_formula_on_every_candidate():
    assert disagreements(check) == 0


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("n > 0 and 3 * (n - 1) + a >= b", "False"),
        ("3 * n + a < b", "3 * n + a <= b"),
        ("+ a >= b:", "+ a > b:"),
        ("n > 0 and ", ""),
        ('value["n"] < 0', 'value["n"] <= 0'),
    ],
)
def test_mutant_dies(old, new):
    source, mutant = inspect.getsource(strict_json), {}
    assert source.count(old) == 1
    exec(source.replace(old, new), mutant)
    assert disagreements(mutant["check"]) > 0


REASONS = {
    "output_limit": ['{"n": 4}'.ljust(257), "[" * 10**6],
    "parse": ["", '{"n": 4', '{"n": 4, "n": 4}', '{"n": NaN}', '{"n": -Infinity}', '{"n": 4} {"n": 4}', '{"n": 04}'],
    "schema": ["4", '[{"n": 4}]', "{}", '{"N": 4}', '{"n": 4, "m": 1}', "[" * 128 + "]" * 128],
    "type_or_range": ['{"n": "4"}', '{"n": 4.0}', '{"n": 4e0}', '{"n": true}', '{"n": -1}', '{"n": null}'],
    "too_small": ['{"n": 3}'],
    "not_minimal": ['{"n": 5}'],
    "pass": ['{"n":4}', '\n { "n" :\t4 }\r\n', '{"n": 4}'.ljust(256)],
}
REASONS["parse"] += ['```json\n{"n": 4}\n```', "{'n': 4}", 'It is {"n": 4}']


@pytest.mark.parametrize("reason", REASONS)
def test_first_failing_check_gives_the_reason(reason):
    problem, formed = Problem("", None, {"a": "2", "B": 12}, "test"), reason in ("too_small", "not_minimal", "pass")
    for response in REASONS[reason]:
        whole, form = (JsonReward(format_only).score(response, problem) for format_only in (False, True))
        assert (whole.reason, whole.reward, whole.extracted is not None) == (reason, reason == "pass", formed)
        assert (form.reason, form.reward) == ("pass" if formed else reason, formed)


@pytest.mark.parametrize("a", [-1, 2.0, True, None, "two"])
def test_invalid_number_raises_whatever_the_response(a):
    with pytest.raises(ValueError, match="whole numbers"):
        check("", a, 12)
    with pytest.raises(RewardError, match="row 3: the column a"):
        JsonReward(False).score("", Problem("", None, {"a": a, "b": 12}, "row 3"))


def test_contracts_are_frozen():
    assert [JsonReward(each).contract["fingerprint"] for each in (False, True)] == [
        "929240729a75634e",
        "c55d86f12d1c0fdd",
    ]


def test_preset_holds_out_ranges_and_its_references_pass():
    parts = json_splits()
    ranges = [{each.row["b"] for each in part} for part in parts]
    assert list(map(len, parts)) == [340, 60, 100] and len(set.union(*ranges)) == sum(map(len, ranges))
    assert all(JsonReward(False).score(f'{{"n": {each.reference}}}', each).right for part in parts for each in part)


def test_composite_experiment_logs_success_apart_from_the_total_and_passes_the_audit(tmp_path):
    small = ["tiny.steps=40", "tiny.batch=8", "train.steps=2", "eval.every=0", "wandb.mode=disabled", "device=cpu"]
    assert main(["train", "experiment=json_format", *small, "run.dir=run"]) == 0
    for step in tiny.read_log("run", "metrics"):
        formed = step["components"]["json_format"]
        assert step["reward_mean"] == pytest.approx(0.8 * step["success_rate"] + 0.2 * formed)
        assert formed > step["success_rate"]
    assert main(["audit", "run"]) == 0
