import pytest

from rlvr import verify
from rlvr.rewards.math.limits import MAX_CHARACTERS, MAX_DEPTH
from tests.rewards.costly import COSTLY
from tests.rewards.golden import GOLDEN, GOLDEN_2


def reason(answer, reference):
    return verify(rf"\boxed{{{answer}}}", reference).reason


@pytest.mark.parametrize("kind", GOLDEN)
def test_version_1_keeps_its_golden_verdicts(kind):
    """If this fails, undo the change or make it a new version. Runs have stored these rules."""
    for response, reference, wanted in GOLDEN[kind]:
        assert verify(response, reference, version=1).reason == wanted, (response, reference)


def test_version_2_keeps_those_verdicts_but_where_a_reference_has_two_readings():
    changed = {
        (response, reference, found)
        for cases in GOLDEN.values()
        for response, reference, wanted in cases
        if (found := verify(response, reference).reason) != wanted
    }
    assert changed == {
        (r"\boxed{ba}", "ab", "wrong"),
        (r"\boxed{zyx}", "xyz", "wrong"),
        (r"\boxed{mg}", "gm", "wrong"),
        (r"\boxed{-2}", r"\log_6\left(\frac1{36}\right)=-2", "wrong"),
        (r"\boxed{1/2\%}", "0.5", "wrong"),
        (r"\boxed{x^1/2}", r"\sqrt x", "unsupported"),
        (r"\boxed{e^2x}", "e^{2x}", "unsupported"),
        (r"\boxed{~4}", "5", "unsupported"),
    }


@pytest.mark.parametrize("kind", GOLDEN_2)
def test_version_2_keeps_its_golden_verdicts(kind):
    for response, reference, wanted in GOLDEN_2[kind]:
        assert verify(response, reference).reason == wanted, (response, reference)


def test_costly_input_earns_nothing():
    assert {name for name, case in COSTLY.items() if verify(*case).reward != 0} == set()


def test_the_limits_are_exact():
    assert [reason("1." + "0" * (MAX_CHARACTERS - spare), "1") for spare in (2, 1)] == ["correct", "unsupported"]
    nested = ("(" * depth + "1" + ")" * depth for depth in (MAX_DEPTH, MAX_DEPTH + 1))
    assert [reason(each, "1") for each in nested] == ["correct", "unsupported"]
