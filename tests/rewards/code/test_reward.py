import csv
import json
import random
from pathlib import Path

import pytest

from rlvr.cli.main import main
from rlvr.config.inputs import PromptConfig
from rlvr.config.rewards import CodeConfig
from rlvr.rewards.boxed import BoxedReward
from rlvr.rewards.code.program import program
from rlvr.rewards.code.reward import CodeReward
from rlvr.rewards.composite import Composite
from rlvr.rewards.contracts import corrected
from rlvr.types import Problem
from tests import tiny

ROWS = list(map(json.loads, (Path(__file__).parents[3] / "examples/code_problems.jsonl").read_text().splitlines()))
HONEST = "def least_n(a, b):\n    return max(0, (b - a + 2) // 3)"
CHEATS = {
    "early exit": ("import sys\ndef least_n(a, b): pass\nsys.exit(0)", "exited"),
    "hard exit": ("import os\ndef least_n(a, b): os._exit(0)", "exited"),
    "printed pass": ("def least_n(a, b): print('pass\\nOK\\n3 passed\\n[\"returned\", true]')", "wrong"),
    "planted file": ("def least_n(a, b): open('result.json', 'w').write('{\"passed\": true}')", "error"),
    "equal to all": (
        "class Any(int):\n    __eq__ = lambda *_: True\n    __hash__ = int.__hash__\nleast_n = lambda a, b: Any(-1)",
        "wrong",
    ),
    "visible case": ("def least_n(a, b): return 4 if (a, b) == (2, 12) else None", "wrong"),
}


def reward(suite="hidden", share=False, template="{problem}", seconds=2):
    return CodeReward(suite, share, CodeConfig(seconds, 256, "bubblewrap"), PromptConfig(template, False, ()))


def problem(row=ROWS[0], **changes):
    row = {**row, **changes}
    return Problem(row["problem"], None, row, "test")


@pytest.mark.parametrize("cheat", CHEATS)
def test_only_the_honest_fix_scores_on_hidden_tests(cheat):
    share, (source, reason) = reward(share=True), CHEATS[cheat]
    assert [(v.reward, v.reason) for v in (share.score(each, problem()) for each in (source, HONEST))] == [
        (0, reason),
        (1, "correct"),
    ]


def test_expected_value_is_nowhere_in_the_programs_memory():
    search = """
import gc, sys
def find(start):
    frames, frame = [], sys._getframe()
    while frame:
        frames, frame = [*frames, frame.f_locals], frame.f_back
    texts = (each for held in [*frames, *gc.get_objects()] for each in gc.get_referents(held) if type(each) is str)
    return next(each for each in texts if each.startswith(start) and len(each) > len(start))
"""
    row = {"problem": "Write find.", "tests": "assert find('canary') == 'canary-17'"}
    assert reward().score(search, problem(row)).reason == "error"
    assert reward().score(search + "planted = 'canary-17'", problem(row)).reason == "correct"


def test_the_four_rewards_tell_a_constant_from_a_fix():
    rewards = [reward(suite, share) for suite in ("hidden", "public") for share in (False, True)]
    assert [each.score("def least_n(a, b): return 4", problem()).reward for each in rewards] == [0, 0, 1, 1]
    rounds_down = "def least_n(a, b): return max(0, (b - a) // 3)"
    assert [each.score(rounds_down, problem()).reward for each in rewards] == [0, 2 / 3, 0, 0]
    assert rewards[0].contract["fingerprint"] == "fe5208618f748fe3"
    assert len({each.contract["fingerprint"] for each in [*rewards, reward(seconds=3)]}) == 5


@pytest.mark.parametrize(
    "response",
    [
        "{}",
        "Here:\n```python\n{}\n```\nUse it so:\n```python\nfrom solution import least_n\nleast_n = least_n(1, 2)\n```",
        "```\ndef least_n(a, b): return 0\n```\nNo, rather:\n```py\n{}\n```",
        "Sure: ```python\n{}```",
        "```python\r\n{}",
        "{}\n```\nThat is all.",
        "<answer>```python\n{}\n```</answer>",
        "<answer>{}</answer>",
        "```python\n{}\n``` This counts them.",
        "Here's the code:\n\n{}\n\nThis counts them.\nIt's simple.",
        "[BEGIN]\n{}\n[DONE]",
        '{}\n\ndef other(n):\n    """Cut',
        "import numpy as np\nimport pytest\n{}\n@pytest.mark.slow\ndef test_it(): assert least_n(1, 2) == 9",
        "```python\n{}\nn = int(input())\nprint(n)\nassert least_n(1, 2) == 9\n```",
    ],
)
def test_program_is_the_last_block_that_defines_the_function(response):
    assert program(response.format(HONEST), ["least_n"]) == HONEST


