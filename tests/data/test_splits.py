"""Lists of files, their sources, and the splits by hash."""

import json
import random
from pathlib import Path

import pytest

import rlvr
from rlvr.cli.compose import compose_jobs
from rlvr.cli.main import main
from rlvr.config.schema import build_config
from rlvr.data.dataset import load_dataset, load_evaluation
from rlvr.errors import UserError
from rlvr.rewards.loading import open_reward
from tests import tiny
from tests.data.loading import evaluation, load, texts, write

SUMS = [f"{n} + 1" for n in range(40)]


def parts(path, **sizes):
    data = load(path, **sizes)
    sealed = evaluation("sealed", True, path=path, **sizes).dev if sizes.get("sealed_size") else []
    return texts(data.train), texts(data.dev), texts(sealed)


def test_files_of_a_list_keep_their_own_columns_and_names():
    Path("Quiz 1.csv").write_text("task,gold\n1 + 1,2\n")
    write("b.jsonl", [{"question": "2 + 2", "answer": 4}, {"question": "3", "answer": 3, "data_source": "own/name"}])
    write("c.jsonl", [{"ask": "5", "final_answer": 5}])
    data = load(("Quiz 1.csv", "b.jsonl", "c.jsonl"), prompt_field=("task", "ask"), answer_field="gold")
    assert [(problem.text, problem.reference, problem.source) for problem in data.train] == [
        ("1 + 1", "2", "Quiz 1"),
        ("2 + 2", "4", "b"),
        ("3", "3", "own/name"),
        ("5", "5", "c"),
    ]
    with pytest.raises(UserError, match=r"No file of data\.path has a column called glod"):
        load(("Quiz 1.csv", "b.jsonl"), prompt_field="task", answer_field="glod")
    with pytest.raises(UserError, match=r"b\.jsonl is in the list of files twice"):
        load(("b.jsonl", "b.jsonl"))


def test_files_of_one_name_go_by_their_folders():
    for folder in ("easy", "hard"):
        Path(folder).mkdir()
        write(f"{folder}/train.jsonl", [folder])
    data = load(("easy/train.jsonl", "hard/train.jsonl"))
    assert [(problem.source, problem.origin) for problem in data.train] == [
        ("easy", "easy/train.jsonl, row 1"),
        ("hard", "hard/train.jsonl, row 1"),
    ]


def test_the_first_problems_of_an_evaluation_are_of_every_file():
    data = evaluation(path=(write("a.jsonl", SUMS[:9]), write("b.jsonl", SUMS[9:])))
    assert [problem.source for problem in data.dev[:4]] == ["a", "b", "a", "b"] and len(data.dev) == 40


@pytest.mark.parametrize("seed", range(5))
def test_a_split_depends_on_neither_order_nor_copies_nor_answers(seed):
    draw = random.Random(seed)
    sizes = {"dev_size": draw.randint(1, 15), "sealed_size": draw.randint(1, 15)}
    train, dev, sealed = parts(write("a.jsonl", SUMS), **sizes)
    assert (len(dev), len(sealed)) == (*sizes.values(),) and sorted([*train, *dev, *sealed]) == sorted(SUMS)
    rows = [{"problem": text, "answer": 7} for text in (*SUMS, *(text.replace(" ", "") for text in SUMS))]
    draw.shuffle(rows)
    for part, expected in zip(parts(write("b.jsonl", rows), **sizes), (train, dev, sealed), strict=True):
        assert {text.replace(" ", "") for text in part} == {text.replace(" ", "") for text in expected}


def test_neither_size_moves_the_other_split():
    _, dev, sealed = parts(write("a.jsonl", SUMS), dev_size=5, sealed_size=6)
    assert parts("a.jsonl", dev_size=5)[1] == dev and parts("a.jsonl", dev_size=20, sealed_size=6)[2] == sealed


def test_each_file_holds_out_its_share_and_another_files_copies_follow():
    alone = parts(write("a.jsonl", SUMS), dev_size=3, sealed_size=4)
    write("b.jsonl", [f"{n} + 2" for n in range(30)] + SUMS)
    train, dev, sealed = parts(("a.jsonl", "b.jsonl"), dev_size=3, sealed_size=4)
    assert alone[2] <= sealed and alone[1] <= dev | sealed and not (train & (dev | sealed) or dev & sealed)


def test_a_row_that_quotes_a_held_out_problem_is_left_out():
    long = [f"What is the remainder when {n} is divided by seven?" for n in range(10)]
    data = load(write("a.jsonl", [*long, *(f"Think first. {text}" for text in long)]), dev_size=6, sealed_size=6)
    held = {text.removeprefix("Think first. ") for text in texts(data.dev) if not text.startswith("Think")}
    assert held and data.dropped and not any(text in other for text in held for other in texts(data.train))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (["data.dev_size=8", "data.sealed_size=4"], "has 12 distinct problems, so data.dev_size=8 and"),
        (["data.dev_size=2", "data.dev_path=problems.jsonl"], "each give the development set"),
        (["data.dev_size=2", "data.path=null"], "a preset is split already"),
    ],
)
def test_impossible_sizes_are_refused(refusal, changes, message):
    assert message in refusal(*changes)


