from fractions import Fraction
from itertools import permutations

import pandas as pd
import pytest
import reasoning_gym

from rlvr.cli.main import main
from rlvr.config.inputs import DataConfig
from rlvr.data import generated
from rlvr.data.generated import countdown_problems, reasoning_problems
from rlvr.errors import UserError
from rlvr.rewards.reasoning.process import Worker
from tests import tiny
from tests.data.loading import texts, write

FEW = {"chain_sum": {"min_terms": 2, "max_terms": 2, "min_digits": 1, "max_digits": 1}}  # 200 problems


@pytest.fixture(scope="module")
def worker():
    return Worker()


@pytest.fixture
def problems(worker, monkeypatch):
    monkeypatch.setattr(generated, "Worker", lambda: worker)
    return lambda *tasks, **options: reasoning_problems(DataConfig("reasoning_gym", tasks=tasks, **options))


def test_problems_are_the_packages_own_and_name_their_task(problems):
    train, dev, _ = problems("leg_counting", "chain_sum", size=20, task_kwargs=FEW)
    assert [problem.source for problem in train] == ["leg_counting", "chain_sum"] * 20
    theirs = reasoning_gym.create_dataset("chain_sum", seed=0, size=400, **FEW["chain_sum"])
    answers = {entry["question"]: entry["answer"] for entry in theirs}
    assert all(answers[problem.text] == problem.reference for problem in (*train[1::2], *dev[1::2]))


def test_no_size_or_difficulty_trains_on_a_held_out_problem(problems, capsys):
    train, dev, _ = problems("chain_sum", task_kwargs=FEW)
    assert len(texts(train) | texts(dev)) == len(train) + len(dev) <= 200
    assert f"only {len(train)} distinct" in "".join(capsys.readouterr())
    wider, _, _ = problems("chain_sum", size=400, task_kwargs={"chain_sum": {**FEW["chain_sum"], "max_terms": 3}})
    assert texts(wider) & texts(train) and not texts(wider) & texts(dev)


@pytest.mark.parametrize(
    ("tasks", "options", "message"),
    [
        ([], {}, "needs the tasks' names"),
        (["chainsum"], {}, "Did you mean chain_sum"),
        (["chain_sum"], {"chain_sum": {"terms": 3}}, "no option terms.*max_terms"),
        (["chain_sum"], {"chain_sum": {"max_terms": 0}}, "max_terms must be"),
        (["chain_sum"], {"sudoku": {}}, "not in data.tasks"),
    ],
)
def test_a_mistake_in_the_tasks_is_explained(problems, tasks, options, message):
    with pytest.raises(UserError, match=message):
        problems(*tasks, task_kwargs=options)


def test_the_task_that_makes_no_problem_is_the_one_that_is_named(problems, worker, monkeypatch):
    monkeypatch.setattr(worker, "call", lambda function, *_, seconds: ["it gave up"] * (function == "generate"))
    with pytest.raises(UserError, match="could not make problems of chain_sum: it gave up"):
        problems("chain_sum", "leg_counting")


@pytest.mark.slow
def test_three_tasks_train_from_the_command_line_on_problems_that_no_seed_changes(tmp_path):
    model = tiny.write_model(tmp_path / "model", max_position_embeddings=2048)
    command = ["train", f"model.name={model}", "data=reasoning_gym", "data.tasks=[chain_sum,leg_counting,word_sorting]"]
    command += ["data.size=6", "+data.task_kwargs.chain_sum.max_terms=2", "rollout.max_new_tokens=6", "device=cpu"]
    command += ["train.steps=2", "train.prompts_per_step=9", "eval.every=2", "wandb.mode=disabled"]
    for seed in (0, 1):
        assert main([*command, f"seed={seed}", f"run.dir=run{seed}"]) == 0
    first, second = (tiny.read_log(f"run{seed}", "evals")[0] for seed in (0, 1))
    assert first["problems"] == 18 and first["reasons"] == second["reasons"]
    assert main(["train", "resume=run0", "train.steps=3"]) == main(["audit", "run0"]) == 0


def reachable(numbers):
    if len(numbers) == 1:
        return set(numbers)
    steps = (
        (value, *rest)
        for a, b, *rest in permutations(numbers)
        for value in (a + b, a - b, a * b, *([a / b] if b else []))
    )
    return {value for step in set(steps) for value in reachable(step)}


def test_countdown_puzzles_can_be_solved_and_no_order_of_a_held_out_one_is_trained_on():
    parts = countdown_problems(DataConfig("countdown", size=2000, dev_size=300, sealed_size=50))
    puzzles = [{(*sorted(problem.row["nums"]), problem.row["target"]) for problem in part} for part in parts]
    assert list(map(len, puzzles)) == [2000, 300, 50] and len(set.union(*puzzles)) == 2350
    assert all(problem.row["target"] in reachable([*map(Fraction, problem.row["nums"])]) for problem in parts[0][:8])


@pytest.mark.parametrize(
    "file", ["rows.csv", *(pytest.param(own, marks=pytest.mark.slow) for own in ("rows.parquet", "rows.jsonl", None))]
)
def test_raw_countdown_rows_train_from_the_command_line(tmp_path, file):
    rows = [{"target": 10, "nums": [2, 3, 4]}, {"target": 14, "nums": [4, 3, 2]}]
    pd.DataFrame(rows).to_parquet("rows.parquet")
    pd.DataFrame(rows).to_csv("rows.csv", index=False)
    write("rows.jsonl", rows)
    answers = ["<answer>2*3+4</answer>", "<answer>2+3*4</answer>"]
    model = tiny.write_model(tmp_path / "model", words=[*tiny.WORDS[:3], *"0123456789[, ]", *answers])
    command = ["train", "experiment=countdown", f"model.name={model}", f"data.path={file}" if file else "data.size=4"]
    command += ["rollout.max_new_tokens=1", "rollout.temperature=9", "train.steps=2", "device=cpu", "run.dir=run"]
    assert main([*command, "wandb.mode=disabled"]) == main(["audit", "run"]) == 0
    if file:
        rollouts = tiny.read_log("run", "rollouts")
        paid = {(*dict(rollout["fields"]).values(), rollout["response"]) for rollout in rollouts if rollout["reward"]}
        assert paid == {("[2, 3, 4]", "10", answers[0]), ("[4, 3, 2]", "14", answers[1])}
