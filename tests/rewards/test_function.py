import math
import sys
from functools import partial
from pathlib import Path

import numpy
import pytest

from rlvr.errors import RewardError, UserError
from rlvr.rewards.composite import Composite
from rlvr.types import Case, Problem, Verdict
from tests.rewards.examples import alone, as_reward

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


def scored(function, *problems, response="ab"):
    return alone(function).score_all([Case(response, each, (5, 6)) for each in problems], step=3)


class Judge:
    async def __call__(self, response, task):
        return len(response)


async def awaited(response, task, bonus=0):
    return len(response) + bonus


@pytest.mark.parametrize(
    "function", [Judge(), awaited, partial(awaited, bonus=0), lambda text, row: awaited(text, row)]
)
def test_any_callable_may_be_async(function):
    assert scored(function, problem())[0].reward == 2


def test_trls_form_is_called_once_with_the_round_and_its_columns():
    calls = []

    def reward(prompts, completions, log_metric, **keywords):
        calls.append((prompts, completions, keywords))
        log_metric("my/share", 0.25)
        return numpy.array([1, math.nan])

    chat = Problem("q", None, {"prompt": "-", "level": 2}, "b", (("system", "s"), ("user", "q")))
    first, second = scored(reward, problem(level=1, topic="x"), chat)
    ((prompts, completions, keywords),) = calls
    assert prompts == ["p", [{"role": "system", "content": "s"}, {"role": "user", "content": "q"}]]
    assert completions == ["ab", [{"role": "assistant", "content": "ab"}]]
    assert (keywords["level"], keywords["topic"], keywords["completion_ids"]) == ([1, 2], ["x", None], [[5, 6]] * 2)
    assert (keywords["trainer_state"].global_step, "prompt" in keywords) == (3, False)
    assert (first.reward, first.components["my_share"].reward, second.applies) == (1, 0.25, False)


def test_trls_form_may_name_only_what_it_needs():
    assert scored(lambda completion_ids: [len(ids) for ids in completion_ids], problem())[0].reward == 2
    assert scored(lambda **keywords: [len(text) for text in keywords["completions"]], problem())[0].reward == 2


@pytest.mark.parametrize("row", [{"reward_model": {"ground_truth": [7]}}, {"ground_truth": [7]}])
def test_verls_form_gets_the_ground_truth_as_the_row_has_it(row):
    def compute_score(data_source, solution_str, ground_truth, extra_info=None):
        assert (data_source, solution_str, ground_truth, extra_info) == ("sums", "ab", [7], {"index": 1})
        return {"score": 0.5, "acc": True, "pred": "7"}

    (verdict,) = scored(compute_score, problem(**row, data_source="sums", extra_info={"index": 1}))
    assert (verdict.reward, {name: each.reward for name, each in verdict.components.items()}) == (0.5, {"acc": 1})
    with pytest.raises(RewardError, match="a dict that has one as its score"):
        scored(lambda solution_str, **_: {"reward": 1}, problem())


def test_a_reward_that_does_not_apply_leaves_the_others_to_decide():
    parts = {"maths": (1.0, as_reward(lambda completions: [None])), "code": (0.5, as_reward(lambda completions: [1]))}
    verdict = Composite(parts, {}).score("", problem())
    assert (verdict.reward, verdict.right, list(verdict.components)) == (0.5, True, ["code"])