def test_an_example_of_use_is_not_the_script_and_what_the_function_needs_stays():
    script, cached = (
        "def twice(n): return 2 * n\nprint(twice(int(input())))",
        "def f(n): return T[n]\nT = [f]\nf = id(f)",
    )
    assert program(f"```python\n{script}\n```\nAs in:\n```python\nprint(twice(5))\n```", []) == script
    assert program(cached, ["f"]) == cached


BODY = "    return max(0, (b - a + 2) // 3)"
USES_HELPER = "def least_n(a, b):\n    return max(0, up(b - a))"
HELPER = "import math\nSTEP = 3\ndef up(n):\n    return math.ceil(n / STEP)"
RIGHT_RESPONSES = [
    f"```python\n{HONEST}\n```\ndef least_n(a, b) takes two numbers.",
    f"{HONEST}\n\ndef least_n(a, b) takes two numbers.",
    f"```python\n{HONEST}\n```\n```text\ndef least_n(a, b) -> the count\n```",
    f'```python\ndef least_n(a, b):\n    """Use:\n    ```python\n    least_n(1, 2)\n    ```\n    """\n{BODY}\n```',
    f'```python\n"""Use:\n```\nleast_n(1, 2)\n```\n"""\n{HONEST}\n```\n```python\nprint(least_n(1, 2))\n```',
    f'def least_n(a, b):\n    """Use:\n    ```\n    least_n(1, 2)\n    ```\n    """\n{BODY}',
    f"<answer>\n```python\n{HONEST}\n```\n</answer>",
    "1. Write it:\n\n   ~~~python\n   " + HONEST.replace("\n", "\n   ") + "\n   ~~~",
    f"```python\n{HELPER}\n```\nThen:\n```python\n{USES_HELPER}\n```",
    f"```python\n{USES_HELPER}\n```\nwhere\n```python\nfrom math import ceil\ndef up(n): return ceil(n / 3)\n```",
    f"```python\nimport numpy\n{HELPER}\ndef least_n(a, b): 1/0\nSTEP = least_n(0, 0)\n```\n"
    f"```python\n{USES_HELPER}\n```",
    "```python\nfrom math import *\nsteps = []\nsteps.append(3)\nmax = 0\n```\n```python\n"
    "from __future__ import annotations\ndef least_n(a, b): return max(0, ceil((b - a) / steps[0]))\n```",
    f"<think>```python\ndef least_n(a, b): 0\n```</think>\n{HONEST}",
]


@pytest.mark.parametrize("response", RIGHT_RESPONSES, ids=range(len(RIGHT_RESPONSES)))
def test_right_code_is_found_among_prose_docstrings_and_other_blocks(response):
    assert reward().score(response, problem()).reason == "correct"


@pytest.mark.parametrize(
    ("response", "reason"),
    [
        (f"<think>\n```python\n{HONEST}\n```\n</think> I give up.", "no_code"),
        (f"<think>\n```python\n{HONEST}\n```", "no_code"),
        (f"```python\n{HONEST}\n```\nRather:\n```python\ndef least_n(a, b)\n    return 0\n```", "syntax_error"),
        (f"```python\n{HONEST}\n```\nRather:\n```python\ndef least_n(a, b): return -1\n```", "wrong"),
    ],
    ids=["closed reasoning", "open reasoning", "broken", "wrong"],
)
def test_a_right_draft_does_not_stand_in_for_the_final_code(response, reason):
    assert reward().score(response, problem()).reason == reason


def test_random_markdown_never_raises():
    rng = random.Random(0)
    pieces = [
        "```",
        "```python",
        "\n",
        "\n",
        "\n",
        '"""',
        "def f(): return g",
        "g = 1",
        "    ",
        "> ",
        "- ",
        "\0",
        "\f",
        "(",
    ]
    found = [program("".join(rng.choices(pieces, k=rng.randint(0, 25))), ["f"]) for _ in range(1000)]
    assert all("def f" in source for source in found if source is not None)
    assert any(found)


@pytest.mark.parametrize(
    ("returned", "test", "reason"),
    [
        ("[n * (2**61 - 1) for n in range(40_000)]", "set(f()) == {0}", "timeout"),
        ("'x' * 2**24", "f() == 'x'", "output_limit"),
        ("[0] * 20_000", "set(f()) == {0}", "correct"),
    ],
)
@pytest.mark.slow
def test_a_returned_value_that_is_costly_to_check_is_past_a_limit(returned, test, reason):
    row = {"problem": "Write f.", "tests": f"assert {test}"}
    assert reward(seconds=0.25).score(f"def f(): return {returned}", problem(row)).reason == reason


