import math
import sys
from pathlib import Path

import numpy
import pytest

from rlvr.errors import RewardError, UserError
from rlvr.types import Problem, Verdict
from tests.rewards.examples import alone

ECHO = alone("tests.rewards.examples.returns_the_row")


def problem(**row):
    return Problem("p", None, row, "a.csv, row 2")


@pytest.mark.parametrize(("value", "reason"), [(True, "correct"), (numpy.float32(0.5), "partial"), (-1, "wrong")])
def test_any_finite_number_is_a_reward_and_the_row_cannot_be_altered(value, reason):
    task = problem(value=value)
    assert [ECHO.score(r"\boxed{3}", task) for _ in range(2)] == [Verdict(float(value), reason, "3")] * 2


@pytest.mark.parametrize("value", [None, "1", math.nan, math.inf, [1]])
def test_anything_else_stops_the_run(value):
    with pytest.raises(RewardError, match=r"returned .* on a.csv, row 2"):
        ECHO.score("", problem(value=value))


def test_an_exception_names_the_line_and_the_problem():
    with pytest.raises(RewardError, match=r"KeyError .* examples.py:\d+ on a.csv, row 2"):
        ECHO.score("", problem())


@pytest.mark.parametrize("path", ["my_reward.score", "my_reward:score"])
def test_a_module_in_the_working_directory_is_found(path, monkeypatch):
    monkeypatch.setattr(sys, "path", [each for each in sys.path if each])
    Path("my_reward.py").write_text("def score(response, task):\n    return len(response)\n")
    assert alone(path).score("abc", problem()).reward == 3


@pytest.mark.parametrize("path", ["nowhere.score", "math.nothing", "math.pi", "a b"])
def test_a_path_to_no_function_is_refused(path):
    with pytest.raises(UserError, match=r"module.name"):
        alone(path)
