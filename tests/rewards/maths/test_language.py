import pytest

from rlvr import verify
from rlvr.rewards.maths.limits import MAX_CHARACTERS, MAX_DEPTH
from tests.rewards.costly import COSTLY
from tests.rewards.golden import GOLDEN


def reason(answer, reference):
    return verify(rf"\boxed{{{answer}}}", reference).reason


@pytest.mark.parametrize("kind", GOLDEN)
def test_version_1_keeps_its_golden_verdicts(kind):
    """If this fails, undo the change or make it a new version. Runs have stored these rules."""
    for response, reference, wanted in GOLDEN[kind]:
        assert verify(response, reference, version=1).reason == wanted, (response, reference)


def test_costly_input_earns_nothing():
    assert {name for name, case in COSTLY.items() if verify(*case).reward != 0} == set()


def test_the_limits_are_exact():
    assert [reason("1." + "0" * (MAX_CHARACTERS - spare), "1") for spare in (2, 1)] == ["correct", "unsupported"]
    nested = ("(" * depth + "1" + ")" * depth for depth in (MAX_DEPTH, MAX_DEPTH + 1))
    assert [reason(each, "1") for each in nested] == ["correct", "unsupported"]


@pytest.mark.parametrize(
    ("answer", "reference", "unevaluated"),
    [
        (r"\binom94", "126", True),
        ("x=2+2", "x=4", True),
        (r"\frac84", "2", True),
        (r"\frac{2}{1}", "2", True),
        (r"\frac24", r"\frac12", True),
        (r"\frac{1.5}{2}", "0.75", True),
        (r"2\cdot3^2", "18", True),
        (r"-\sqrt4", "-2", True),
        (r"\{1+1\}", "2", True),
        ("2+2=4", "4", False),
        ("1+3=2+2=4", "4", False),
        ("-1/2", "-0.5", False),
        (r"2\times10^3", "2000", False),
        ("4.0", "4", False),
        ("04", "4", False),
        (r"\sqrt8", r"2\sqrt2", False),
        ("(1+1,2)", "(2,2)", False),
    ],
)
def test_a_calculation_paid_for_a_plain_number_is_marked(answer, reference, unevaluated):
    verdict = verify(rf"\boxed{{{answer}}}", reference)
    assert (verdict.reward, verdict.unevaluated) == (1, unevaluated)
