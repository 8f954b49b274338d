"""Reward functions as a user would write them."""

import numpy

from rlvr.rewards.composite import Composite
from rlvr.rewards.function import function_reward
from rlvr.user_code import find_function


def as_reward(function):
    """As a run would hold it, from a function or its import path."""
    given = {} if isinstance(function, str) else {"object:mine": function}
    return function_reward(find_function("reward.function", next(iter(given), function), given))


def alone(function, **options):
    return Composite({"mine": (1.0, as_reward(function))}, {}, **options)


def always_wrong(response, task):
    return 0


def always_right(response, task):
    return numpy.True_


def always_middling(response, task):
    return 0.35


def starts_with_a_digit(response, task):
    return response[:1].isdigit()


def fails_on_the_third_problem(response, task):
    return 1 / (task["answer"] - 2) > 0 or len(response) % 2


def returns_the_row(response, task):
    return task.pop("value")


def starts_otherwise(response, task):
    return not response[:1].isdigit()