def test_a_split_run_resumes_keeps_its_seal_and_is_tested_once(train, refusal, capsys):
    sizes = ["data.dev_size=3", "data.sealed_size=2"]
    train(*sizes, "train.steps=2")
    assert "7 for training, 3 for development, 2 sealed" in capsys.readouterr().out
    assert "data.sealed_size was 2" in refusal("resume=run", "data.sealed_size=1", base=[])
    run = train(*sizes, "resume=auto")
    assert main(["audit", str(run)]) == 0
    assert "the problem is sealed" in refusal(f"model.name={run / 'step-000004'}")
    later = train(f"model.name={run / 'step-000004'}", "data.dev_size=3", "train.steps=1", name="later")
    assert tiny.read_log(later, "evals")[0]["right_by_problem"] == tiny.read_log(run, "evals")[-1]["right_by_problem"]

    assert rlvr.evaluate(settings={"eval.run": str(run)})["problems"] == 3
    with pytest.raises(UserError, match="are sealed"):
        rlvr.evaluate(settings={"eval.run": str(run), "eval.split": "sealed"})
    scores = rlvr.evaluate(settings={"eval.run": str(run), "eval.split": "sealed", "eval.unseal": True})
    assert (scores["problems"], scores["unsealed"], scores["trained_on"]) == (2, 2, 0)
    tested = {json.loads(line)["problem"] for line in Path(scores["folder"], "problems.jsonl").read_text().splitlines()}
    assert not tested & {rollout["problem"] for home in (run, later) for rollout in tiny.read_log(home, "rollouts")}


def test_the_command_line_takes_lists_and_sources_with_any_names():
    overrides = ["data.path=[a b.csv, ~/數學 (1).jsonl]", "reward.by_source.a b=boxed", "reward.by_source.o/v1.5*=x.y"]
    (config,) = compose_jobs([*overrides, "prompt.by_source.a b=Say: {problem}, now"])
    assert [Path(path).name for path in config.data.path] == ["a b.csv", "數學 (1).jsonl"]
    assert config.reward.by_source == {"a b": "boxed", "o/v1.5*": "x.y"}
    assert config.prompt.by_source == {"a b": "Say: {problem}, now"}
    jobs = compose_jobs(["data.path=[a.csv,b.csv],[c.csv]", "reward.by_source={a:boxed}"], multirun=True)
    assert [job.data.path for job in jobs] == [
        (str(Path("a.csv").absolute()), str(Path("b.csv").absolute())),
        str(Path("c.csv").absolute()),
    ]


def test_the_math_experiment_keeps_its_seal_beside_a_file():
    assert compose_jobs(["experiment=math", "data.path=a.csv"])[0].data.sealed == ("preset:math",)
    assert compose_jobs(["experiment=book", "data.path=a.csv"])[0].data.sealed == ()


@pytest.mark.parametrize(
    ("routing", "cure"),
    [
        ({"reward.by_source": {"quiz": "boxed"}, "reward.name": "boxed"}, "reward.by_source"),
        ({"prompt.by_source": {"quiz": "Quiz: {problem}"}}, "prompt.by_source"),
    ],
)
def test_a_source_that_only_held_out_rows_have_never_falls_to_the_default(routing, cure):
    for at, name in enumerate(("quiz", "math", "quiz_dev", "quiz_test")):
        write(f"{name}.jsonl", SUMS[4 * at : 4 * at + 4])
    data = {"data.path": ["quiz.jsonl", "math.jsonl"], "data.sealed": ["quiz_test.jsonl"]}

    def loaded(split, settings):
        config = build_config(data | settings)
        reward = open_reward(config, {})
        if split is None:
            return load_dataset(config.data, reward, {}, prompt=config.prompt)
        return load_evaluation(config.data, reward, split, True, {}, prompt=config.prompt)

    dev = {"data.dev_path": "quiz_dev.jsonl"}
    patterned = routing | {cure: {"quiz*": routing[cure]["quiz"]}}
    for split, source in ((None, "quiz_dev"), ("dev", "quiz_dev"), ("sealed", "quiz_test")):
        with pytest.raises(UserError, match=rf"Set {cure}\.{source}="):
            loaded(split, routing | dev)
        assert {problem.source for problem in loaded(split, patterned | dev).dev} == {source}
    assert {problem.source for problem in loaded("dev", routing | {"data.dev_size": 1}).dev} == {"quiz", "math"}
