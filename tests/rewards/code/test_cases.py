import json
import math
from contextlib import suppress

import pytest

from rlvr.rewards.code.cases import BadTests, read_cases

VALUES = [
    None,
    True,
    False,
    0,
    1,
    2,
    2.0,
    2.0001,
    -1,
    "",
    "2",
    [],
    [1, 2],
    [2, 1],
    (1, 2),
    {1, 2},
    {"a": (1,)},
    math.inf,
]
CASES = [{"args": [1, "a"], "expected": [1, None]}, {"args": [], "kwargs": {"k": True}, "expected": {"1": 2}}]
LINES = ["assert f(1, 'a') == [1, None]", "assert f(k=True) == {'1': 2}"]


@pytest.mark.parametrize(
    "line",
    [
        "f(1) == 2",
        "-1 == f(1), 'a message'",
        "f((1, 2), k={3}) == (1, 2)",
        "f(1) == {'a': (1,)}",
        "f(1) == True",
        "f(1) is True",
        "f(1) is None",
        "f(1)",
        "not f(1)",
        "set(f(1)) == set((2, 1))",
        "sorted(f(1)) == [1, 2]",
        "len(set(f(1))) == 2",
        "f(1) == float('inf')",
        "math.isclose(f(1), 2, rel_tol=0.001)",
    ],
)
def test_assert_line_passes_exactly_where_python_passes_it(line):
    (case,) = read_cases({"tests": f"assert {line}"}, "hidden")

    def python_passes(value):
        with suppress(AssertionError, TypeError):
            exec(f"assert {line}", {"f": lambda *_, **__: value, "math": math})
            return True
        return False

    assert list(map(case.passes, VALUES)) == list(map(python_passes, VALUES))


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
    ],
)
def test_every_spelling_of_a_suite_reads_the_same(cell):
    cases = read_cases({"Hidden Tests": cell, "entry_point": " f"}, "hidden")
    assert [(each.call, each.expected) for each in cases] == [("f(1, 'a')", [1, None]), ("f(k=True)", {"1": 2})]


def test_json_case_is_compared_as_json():
    first, second = read_cases({"tests": CASES, "function": "f"}, "hidden")
    assert first.passes((1, None)) and second.passes({1: 2}) and not first.passes({1, None})


@pytest.mark.parametrize(
    ("cell", "cause"),
    [
        ("[]", "no hidden tests"),
        ("# none", "there are 0 tests"),
        ("assert f(1) == ", "not valid Python"),
        ('[{"args": [1], "expected": true}', "not valid JSON"),
        ("import os", "not of the form"),
        ("assert f(1) != 2", "not of the form"),
        ("assert math.isclose(f(1), 'a')", "not of the form"),
        ("assert f(open('x')) == 2", "not a literal"),
        ("assert f(1) == g(1)", "not a literal"),
        ("assert f(9**9**9) == 1", "not a literal"),
        ("assert abs(f(1) - 2) == 0", "not a literal"),
        ("assert f(1) == float('nan')", "NaN"),
        ([{"input": "1", "output": "2"}], "is not a test"),
        ([{"args": 1, "expected": 2}], "args as a list"),
        pytest.param(["assert f(1) == 1"] * 1001, "1,001 tests", id="many"),
        pytest.param(f"assert f('{'a' * 2**18}')", "characters", id="long"),
        pytest.param(f"assert f({'[' * 50}{']' * 50})", "nested", id="deep"),
        pytest.param("[" * 10**5, "nested", id="deeper"),
        pytest.param(f"assert f({'-' * 10**5}1)", "nested", id="signs"),
    ],
)
def test_bad_suite_is_refused_with_its_cause(cell, cause):
    with pytest.raises(BadTests, match=cause):
        read_cases({"tests": cell, "entry_point": "f"}, "hidden")
