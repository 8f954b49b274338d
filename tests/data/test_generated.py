import pytest
import reasoning_gym

from rlvr.cli.main import main
from rlvr.config.inputs import DataConfig
from rlvr.data import generated
from rlvr.data.generated import reasoning_problems
from rlvr.errors import UserError
from rlvr.rewards.reasoning.process import Worker
from tests import tiny
from tests.data.loading import texts

FEW = {"chain_sum": {"min_terms": 2, "max_terms": 2, "min_digits": 1, "max_digits": 1}}  # 200 problems


@pytest.fixture(scope="module")
def worker():
    return Worker()


@pytest.fixture
def problems(worker, monkeypatch):
    monkeypatch.setattr(generated, "Worker", lambda: worker)
    return lambda *tasks, **options: reasoning_problems(DataConfig("reasoning_gym", tasks=tasks, **options))


def test_problems_are_the_packages_own_and_name_their_task(problems):
    train, dev = problems("leg_counting", "chain_sum", size=20, task_kwargs=FEW)
    assert [problem.row["data_source"] for problem in train] == ["leg_counting"] * 20 + ["chain_sum"] * 20
    theirs = reasoning_gym.create_dataset("chain_sum", seed=0, size=400, **FEW["chain_sum"])
    answers = {entry["question"]: entry["answer"] for entry in theirs}
    assert all(answers[problem.text] == problem.reference for problem in (*train[20:], *dev[20:]))


def test_no_size_or_difficulty_trains_on_a_held_out_problem(problems, capsys):
    train, dev = problems("chain_sum", task_kwargs=FEW)
    assert len(texts(train) | texts(dev)) == len(train) + len(dev) <= 200
    assert f"only {len(train)} distinct" in "".join(capsys.readouterr())
    wider, _ = problems("chain_sum", size=400, task_kwargs={"chain_sum": {**FEW["chain_sum"], "max_terms": 3}})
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
