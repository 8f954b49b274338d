import json
import random
from decimal import Decimal
from pathlib import Path

import numpy
import pyarrow.parquet
import pytest

from rlvr import boxed_reward, verify
from rlvr.cli.verify import verify_file
from rlvr.data.rows import WrittenFloat
from rlvr.errors import UserError
from rlvr.rewards.boxed import BoxedReward
from tests.data.loading import load


@pytest.mark.parametrize(
    "reference",
    [27, 27.0, Decimal("27.00"), numpy.int64(27), [27], "$27$", "9 * 3\n#### 27", r"So it is $\boxed{27}$, not 28."],
)
def test_a_reference_may_be_a_number_or_a_worked_solution(reference):
    assert [verify(rf"\boxed{{{n}}}", reference).reward for n in (27, 28)] == [1, 0]


def test_a_float_is_the_decimal_that_it_prints_as():
    assert verify(r"\boxed{10^{-7}}", 1e-7).reward == verify(r"\boxed{1/10}", 0.1).reward == 1


@pytest.mark.parametrize("reference", [None, "", " ", float("nan"), [3, 4], {"a": 4}, b"4", r"\frac10", r"\approx 4"])
@pytest.mark.parametrize(("response", "extracted"), [(r"\boxed{4}", "4"), ("no box", None)])
def test_a_reference_outside_the_contract_has_no_reward(reference, response, extracted):
    verdict = verify(response, reference)
    assert (verdict.reward, verdict.reason, verdict.extracted) == (None, "bad_reference", extracted)
    assert verdict.objection.startswith("the answer")


def test_a_response_that_is_not_text_is_the_callers_fault():
    with pytest.raises(TypeError, match="NoneType"):
        verify(None, "4")


def test_the_reward_function_takes_what_trl_passes():
    chats = [
        [{"role": "assistant", "content": r"\boxed{3}"}, {"role": "assistant", "content": r"\boxed{4}"}],
        [{"role": "assistant", "content": None}, {"role": "tool", "content": r"\boxed{4}"}],
        [{"role": "assistant", "content": [{"type": "text", "text": r"\boxed{4}"}]}],
    ]
    rewards = boxed_reward(
        prompts=[""] * 6,
        completions=[r"\boxed{4}", r"\boxed{5}", r"\boxed{4}", *chats],
        completion_ids=[[]] * 6,
        trainer_state=None,
        solution=["5"] * 6,
        answer=["4", "4", r"\frac10", 4, 4, 4],
    )
    assert rewards == [1, 0, None, 1, 0, 1]


def test_a_data_set_without_answers_is_refused():
    with pytest.raises(UserError, match="no column called reference or answer"):
        boxed_reward(completions=["a"], prompts=["b"])


def test_the_reward_function_refuses_columns_that_differ_and_passes_over_an_empty_one():
    with pytest.raises(UserError, match="Answer and reference differ"):
        boxed_reward([r"\boxed{4}"], Answer=["4"], reference=["5"])
    assert boxed_reward([r"\boxed{4}"] * 2, answer=[None, 4], final_answer=["4", r"So \boxed{4}"]) == [1, 1]
    assert boxed_reward([r"\boxed{4}"], reward_model=[{"style": "rule", "ground_truth": "4"}]) == [1]


def test_the_reward_function_sees_that_a_prompt_opened_the_reasoning():
    box, user = r"\boxed{4}", {"role": "user", "content": "Use <think> tags."}
    samples = [
        ("Q: 2+2\nA: <think>\n", box, 0),
        ("<|im_start|>assistant\n<think>\nOkay,", box, 0),
        ("Q: 2+2\nA: <think>\n", "</think>" + box, 1),
        ("Q: 2+2\nA: <think></think>", box, 1),
        ("Use <think> tags if you like. 2+2?", box, 1),
        ([user], [{"role": "assistant", "content": box}], 1),
        ([user, {"role": "assistant", "content": "<think>"}], [{"role": "assistant", "content": box}], 0),
        ([user, {"role": "assistant", "content": "<think>"}], [{"reasoning_content": "Hm.", "content": box}], 1),
    ]
    prompts, completions, rewards = zip(*samples, strict=True)
    assert boxed_reward(prompts=prompts, completions=completions, answer=[4] * len(samples)) == list(rewards)
    assert boxed_reward([box], answer=[4], in_reasoning=True) == [verify(box, 4, in_reasoning=True).reward] == [0]


def test_each_function_takes_a_version_and_a_column_of_that_name_is_not_one():
    assert [verify(r"\boxed{11}", "0011", version).reward for version in (1, 2)] == [1, 0]
    assert [boxed_reward([r"\boxed{11}"], answer=["0011"], version=given) for given in (1, 2, [1])] == [[1], [0], [0]]


