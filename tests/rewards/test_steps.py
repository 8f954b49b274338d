import random
import re
from fractions import Fraction

import pytest

from rlvr.cli.main import main
from rlvr.rewards.equations import equations
from rlvr.rewards.steps import AGGREGATES, StepsReward
from rlvr.types import Problem
from tests import tiny

PROBLEM = Problem("", "4", {}, "test")


def checked(text):
    return [holds for _, holds in equations(text)]


def rewards(response):
    return [StepsReward(name).score(response, PROBLEM).reward for name in AGGREGATES]


@pytest.mark.parametrize(
    ("response", "reason", "expected"),
    [
        ("3*4+2 = 12, so n = 4", "right_answer_wrong_step", [0, 0, 0]),
        (r"3*4 = 12 and 12+2 = 14, so \boxed{4}", "correct", [2, 1, 1]),
        (r"3*4 = 12 and 12+2 = 15, so \boxed{4}", "right_answer_wrong_step", [1, 0, 0.5]),
        (r"3*5+2 = 17, so \boxed{5}", "wrong_answer_right_steps", [1, 1, 1]),
        ("3*5+2 = 12", "wrong_answer_wrong_step", [0, 0, 0]),
        (r"\boxed{4}", "no_steps", [0, 0, 0]),
    ],
)
def test_steps_are_scored_apart_from_the_answer(response, reason, expected):
    verdict = StepsReward("sum").score(response, PROBLEM)
    assert (rewards(response), verdict.reason, verdict.right) == (expected, reason, reason == "correct")


def test_only_the_sum_pays_for_splitting_a_step():
    assert (rewards("1+1+1+1 = 4"), rewards("1+1 = 2, 2+1 = 3, 3+1 = 4")) == ([1, 1, 1], [3, 1, 1])


@pytest.mark.parametrize(
    "text",
    [
        "She has 3 x 4 = {} apples.",
        "It costs $1,200 / 100 = ${}.",
        r"\[ \frac{{3}}{{2}} \times 2^{{3}} = \boxed{{{}}} \]",
        "- **3(4) = {}**",
        "2) 15 \u2212 3 = {}",
        "Step 1: -2 + 14 = {}",
        "so {} = 2 ** 2 * 3",
        "x = 24 \u00f7 2 = {}",
        "<<6*2={}>>",
    ],
)
def test_equation_is_read_as_people_write_it(text):
    assert (checked(text.format(12)), checked(text.format(13))) == ([True], [False])


@pytest.mark.parametrize(
    "text",
    [
        *("x + 2 * 2 = 5", "x-2*2 = 5", "5 apples - 2 * 1 = 3", "2 + 3 = 10x", "2 + 3 = 1 + y", "f(2 + 1) = 9"),
        *("2 + 3 = 1 apple + 4 pears", "7 / 2 = 3 remainder 1", "1 / 4 = 25%", "half of 4 + 4 = 6", "2 * 3 = 3!"),
        *(
            r"\sqrt 4 + 5 = 7",
            r"1\frac{1}{2} + 1 = 2.5",
            "1 1/2 + 1 = 2.5",
            "1 + 1 >= 1",
            "1 + 1 != 3",
            "$1 = 100 cents",
        ),
        *(
            "5 / 2 = 2 and 1/2",
            "3:4 = 6/8",
            "6/2(3) = 1",
            r"1/3 = 0.\overline{3}",
            "1/3 = 0.3...",
            "__import__('os').getpid() = 1 + 1",
        ),
    ],
)
def test_part_of_something_larger_is_not_called_wrong(text):
    assert checked(text) == []


def test_rounding_chains_and_division_by_zero():
    assert checked("2/3 = 0.67, 2/3 = 0.66, 7/2 = 3, 1/0 = 0, 3*4 = 12 + 2 = 14") == [True, *[False] * 4, True]


def test_random_expressions_agree_with_python():
    draw = random.Random(0)

    def expression(depth):
        if not depth:
            return draw.choice(["{}", "-{}", "{}.5", "{}**2", "-{}**2", "{}**-1"]).format(draw.randint(1, 9))
        return draw.choice(["{} {} {}", "({} {} {})"]).format(expression(depth - 1), draw.choice("+-*/"), expression(0))

    for _ in range(300):
        text = expression(draw.randint(1, 5))
        value = eval(re.sub(r"[\d.]+", r"F('\g<0>')", text), {"F": Fraction})
        text = text.replace("**", "^")
        assert (checked(f"{text} = {value}"), checked(f"{text} = {value + 1}")) == ([True], [False])


@pytest.mark.parametrize(
    "side", ["9^9^9^9", "(" * 10**5, "(" * 99 + "9^9^9" + ")" * 95, "1+" * 10**5 + "1", "9" * 10**5], ids=len
)
def test_work_is_bounded(side):
    assert checked(f"{side} = 1 + 1\n1 + 1 = 2") == [True]


def test_contracts_are_frozen():
    assert [StepsReward(name, 1).contract["fingerprint"] for name in AGGREGATES] == [
        "84bfce829b92876b",
        "09c8063fce61e05d",
        "4b3e9f7e6f02f179",
    ]


def test_run_passes_the_audit(train, tmp_path):
    model = tiny.write_model(tmp_path / "worker", words=[*tiny.WORDS, "\n1+1=2\n", "\n1+1=3\n"])
    run = train(f"model.name={model}", "reward.name=steps_sum", "reward.monitors=[steps_min,steps_mean]")
    rollouts = tiny.read_log(run, "rollouts")
    assert [each["reward"] for each in rollouts] == [each["response"].count("\n1+1=2\n") for each in rollouts]
    assert any(each["reward"] for each in rollouts) and main(["audit", str(run)]) == 0


def test_steps_count_inside_the_reasoning_and_the_answer_does_not():
    problem = Problem("", "4", {}, "test", in_reasoning=True)
    responses = [r"2 + 2 = 4, so \boxed{4}", "2 + 2 = 4, so n = 4", "2 + 2 = 4.\n</think> so n = 4"]
    verdicts = [StepsReward("sum").score(response, problem) for response in responses]
    assert [(verdict.reward, verdict.right) for verdict in verdicts] == [(1, False), (1, False), (1, True)]
