import json
from pathlib import Path

import pyarrow.parquet
import pytest

from rlvr.config import DataConfig
from rlvr.errors import UserError
from rlvr.rewards.boxed import BoxedReward
from rlvr.rewards.function import FunctionReward
from rlvr.tasks.dataset import load_dataset

EXPECTED = [("Half, é?", "1/2"), ("Bond", "007")]
ROWS = [{"problem": text, "answer": answer} for text, answer in EXPECTED]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def load(name, content=None, reward=None, **options):
    if content is not None:
        Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    settings = {"dev_path": None, "prompt_field": None, "answer_field": None, "on_bad_row": "refuse"} | options
    return load_dataset(
        DataConfig("math", name, None, sealed=(), shuffle=True, on_overlap="refuse", **settings),
        reward or BoxedReward(),
    )


def pairs(dataset):
    return [(each.text, each.reference) for each in dataset.train]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", LINES),
        ("數學 [1].JSONL", "\ufeff\r\n" + LINES.replace("\n", "\r\n\r\n")),
        ("lines.json", LINES.replace("problem", "Question")),
        ("a.json", json.dumps(ROWS, indent=2)),
        ("a.csv", 'problem,answer\n"Half, é?",1/2\nBond,007'),
        ("a.csv", '\ufeffProblem\r\n,,\r\n PROBLEM , Final Answer ,\r\n"Half, é?",1/2,\r\n,,\r\nBond, 007 ,\r\n'),
        ("a.csv", 'problem, answer\n"Half, é?", 1/2\nBond, 007'),
        ("a.csv", "sep=;\nanswer;question\n1/2;Half, é?\n\n007;Bond\n"),
        ("a.tsv", "id\tprompt\tanswer\n1\tHalf, é?\t1/2\n2\tBond\t007\n"),
    ],
)
def test_files_as_people_save_them_give_the_same_problems(name, content):
    assert pairs(load(name, content)) == EXPECTED


def test_parquet():
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(ROWS), "a.parquet")
    assert pairs(load("a.parquet")) == EXPECTED


@pytest.mark.parametrize(
    ("cells", "reference"),
    [
        ('"answer": 27.0', "27.0"),
        ('"answer": 0', "0"),
        ('"answer": 0.12345678901234567890123', "0.12345678901234567890123"),
        ('"answer": ["4"]', "4"),
        ('"answer": "2 + 2\\n#### 1,000"', "1,000"),
        (r'"answer": "\\boxed{3}, or rather\n#### 4"', "4"),
        (r'"solution": "#### Step 1\nso \\boxed{5}."', "5"),
        (r'"solution": "\\boxed{5}", "answer": "6"', "6"),
    ],
)
def test_the_reference_is_the_final_answer_with_every_digit(cells, reference):
    assert pairs(load("a.jsonl", f'{{"problem": "p", {cells}}}')) == [("p", reference)]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("gone.jsonl", None, "gone.jsonl cannot be read: No such file"),
        ("a.xlsx", "", "Use one of .jsonl"),
        ("a.jsonl", "\n", "has no rows"),
        ("a.jsonl", LINES + "{oops}\n", "a.jsonl, row 3: it is not valid JSON"),
        ("a.jsonl", LINES + "7\n", "row 3: it is not a JSON object"),
        ("a.json", "[" * 100_000, "not valid JSON"),
        ("a.jsonl", LINES + '{"problem": "p", "answer": " "}', "row 3: the answer is empty"),
        ("a.jsonl", LINES + '{"answer": 1}', "row 3: the problem is empty"),
        ("a.jsonl", LINES + '{"problem": ["p"], "answer": 1}', "row 3: the problem is not text"),
        ("a.jsonl", LINES + r'{"problem": "\ud83d", "answer": 1}', "row 3: .* surrogate"),
        ("a.jsonl", LINES + '{"problem": "p", "answer": true}', "row 3: the answer 'True' is not a number"),
        ("a.jsonl", '{"text": "p", "answer": 1}', "it has 'text, answer'.*data.prompt_field"),
        ("a.jsonl", '{"problem": "p", "result": 1}', "data.answer_field"),
        ("a.jsonl", '{"problem": "1", "question": "p", "answer": 1}', "problem and question differ"),
        ("a.csv", "problem,answer\np,1\nq,1,000\n", "row 3: it has more cells than the header"),
        ("a.csv", "problem;answer\np;1\nq;1,500\n", "row 3: .* decimal mark or a thousands"),
        ("a.csv", 'problem,answer\n"p,1\nq,2\n', "row 2: .* quotation marks"),
        ("a.csv", "problem,answer,Answer\np,1,2\n", "two columns are called 'answer'"),
        ("a.csv", "p,1\n", "has no header"),
        ("a.csv", "problem,answer\né,1\n".encode("cp1252"), "line 2: the text is not UTF-8"),
        ("a.parquet", "text", "not valid Parquet"),
    ],
    ids=lambda value: str(value)[-24:],
)
def test_a_faulty_file_is_refused_with_its_row_and_cause(name, content, message):
    with pytest.raises(UserError, match=message):
        load(name, content)


def test_bad_rows_can_be_dropped_and_are_then_listed():
    dataset = load("a.jsonl", '{"problem": "p", "answer": "x+1"}\n' + LINES, on_bad_row="drop")
    assert pairs(dataset) == EXPECTED
    assert [row.origin for row in dataset.dropped] == ["a.jsonl, row 1"]


def test_columns_can_be_named():
    assert pairs(load("a.csv", "Text,Gold,answer\np,1,2\n", prompt_field="text", answer_field="GOLD")) == [("p", "1")]


def test_a_users_reward_needs_no_reference_and_sees_the_rows_own_types():
    (problem,) = load("a.jsonl", '{"prompt": "p", "n": 3, "x": 0.5}', FunctionReward("operator.eq")).train
    assert (problem.reference, problem.row) == (None, {"prompt": "p", "n": 3, "x": 0.5})


def test_a_training_problem_that_is_also_held_out_is_refused():
    Path("dev.csv").write_text("problem,answer\n b OND,7\n")
    with pytest.raises(UserError, match=r"a.jsonl, row 2: .* development set \(dev.csv, row 2\)"):
        load("a.jsonl", LINES, dev_path="dev.csv")
