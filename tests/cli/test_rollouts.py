import json
import os
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest

from rlvr.cli.main import main
from rlvr.cli.rollouts import show_rollouts
from rlvr.errors import UserError
from tests import tiny
from tests.monitor.report.pages import AS_TEXT, HOSTILE, write_log

UNFILTERED = {"step": None, "reward": None, "reason": None, "limit": None, "as_json": False}
COMMAND = [
    sys.executable,
    "-c",
    "import sys; from rlvr.cli.rollouts import show_rollouts;"
    f"show_rollouts('run', **{UNFILTERED}); sys.exit('torch' in sys.modules)",
]


@pytest.fixture
def run(train, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]))
    return train("train.prompts_per_step=3")


@pytest.fixture
def show(run, capsys):
    def shown(**filters):
        capsys.readouterr()
        show_rollouts(str(run), **UNFILTERED | filters)
        return capsys.readouterr()

    return shown


@pytest.fixture
def hostile(run):
    fields = dict.fromkeys(("response", "problem", "reference", "reason", "origin", "extracted"), HOSTILE)
    write_log(run, "rollouts", [rollout := tiny.read_log(run, "rollouts")[0] | fields])
    return rollout


def test_filters_combine(run, show):
    rollouts = tiny.read_log(run, "rollouts")
    for filters, expected in [
        ({}, rollouts),
        ({"step": "3"}, [each for each in rollouts if each["step"] == 3]),
        ({"step": "2-99"}, [each for each in rollouts if each["step"] >= 2]),
        ({"reward": 1}, [each for each in rollouts if each["reward"] == 1]),
        ({"reward": 0, "limit": 5}, [each for each in rollouts if each["reward"] == 0][:5]),
        ({"step": "0-2", "reason": "Wrong"}, [e for e in rollouts if e["step"] <= 2 and e["reason"] == "wrong"]),
    ]:
        assert [*map(json.loads, show(as_json=True, **filters).out.splitlines())] == expected != []


def test_a_group_names_its_problem_once_and_quotes_each_response(run, show):
    group = {"step": 2, "group": 1, "origin": "sums.csv, row 3", "problem": "Add\n3 + 4", "reference": "7"}
    right = {"response": "so\n\\boxed{7}", "extracted": "7", "reward": 1.0, "reason": "correct", "advantage": 0.707}
    cut = {
        "response": "step 9, group 0",
        "reward": 1 / 3,
        "reason": "no_answer",
        "advantage": -0.707,
        "truncated": True,
    }
    write_log(run, "rollouts", [group | each | {"completion_ids": [5, 6]} for each in (right, cut)])
    assert show().out.splitlines() == [
        "step 2, group 1 (sums.csv, row 3)",
        "  problem   | Add",
        "            | 3 + 4",
        "  reference | 7",
        "",
        "  reward 1 (correct), advantage +0.71, extracted 7, 2 tokens",
        "  | so",
        "  | \\boxed{7}",
        "",
        "  reward 0.333333 (no_answer), advantage -0.71, 2 tokens, truncated",
        "  | step 9, group 0",
        "",
    ]
    assert "no_answer" in show(reward=0.333333).out


def test_no_match_says_what_the_run_has(show):
    output = show(reason="corect")
    assert not output.out
    assert "steps 1-4" in output.err
    assert "correct" in output.err


@pytest.mark.parametrize(
    ("filters", "message"),
    [
        ({"step": "last"}, "--step 5-10"),
        ({"step": "-1"}, "not a step"),
        ({"step": "4-2"}, "2-4"),
        ({"limit": 0}, "1 or"),
    ],
)
def test_an_impossible_filter_is_refused(show, filters, message):
    with pytest.raises(UserError, match=message):
        show(**filters)


@pytest.mark.parametrize(
    "damage",
    [{"reward": None}, {"turns": None}, {"turns": ["go"]}, {"turns": [{"calls": [{}]}]}, {"completion_ids": 7}],
)
def test_a_line_that_is_no_rollout_is_named(run, show, damage):
    write_log(run, "rollouts", [{"step": 1, "group": 0, "response": "", "reason": "wrong", "reward": 0, **damage}])
    for filters in ({}, {"step": "1"}):
        with pytest.raises(UserError, match=r"rollouts\.jsonl, line 1 is damaged"):
            show(**filters)


def test_markup_and_escapes_show_as_text_in_a_pipe(hostile, show):
    assert show().out.count(AS_TEXT) == 6
    line = show(as_json=True).out
    assert line.strip().isprintable()
    assert json.loads(line) == hostile


@pytest.mark.skipif(os.name != "posix", reason="needs a pseudo-terminal")
def test_markup_and_escapes_show_as_text_in_a_terminal(hostile, monkeypatch):
    monkeypatch.delenv("NO_COLOR", raising=False)
    ours, theirs = os.openpty()
    process = subprocess.Popen(COMMAND, stdout=theirs, env=os.environ | {"TERM": "xterm", "PYTHONUTF8": "1"})
    os.close(theirs)
    screen = b""
    with suppress(OSError):
        while chunk := os.read(ours, 4096):
            screen += chunk
    os.close(ours)
    assert process.wait() == 0
    assert screen.decode().count(AS_TEXT) == 6
    assert b"\x1b[1mstep 1" in screen


def test_a_reader_that_leaves_early_causes_no_error(run, hostile):
    write_log(run, "rollouts", [hostile] * 5000)
    environment = os.environ | {"PYTHONIOENCODING": "ascii"}
    with subprocess.Popen(COMMAND, stdout=subprocess.PIPE, stderr=subprocess.PIPE, env=environment) as process:
        assert process.stdout.readline().rstrip().endswith(rb"\u6578)")
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 0)


def test_a_rollout_that_no_reward_applied_to_is_not_shown_as_a_zero(train, capsys):
    run = train("train.steps=1")
    first = tiny.read_log(run, "rollouts")[0] | {"reward": 0.0}
    write_log(run, "rollouts", [first | {"reason": reason} for reason in ("not_applicable", "wrong")])
    capsys.readouterr()
    assert main(["rollouts", str(run)]) == 0
    assert "no reward (not_applicable)" in capsys.readouterr().out
    assert main(["rollouts", str(run), "--reward", "0", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["reason"] == "wrong"
