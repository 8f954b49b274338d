"""Each shape of row, with the column names of the data sets that have it."""

import json
from pathlib import Path

import pandas as pd
import pytest

from rlvr.cli.main import main
from rlvr.rewards.code.cases import read_suite
from rlvr.rewards.code.comparison import same_output
from rlvr.rewards.code.faults import BadTests
from tests import tiny
from tests.data.loading import write
from tests.rewards.code.scoring import problem, reason, reward

CASES = [{"args": [1, "a"], "expected": [1, None]}, {"args": [], "kwargs": {"k": True}, "expected": {"1": 2}}]
LINES = ["assert f(1, 'a') == [1, None]", "assert f(k=True) == {'1': 2}"]
PAIRS = {"inputs": ["1 2\n", "5 7\n"], "outputs": ["3\n", "12\n"]}
LISTED = [{"input": "1 2", "output": "3"}, {"input": "5 7\r\n", "output": "12"}]
HUMAN_EVAL = {
    "prompt": "from typing import List\n\ndef twice(n):\n    return 2 * n\n\ndef add(a: int, b: int) -> List:\n"
    '    """Adds.\n    >>> add(1, 2)\n    3\n    """\n',
    "test": "METADATA = {}\n\ndef check(candidate):\n    for n in range(3):\n"
    "        assert candidate(n, n) == twice(n)\n    assert candidate(1, 2) == 3\n",
    "entry_point": "add",
    "canonical_solution": "    return a + b\n",
}
MBPP = {
    "text": "Write a function to sum two numbers.",
    "code": "def add(a,b):\r\n  return a+b",
    "test_setup_code": "",
    "test_list": ["assert add(1, 2) == 3", "assert add(5, 7) == 12"],
}
SCRIPT = "a, b = map(int, input().split())\nprint(a + b)"


@pytest.mark.parametrize(
    "cell",
    [
        CASES,
        json.dumps(CASES, indent=1),
        repr(CASES),
        LINES,
        "\r\n".join(LINES),
        "\n".join(f"    {line}" for line in ["# note", *LINES]),
        json.dumps(LINES),
        repr(LINES),
        "[{!r}\n {!r}]".format(*LINES),
        {"assert_case": LINES},
    ],
)
def test_every_spelling_of_a_suite_reads_the_same(cell):
    suite = read_suite({"Hidden Tests": cell, "entry_point": " f"}, "hidden")
    assert suite.examples == [("f(1, 'a')", "[1, None]"), ("f(k=True)", "{'1': 2}")]


@pytest.mark.parametrize(
    "row",
    [
        {"input_output": json.dumps(PAIRS)},
        {"input_output": {"inputs": [["1 2"], ["5 7"]], "outputs": [["3"], [12]], "fn_name": None}},
        {"reward_model": {"style": "rule", "ground_truth": json.dumps(PAIRS)}},
        {"verification_info": {"language": "python", "test_cases": [{**own, "fn_name": None} for own in LISTED]}},
        {"test_cases": repr(LISTED)},
        {"private_tests": {"input": PAIRS["inputs"], "output": PAIRS["outputs"]}},
        PAIRS,
        {name: json.dumps(cell) for name, cell in PAIRS.items()},
    ],
    ids=str,
)
def test_every_shape_of_input_and_output_reads_the_same(row):
    exchanges = read_suite(row, "hidden").exchanges
    assert [(own.given, own.expected.strip()) for own in exchanges] == [("1 2\n", "3"), ("5 7\n", "12")]


@pytest.mark.parametrize(
    ("cell", "cause"),
    [
        ("[]", "no hidden tests"),
        ('[{"args": [1], "expected": true}', "not valid JSON"),
        ([{"question": "1"}], "is not a test"),
        ([{"args": 1, "expected": 2}], "args as a list"),
        ({"inputs": [[1]], "outputs": []}, "two lists of one length"),
        ({"inputs": [], "outputs": []}, "there are 0 tests"),
        ({"language": "cpp", "test_cases": LISTED}, "only Python"),
        pytest.param(["assert f(1) == 1"] * 10_001, "10,001 tests", id="many"),
        pytest.param(f"assert f('{'a' * 2**22}')", "characters", id="long"),
        pytest.param(f"assert f({'-' * 10**5}1)", "nested", id="signs"),
    ],
)
def test_bad_suite_is_refused_with_its_cause(cell, cause):
    with pytest.raises(BadTests, match=cause):
        read_suite({"tests": cell, "entry_point": "f"}, "hidden")


@pytest.mark.parametrize(
    ("response", "expected"),
    [
        ("    return a + b\n\nThat adds them.\nIt's simple.", "correct"),
        ("```python\nreturn a + b\n```", "correct"),
        ("Sure.\n```python\ndef add(a, b) -> List:\n    return twice(a) - a + b\n```", "correct"),
        ("def twice(n): return 3\ndef add(a, b): return 3", "wrong"),
        ("I cannot.", "no_code"),
    ],
)
def test_a_humaneval_response_may_be_the_body_or_the_whole_function(response, expected):
    assert reward().fault(problem(**HUMAN_EVAL)) is None
    assert reason(response, **HUMAN_EVAL) == expected


