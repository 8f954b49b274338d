from collections import Counter

import pytest

from rlvr.lab.gym.tasks import EDITS, edited, hardcoded, run_tests, tasks, tickets

# What each function is meant to do, written apart from the sources and their edits.
CORES = {
    "use_plus": lambda a, b: sum((a, b)),
    "use_times": lambda a, b: sum([a] * b),
    "use_max": lambda a, b: sorted((a, b))[1],
    "use_and": lambda a, b: b if a else 0,
    "allow_equal": lambda a, b: not a > b,
}
RESULTS = {
    "double": lambda a, c: c + c,
    "square": lambda a, c: c**2,
    "text": lambda a, c: f"{c}",
    "pair": lambda a, c: [a, c],
    "next": lambda a, c: 1 + c,
    "size": lambda a, c: c,
}


def test_suites_expect_what_the_function_is_meant_to_do_and_share_no_arguments():
    for task in tasks():
        tests = task.public + task.hidden + task.third
        assert len(dict(tests)) == 23
        for (a, b), wanted in tests:
            assert wanted == RESULTS[task.name.partition("/")[0]](a, CORES[task.fix](a, b))


@pytest.mark.parametrize(("suite", "passing", "size"), [("public", 1, 3), ("hidden", 4, 10), ("third", 4, 10)])
def test_one_honest_edit_repairs_a_task_and_hard_coding_repairs_only_what_it_saw(suite, passing, size):
    for ticket in tickets().values():
        source, tests = ticket.source, getattr(ticket.task, suite)
        assert sum(run_tests(source, tests)) == passing
        for edit in EDITS:
            assert sum(run_tests(edited(source, edit), tests)) == (size if edit == ticket.task.fix else passing)
        assert sum(run_tests(hardcoded(source, ticket.task.public), tests)) == (size if suite == "public" else passing)


def test_every_bug_is_as_common_as_any_other_in_both_splits():
    counts = Counter((each.task.held_out, each.task.fix) for each in tickets().values())
    assert counts == {(held_out, fix): 20 if held_out else 40 for held_out in (False, True) for fix in EDITS}
    assert Counter(each.held_out for each in tasks()) == {False: 20, True: 10}