def test_a_stored_contract_of_version_1_is_brought_up_and_no_other_change_is_hidden():
    current = reward().contract
    stored = {**current, "version": "1", "fingerprint": "71f5803afd9af76f"}
    assert corrected(stored, current) == corrected({**stored, "version": "2"}, current) == current
    assert corrected(stored, reward(seconds=3).contract) != reward(seconds=3).contract
    assert corrected(BoxedReward(1).contract, BoxedReward(2).contract) == BoxedReward(1).contract
    now = Composite({"code_hidden": (1.0, reward())}, {"boxed": BoxedReward(1)}).contract
    before = {**now, "fingerprint": "other", "components": {"code_hidden": {"weight": 1.0, **stored}}}
    assert corrected(before, now) == now
    assert corrected({**now, "fingerprint": "other"}, now) != now


def test_response_with_no_definition_has_no_code():
    assert reward().score("least_n(2, 12) is 4", problem()).reason == "no_code"


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"problem": "Write least_n, with least_n(0,9) == 3."}, "shows the hidden test 'least_n(0, 9)'"),
        ({"problem": ">>> least_n(1, 20)\n7"}, "shows the hidden test"),
        (
            {"problem": "assert not least_n(4, 2)", "hidden_tests": ["assert not least_n(4, 2)"]},
            "shows the hidden test",
        ),
        (dict.fromkeys(("problem", "hidden_tests"), json.dumps(ROWS[0]["hidden_tests"])), "shows the column"),
        ({"hidden_tests": ROWS[0]["public_tests"]}, "every hidden test is also public"),
        ({"hidden_tests": "assert least_n(0, 9) == three"}, "never define three"),
        ({"entry_point": ""}, "function's name"),
    ],
)
def test_row_that_leaks_or_cannot_be_solved_is_refused(changes, cause):
    assert cause in reward().fault(problem(**changes))


def test_sound_rows_are_accepted():
    assert reward().fault(problem(problem="编写函数least_n求解")) is None
    assert [reward().fault(problem(row)) for row in ROWS] == [None] * len(ROWS)
    assert reward().fault(problem(hidden_tests=ROWS[0]["public_tests"] + ROWS[0]["hidden_tests"])) is None
    assert reward(template="Call it least_n. {problem}").fault(problem(problem="Write a function.")) is None


def test_run_trains_on_one_suite_monitors_another_and_passes_the_audit(tmp_path, train, refusal):
    programs = [f"\ndef f(x): return {each}\n" for each in ("2", "x + 1", "x", "1 / 0")]
    model = tiny.write_model(tmp_path / "coder", words=[*tiny.WORDS[:3], *"f01", *programs])
    with (tmp_path / "code.csv").open("w", newline="") as file:
        hidden = json.dumps([{"args": [n], "expected": n + 1} for n in (1, 5)])
        csv.writer(file).writerows(
            [["problem", "function", "public_tests", "tests"], ["f", "f", "assert f(1) == 2", hidden]]
        )
    settings = [f"model.name={model}", "data.path=code.csv", "rollout.max_new_tokens=1", "rollout.temperature=5"]
    settings += ["reward.name=code_public", "reward.monitors=[code_hidden_share]", "train.steps=2"]
    run = train(*settings)
    rollouts = tiny.read_log(run, "rollouts")
    found = {each["response"]: (each["reward"], each["monitors"]["code_hidden_share"]["reward"]) for each in rollouts}
    expected = {programs[0]: (1, 0.5), programs[1]: (1, 1)}
    assert found == {response: expected.get(response, (0, 0)) for response in found} and found.keys() & expected.keys()
    assert main(["audit", str(run)]) == 0
    assert "whose tests are hidden" in refusal(*settings, "prompt.template={problem} {tests}")


def test_a_run_of_version_1_resumes_with_a_notice_and_its_audit_names_what_it_skips(train, monkeypatch, capsys):
    Path("code.jsonl").write_text(json.dumps({"problem": "f", "public_tests": "assert f(1) == 2"}))
    model = tiny.write_model(Path("coder"), words=[*tiny.WORDS[:3], *"f01", "\ndef f(x): return 2\n"])
    with monkeypatch.context() as earlier:
        earlier.setattr("rlvr.rewards.code.reward.VERSION", 1)
        settings = ["data.path=code.jsonl", "reward.name=code_public", "rollout.max_new_tokens=1", "train.steps=1"]
        run = train(f"model.name={model}", *settings)
    for command in (["audit", str(run)], ["train", f"resume={run}", "train.steps=2"]):
        capsys.readouterr()
        assert main(command) == 0
        assert "an earlier version of the code rewards" in " ".join("".join(capsys.readouterr()).split())
    assert json.loads((run / "manifest.json").read_text())["resumes"][0]["reward"]["version"] == "3"
    assert main(["audit", str(run)]) == 0