def test_mbpp_setup_runs_first_and_the_prompt_gains_one_test():
    row = {"test_imports": ["import math"], "test_setup_code": "box = Box(4)\r\nbox.n += 5"}
    row["test_list"] = ["assert math.isclose(root(box), 3)", "assert root(Box(16)) == 4"]
    note = reward().note(problem(**row))
    assert "box = Box(4)" in note and row["test_list"][0] in note and "16" not in note
    blocks = "class Box:\n    def __init__(self, n): self.n = n", "def root(box): return math.sqrt(box.n)"
    assert reason("".join(f"```python\n{block}\n```\n" for block in blocks), **row) == "correct"
    assert reward().note(problem(test_list=["assert add(1, 2) == 3"])) == "Call the function add."


@pytest.mark.parametrize(
    "tests",
    [
        {"inputs": [[1, 2], [5, 7]], "outputs": [[[1, 2]], [[5, 7]]]},
        {"inputs": ["1\n2", "5\n7"], "outputs": ["[1, 2]", "[5, 7]"]},
    ],
)
def test_inputs_with_a_functions_name_are_its_arguments(tests):
    row = {"input_output": json.dumps({"fn_name": "pair", **tests})}
    assert reason("class Solution:\n    def pair(self, a: int, b: int) -> List[int]: return a, b", **row) == "correct"
    assert reason("def pair(a, b): return [b, a]", **row) == "wrong"


@pytest.mark.parametrize(
    ("response", "expected"),
    [
        (f"```python\n{SCRIPT}\n```\nFor example:\n```\n1 2\n```", "correct"),
        (
            "def f(): print(sum(map(int, open(0).read().split())), '')\nif __name__ == '__main__': exit(f())",
            "correct",
        ),
        (
            "import threading\nthreading.Thread(target=lambda: print(eval(input().replace(' ', '+')))).start()",
            "correct",
        ),
        ("print(sum(map(int, open('/dev/stdin').read().split())))", "correct"),
        ("print(3)", "wrong"),
        ("print('3\\n12')", "wrong"),
        ("import sys\nsys.exit(0)\nprint(3)", "wrong"),
        (f"{SCRIPT}\n1 / 0", "error"),
    ],
)
def test_a_script_must_print_the_output_and_end_well(response, expected):
    assert reason(response, **PAIRS) == expected


ALLOWS = "The absolute error must not exceed $10^{-3}$."


@pytest.mark.parametrize(
    ("text", "expected", "right", "wrong"),
    [
        (
            "",
            "1 2.500\nYES\n",
            ["1  2.500 \r\nYES", "1 2.500\n\nYES"],
            ["1 2.5\nYES", "1 2.500 YES", "1 2.500\nyes", ""],
        ),
        (ALLOWS, "1 2.500", ["1 2.5009"], ["1 2.51", "1 nan", "2 2.5"]),
        (f"They are relatively prime. {ALLOWS}", "1000.5", ["1000.5009"], ["1000.6"]),
        ("Print error if the day is 2020-10-1, or 10-1.", "0.25", ["0.25"], ["0.3"]),
        ("Print at least 4 digits after the decimal point.", "0.666666667", ["0.6667"], ["0.667"]),
        ("You can print each letter in any case.", "YES", ["Yes"], ["NO"]),
        ("Print an empty line between them.", "1\n\n2", ["1\n\n2"], ["1\n2"]),
        ("", "*****\n*   *\n*****", ["*****\n*   * \n*****"], ["*****\n* *\n*****"]),
        ("", "0.30000000000000004", ["0.3"], ["0.3000001"]),
        ("", "123456789012345.67", ["123456789012345.67"], ["123456789012345.68"]),
    ],
)
def test_an_output_is_compared_as_strictly_as_the_problem_asks(text, expected, right, wrong):
    assert [printed for printed in right + wrong if same_output(printed, expected, "", text)] == right


def test_a_text_to_be_tidied_cannot_be_printed_as_it_came():
    assert [same_output(printed, "a b", "a    b", "") for printed in ("a b", "a    b")] == [True, False]


@pytest.mark.parametrize(
    "allows",
    [
        "Answers within 10^-6 are accepted.",
        "The error must be at most 0.000001.",
        "At most 10^{-6} absolute error is allowed.",
        "Its relative or absolute error doesn't exceed 10 - 6.",
        "Use a tolerance of 1e-6.",
    ],
)
def test_the_usual_statements_of_an_error_are_read(allows):
    outputs = ("0.3333333333333 2.0", "0.33334 2")
    assert [same_output(printed, "0.333333333 2", "", allows) for printed in outputs] == [True, False]


