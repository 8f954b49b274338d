"""Reward functions as a user would write them."""

import numpy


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
