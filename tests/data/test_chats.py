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


@pytest.mark.parametrize("column", ["prompt", "messages"])
@pytest.mark.parametrize(
    "start",
    [
        "<think>",
        "Let me solve this step by step.\n<think>\n",
        "<think>\n\n</think>\n\n",
        "<think>\nWe add the numbers.",
        "Let's think step by step.",
        r"The answer is \boxed{",
        "```python\n",
        "Step 4:",
    ],
)
def test_an_unfinished_assistant_turn_is_a_prefill(column, start):
    (problem,) = load(save("a.jsonl", {column: [USER, {"role": "assistant", "content": start}], "answer": 4})).train
    assert (problem.text, problem.reference) == (TEXT, "4")
    assert problem.messages == (("user", TEXT), ("assistant", start))


@pytest.mark.parametrize("column", ["prompt", "messages"])
@pytest.mark.parametrize(
    "reply",
    ["4", "It is 4.", "<think>2 + 2 = 4, so", "<answer>four</answer>", r"\boxed{5}, that is:", "Sum\n#### 5", ""],
)
def test_a_last_turn_that_gives_an_answer_stays_out_of_the_prompt(column, reply):
    (problem,) = load(save("a.jsonl", {column: [USER, {"role": "assistant", "content": reply}], "answer": 4})).train
    assert problem.messages == (("user", TEXT),)


def test_a_turn_that_may_be_either_is_refused_until_it_is_marked():
    turn = {"role": "assistant", "content": "Two and two make four."}
    with pytest.raises(UserError, match=r'row 1: .* add "prefix": true'):
        load(save("a.jsonl", {"prompt": [USER, turn], "answer": 4}))
    (problem,) = load(save("a.jsonl", {"prompt": [USER, turn | {"prefix": True}], "answer": 4})).train
    assert problem.messages[-1] == ("assistant", turn["content"])


def test_a_prefill_is_never_the_reference():
    with pytest.raises(UserError, match="row 1: the answer is empty"):
        load(save("a.jsonl", {"messages": [USER, {"role": "assistant", "content": "Let x ="}]}))


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet", "a.csv"])
@pytest.mark.parametrize("arguments", [{"person": "Zoé"}, '{"person": "Zoé"}'])
@pytest.mark.parametrize("ending", [[], [REPLY]])
def test_a_tool_result_and_its_call_stay_in_the_prompt(name, arguments, ending):
    def calls(arguments):
        return [{"type": "function", "function": {"name": "ask", "arguments": arguments}}]

    call = {"role": "assistant", "content": None, "tool_calls": calls(arguments)}
    result = {"role": "tool", "content": "She has two.", "name": "ask"}
    chat = [{"tool_calls": None, "name": None} | turn for turn in (USER, call, result, *ending)]
    (problem,) = load(save(name, {"prompt": chat, "answer": "4"})).train
    assert (problem.text, problem.messages) == (TEXT, (("user", TEXT), ("assistant", ""), ("tool", "She has two.")))
    assert problem.message_extras == ({}, {"tool_calls": calls({"person": "Zoé"})}, {"name": "ask"})