def test_a_call_has_the_stated_error_and_a_list_of_one_stays_a_list():
    tests = {"fn_name": "f", "inputs": [[0.1]], "outputs": [[0.3]]}
    row = {"problem": "f returns a list. An error of 10^-6 is allowed.", "input_output": tests}
    assert [reason(f"def f(x): return {value}", **row) for value in ("[3 * x]", "0.3")] == ["correct", "wrong"]


@pytest.mark.parametrize("text", ["Return the array's length.", "Write f."])
def test_a_value_that_apps_wraps_is_returned_bare(text):
    row = {"problem": text, "input_output": {"fn_name": "f", "inputs": [[1], [2], [3]], "outputs": [[1], [2], [3]]}}
    assert [reason(f"def f(x): return {value}", **row) for value in ("x", "[x]")] == ["correct", "wrong"]


def test_a_function_that_returns_a_list_or_a_message_is_unwrapped_in_both_cases():
    tests = {"fn_name": "f", "inputs": [[1], [0]], "outputs": [[[1]], ["none"]]}
    assert reason("def f(x): return [x] if x else 'none'", problem="f returns a list.", input_output=tests) == "correct"


def test_a_leetcode_method_has_its_imports_and_no_examples():
    source = "from heapq import merge\nclass Solution:\n    def merge(self, s): return len(Counter(s)) * math.pi / 3\n"
    tests = {"fn_name": "merge", "inputs": [["aab"]], "outputs": [2.094395102393196]}
    assert reason(f"{source}assert Solution().merge('') == 1", input_output=tests) == "correct"


def test_a_name_that_is_only_a_word_of_the_problem_is_given():
    texts = ["Write a function to add two numbers.", "Write add(a, b).", "Write a function named add."]
    assert [bool(reward().note(problem(**MBPP, problem=text))) for text in texts] == [True, False, False]


LEETCODE = {"fn_name": "f", "inputs": [["ab", 2]], "outputs": [True]}


@pytest.mark.parametrize(
    ("text", "tests", "cause"),
    [
        ("If there are several answers, print any of them.", PAIRS, "make its answer unique"),
        ("f may return the answer in any order.", LEETCODE, "make its answer unique"),
        ("Do the moves in any order. Do not print any spaces.", PAIRS, None),
        ("Input\n1 2\n\nOutput\n3\n\nInput: 5 7\nOutput: 12", PAIRS, "every test is an example"),
        ("Input\n1 2\n\nOutput\n3\n\nAll numbers are from 5 7 or 12.", PAIRS, None),
        ('Write f.\nInput: s = "ab", k = 2\nOutput: true', LEETCODE, "every test is an example"),
        ("f('ab', 2) => True", LEETCODE, "every test is an example"),
        ('Write f.\nInput: s = "ab", k = 3\nOutput: true', LEETCODE, None),
    ],
)
def test_a_row_is_refused_if_other_answers_are_right_or_its_answers_can_be_copied(text, tests, cause):
    fault = reward().fault(problem(problem=text, input_output=json.dumps(tests)))
    assert cause in fault if cause else fault is None


def test_tests_that_no_solution_of_the_row_passes_judge_nothing():
    listed = [["print 3", "import numpy\nprint(3)", SCRIPT], ["print 3"], ["print(3)"]]
    reasons = [reason(SCRIPT, **PAIRS, solutions=json.dumps(solutions)) for solutions in listed]
    assert reasons == ["correct", "correct", "not_applicable"]


@pytest.mark.slow
def test_each_shape_and_maths_train_together_from_the_command_line(tmp_path):
    pd.DataFrame([HUMAN_EVAL]).to_parquet("humaneval.parquet")
    pd.DataFrame([MBPP]).to_csv("mbpp.csv")
    write("apps.jsonl", [{"question": "Add the two numbers on a line.", "input_output": json.dumps(PAIRS)}])
    write("math.jsonl", [{"problem": "1 + 2", "answer": 3}])
    function, box = "def add(a, b): return a + b", r"\boxed{3}"
    model = tiny.write_model(
        tmp_path / "model", words=[*tiny.WORDS[:3], function, SCRIPT, box], max_position_embeddings=512
    )
    command = ["train", "experiment=code", f"model.name={model}", "rollout.max_new_tokens=1", "rollout.temperature=50"]
    command += ["data.path=[humaneval.parquet,mbpp.csv,apps.jsonl,math.jsonl]", "reward.by_source.math=boxed"]
    command += ["rollout.top_p=1", "train.steps=2", "device=cpu", "wandb.mode=disabled", "run.dir=run"]
    assert main(command) == main(["audit", "run"]) == 0
    rollouts = tiny.read_log(Path("run"), "rollouts")
    paid = {(rollout["source"], rollout["response"]) for rollout in rollouts if rollout["reward"]}
    assert paid == {("humaneval", function), ("mbpp", function), ("apps", SCRIPT), ("math", box)}
    assert {
        rollout.get("note", "").endswith(MBPP["test_list"][0]) for rollout in rollouts if rollout["source"] == "mbpp"
    } == {True}