# A cell as JSON, and the answer that it holds or the cause of its refusal.
READ = {
    '["17"]': "17",
    '"[\\"17\\"]"': "17",
    "5e-3": "0.005",
    "-3e-1": "-0.3",
    "2e+1": "20",
    "0.0009765625": "1/1024",
    "12.3906527": "12.3906527",
    "0.3333": "0.3333",
    "0.12345678901234567891": "0.12345678901234567891",
    '"0.666667"': "0.666667",
    '"3.141592653589793"': "3.141592653589793",
    json.dumps("So \\boxed{1}.\n\n#### Verification\nDone"): "1",
    json.dumps("So \\boxed{1}.\n\n#### Done"): "1",
    json.dumps("#### Setup\nLet x.\n#### Answer\n\\boxed{1}\n#### Check\n2 - 1"): "1",
    json.dumps("First \\boxed{9}, then double.\n#### 18"): "18",
    json.dumps("<think>\\boxed{2} or \\boxed{3}?</think> \\boxed{1}"): "1",
}
REFUSED = {
    '"proof"': "missing value",
    '"notfound"': "missing value",
    '"Not found."': "missing value",
    json.dumps(r"\boxed{\text{Proof}}"): "missing value",
    '"Answers may vary"': "missing value",
    '"N/A"': "missing value",
    "0.30000000000000004": "looks like 0.3 after",
    "1234.5600000000002": "looks like 1234.56 after",
    "0.6666666666666666": "looks like 2/3 after",
    '"0.6666666666666666"': "looks like 2/3 after",
    "[0.6666666667]": "looks like 2/3 after",
    "33.333332": "looks like 100/3 after",
    "1.4142135623730951": "every digit of a float",
    "0.10000000149011612": "every digit of a float",
    json.dumps(r"\boxed{2} or \boxed{3}"): "one box",
    json.dumps(r"(a) \boxed{2}, (b) \boxed{3}"): "one box",
    '"2-Jan"': "is a date",
    '["1", "2"]': "list of one",
    "true": "list of one",
}


def command_line(cell, response, capsys):
    Path("rows.jsonl").write_text(f'{{"response": {json.dumps(response)}, "reference": {cell}}}')
    status, printed = verify_file("rows.jsonl"), capsys.readouterr()
    return status, json.loads(printed.out)["reward"], printed.err


def training_references(cell):
    Path("train.jsonl").write_text(f'{{"problem": "What is it?", "answer": {cell}}}')
    return [problem.reference for problem in load("train.jsonl").train]


@pytest.mark.parametrize("cell", READ)
def test_training_the_command_and_the_functions_read_a_reference_alike(cell, capsys):
    response, value = rf"\boxed{{{READ[cell]}}}", json.loads(cell, parse_float=WrittenFloat)
    (reference,) = training_references(cell)
    assert BoxedReward().verdict(response, reference).reward == 1
    assert command_line(cell, response, capsys) == (0, 1, "")
    assert [verify(response, value).reward] == boxed_reward([response], answer=[value]) == [1]


@pytest.mark.parametrize("cell", REFUSED)
def test_training_the_command_and_the_functions_refuse_a_reference_alike(cell, capsys):
    with pytest.raises(UserError, match=REFUSED[cell]):
        training_references(cell)
    status, reward, said = command_line(cell, r"\boxed{3}", capsys)
    assert (status, reward, REFUSED[cell] in said) == (1, None, True)
    assert REFUSED[cell] in verify(r"\boxed{3}", json.loads(cell)).objection
    assert boxed_reward([r"\boxed{3}"], answer=[json.loads(cell)]) == [None]


def test_a_float_of_numpy_or_parquet_is_refused_only_if_it_was_rounded():
    assert [verify(r"\boxed{0.1}", numpy.float32(value)).reward for value in (0.1, 2 / 3)] == [1, None]
    pyarrow.parquet.write_table(pyarrow.table({"problem": ["a?", "b?"], "answer": [0.25, 2 / 3]}), "train.parquet")
    with pytest.raises(UserError, match=r"row 2: .* looks like 2/3"):
        load("train.parquet")


def test_a_short_decimal_is_seldom_taken_for_a_rounded_fraction():
    rng = random.Random(0)
    values = [round(rng.uniform(0, 100), places) for places in range(11) for _ in range(200)]
    refused = [value for value in values if verify("", value).reward is None]
    assert len(refused) < len(values) / 200
    assert all(round(value, 4) != value for value in refused)


@pytest.mark.parametrize(("response", "reward"), [(r"\boxed{1}, and to check that we", 1), (r"So it is \boxed{1", 0)])
def test_a_response_that_was_cut_off_is_paid_only_if_its_box_is_closed(response, reward):
    assert verify(response, "1").reward == reward
