"""The benchmark of time to an accuracy times training alone, and scores what `experiment=skill` scores."""

import json

import pytest
import torch

import rlvr
from benchmarks.skill.__main__ import main
from benchmarks.skill.referee import Point, Referee, Rules, greedy_responses, skill_task
from benchmarks.skill.runs import load
from tests import stand_ins


@pytest.fixture
def stand_in(tmp_path):
    stand_ins.write_model(tmp_path / "model")
    return str(tmp_path / "model")


@pytest.mark.parametrize(
    ("target", "expected"),
    [(0.6, [(6, 72, 0.2), (12, 144, 0.6)]), (0.9, [(6, 72, 0.2), (12, 144, 0.6), (14, 168, 0.5)])],
)
def test_evaluation_takes_no_time_and_a_run_ends_at_the_accuracy_or_its_last_rollout(target, expected):
    now, accuracies = 100, iter([0.2, 0.6, 0.5])

    def evaluate():
        nonlocal now
        now += 1000
        return next(accuracies)

    referee, over = Referee(Rules(target, every=64, max_rollouts=160), evaluate, lambda: now), False
    while not over:
        now += 2
        over = referee.after_step(24)
    assert referee.points == [Point(*point) for point in expected]


def test_the_evaluator_gets_the_responses_that_rlvr_eval_gets_for_the_experiment(stand_in, tmp_path):
    task = skill_task(stand_in)
    model, tokenizer = load(task)
    torch.manual_seed(0)
    for name, weight in model.named_parameters():  # so that a response depends on the whole prompt
        weight.data.normal_(std=0.02 if "embed" in name else 0.5)
    settings = {"experiment": "skill", "eval.limit": 6, "run.dir": str(tmp_path / "eval")}
    rlvr.evaluate(model=model, tokenizer=tokenizer, settings=settings)
    records = map(json.loads, (tmp_path / "eval/problems.jsonl").read_text(encoding="utf-8").splitlines())
    expected = [record["samples"][0]["response"] for record in records]
    longer = {
        "prompt": [*task.held_out[0]["prompt"][:-1], {"role": "user", "content": "Which is the largest: 100, 7?"}]
    }
    assert len(set(expected)) > 1
    assert greedy_responses(model, tokenizer, [longer, *task.held_out[:6]], task.new_tokens)[1:] == expected


def test_a_search_is_scored_on_problems_that_neither_it_trains_on_nor_the_race_holds_out(stand_in):
    task = skill_task(stand_in)
    tuning = task.for_tuning()
    assert len(tuning.held_out) == len(task.held_out)
    assert not [row for row in tuning.held_out if row in task.held_out or row in tuning.train]


@pytest.mark.slow
def test_the_race_runs_all_three_and_fails_if_the_accuracy_is_not_reached(stand_in, tmp_path):
    output = tmp_path / "race"
    assert main(["race", str(output), "--model", stand_in, "--seeds", "3", "--max-rollouts", "128"]) == 1
    runs = json.loads((output / "results.json").read_text(encoding="utf-8"))["runs"]
    assert [run["entry"]["contender"] for run in runs] == ["trl", "rlvr.trl", "experiment=skill"]
    assert all([point["rollouts"] for point in run["points"]] == [64, 128] and not run["reached"] for run in runs)
    assert (output / "time_to_accuracy.png").stat().st_size
