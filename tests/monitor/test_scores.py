import random

import pytest

from rlvr.monitor.scores import breakdown, comparison, majority_vote, pass_rates
from rlvr.rewards.boxed import BoxedReward
from rlvr.types import Completion, Group, Problem, Prompt, Rollout
from tests.monitor import groups as outcomes

REWARD = BoxedReward()


def group(*answers):
    """Against the reference 2; None boxes nothing."""
    problem, completion = Problem("", "2", {}, "test"), Completion((0,), (0.0,), (0.0,), False)
    responses = ["2" if each is None else rf"\boxed{{{each}}}" for each in answers]
    return Group(Prompt(problem, (1,)), tuple(Rollout(completion, x, REWARD.score(x, problem)) for x in responses))


@pytest.mark.parametrize(
    ("answers", "expected"),
    [
        (["2", "2.0", r"\frac42", "3", "3"], 1),
        (["2", "2", "0.5", "1/2", r"\frac12"], 0),
        (["2", "3", "4", "5"], 0.25),
        (["2", None, None], 1),
        ([None, None], 0),
        (["2", "what?(", "what?("], 0),
    ],
)
def test_the_majority_is_counted_by_value_and_a_tie_by_lot(answers, expected):
    assert majority_vote(group(*answers), REWARD.same_answer) == expected


def test_pass_rates_are_given_at_powers_of_two_and_at_all_samples():
    groups = [group("2", *"33333"), group(*"333333")]
    assert pass_rates(groups, ()) == pytest.approx({"1": 1 / 12, "2": 1 / 6, "4": 1 / 3, "6": 1 / 2})
    assert pass_rates(groups, (3,)) == {"3": 0.25}


def test_a_breakdown_orders_numbers_by_value():
    table = breakdown([group("2"), group("3"), group("2")], ["10", "9", "9"])
    assert [(label, each["accuracy"], each["problems"]) for label, each in table.items()] == [
        ("9", 0.5, 2),
        ("10", 1, 1),
    ]


def test_the_gain_is_split_by_whether_both_models_boxed():
    pairs = [(None, "2")] * 4 + [("2", None), (None, "3"), ("3", "2"), ("3", "2"), ("2", "3"), ("2", "2")]
    result = comparison([group(old) for old, _ in pairs], [group(new) for _, new in pairs], boxed=True)
    assert (result["better"], result["worse"]) == (6, 2)
    assert [result[key] for key in ("gain", "learned_to_box", "got_more_right")] == pytest.approx([0.4, 0.3, 0.1])
    assert result["gain_low"] < 0.4 < result["gain_high"]


def test_boxing_more_at_the_same_skill_is_all_format_and_the_reverse():
    more_boxes = comparison([group("2", "3", None, None)], [group("2", "3", "2", "3")], boxed=True)
    more_right = comparison([group("3", "3", None, None)], [group("2", "3", None, None)], boxed=True)
    assert (more_boxes["learned_to_box"], more_boxes["got_more_right"]) == (0.25, 0)
    assert (more_right["learned_to_box"], more_right["got_more_right"]) == (0, 0.25)


def test_swapping_the_models_negates_every_part():
    draw = random.Random(0)
    old, new = ([group(*draw.choices(["2", "3", None], k=4)) for _ in range(30)] for _ in range(2))
    forward, back = comparison(old, new, True), comparison(new, old, True)
    for key in ("gain", "learned_to_box", "got_more_right"):
        assert forward[key] == pytest.approx(-back[key])
    assert forward["gain_low"] == pytest.approx(-back["gain_high"])


def test_pass_rates_count_only_the_samples_that_were_scored():
    groups = [outcomes.group(1, 0, None, None), outcomes.group(1, None, None, None), outcomes.group(*[None] * 4)]
    assert pass_rates(groups, ()) == {"1": 0.75, "2": 1.0}


def test_a_breakdown_leaves_out_a_value_that_nothing_was_scored_for():
    table = breakdown([outcomes.group(None, None), outcomes.group(1, None)], ["code", "maths"])
    assert {label: own["accuracy"] for label, own in table.items()} == {"maths": 1}


def test_a_comparison_is_of_shares_on_the_problems_scored_for_both_models():
    before = [outcomes.group(1, 1), outcomes.group(1, 1), outcomes.group(0, 1)]
    after = [outcomes.group(1, None), outcomes.group(None, None), outcomes.group(None, 1)]
    result = comparison(before, after, boxed=False)
    assert (result["gain"], result["better"], result["worse"]) == (0.25, 1, 0)
