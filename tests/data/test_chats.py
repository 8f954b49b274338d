import csv
import json
from pathlib import Path

import pyarrow.parquet
import pytest

from rlvr.errors import UserError
from tests.data.loading import load, write

TEXT = "What is Zoé's 2 + 2?"
SYSTEM, USER = {"role": "system", "content": "Be brief."}, {"role": "user", "content": TEXT}
REPLY = {"role": "assistant", "content": r"It is \boxed{4}."}


def save(name, row):
    if name.endswith(".parquet"):
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist([row]), name)
    elif name.endswith(".csv"):
        spell = repr if name == "pandas.csv" else json.dumps
        with Path(name).open("w", newline="", encoding="utf-8") as file:
            csv.writer(file).writerows([row, [each if isinstance(each, str) else spell(each) for each in row.values()]])
    else:
        write(name, [row])
    return name


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet", "a.csv", "pandas.csv"])
@pytest.mark.parametrize(
    "row",
    [
        {"prompt": [SYSTEM, USER], "solution": "4"},
        {"prompt": [SYSTEM, USER], "completion": [REPLY]},
        {"prompt": [SYSTEM, USER], "reward_model": {"style": "rule", "ground_truth": "4"}},
        {"prompt": [SYSTEM, USER, REPLY], "answer": "4"},
        {"messages": [SYSTEM, USER, REPLY]},
        {"problem": TEXT, "prompt": [SYSTEM, USER], "answer": "4"},
    ],
)
def test_a_chat_is_its_last_user_turn_and_stops_there(name, row):
    (problem,) = load(save(name, row)).train
    assert (problem.text, problem.reference) == (TEXT, "4")
    assert problem.messages == (("system", "Be brief."), ("user", TEXT))


def test_a_chat_that_wraps_its_problem_is_known_by_the_bare_text():
    wrapped = TEXT + " Think step by step."
    row = {"prompt": [{"role": "user", "content": wrapped}], "extra_info": {"question": TEXT, "gold": 4}}
    (problem,) = load(write("a.jsonl", [row]), answer_field="extra_info.gold").train
    assert (problem.text, problem.messages, problem.reference) == (TEXT, (("user", wrapped),), "4")


@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        ([], "no user turn"),
        ([SYSTEM, REPLY], "no user turn"),
        ([USER, SYSTEM], "system turn after"),
        ([{"role": "human", "content": "a"}], "needs a role"),
        ([{"role": "user", "content": [{"type": "image"}]}], "text as its content"),
        ('[{"role": "user", "content": "cut off', "not valid JSON"),
        ([{"role": "system", "content": "Use \boxed{}"}, USER], "one backslash"),
    ],
)
def test_a_faulty_chat_is_a_bad_row(prompt, message):
    with pytest.raises(UserError, match=f"row 1: .*{message}"):
        load(write("a.jsonl", [{"prompt": prompt, "answer": 4}]))
