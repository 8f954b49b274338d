import pytest

from rlvr import verify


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
        ("4", "4", False),
        ("4.5", "4.5", False),
        (r"\sqrt8", r"2\sqrt2", False),
        ("(1+1,2)", "(2,2)", False),
    ],
)
def test_a_calculation_paid_for_a_plain_number_is_marked(answer, reference, unevaluated):
    verdict = verify(rf"\boxed{{{answer}}}", reference)
    assert (verdict.reward, verdict.unevaluated) == (1, unevaluated)
