from decimal import Decimal

import numpy
import pytest

from rlvr import boxed_reward, verify
from rlvr.errors import UserError


@pytest.mark.parametrize(
    "reference",
    [27, 27.0, Decimal("27.00"), numpy.int64(27), [27], "$27$", "9 * 3\n#### 27", r"So it is $\boxed{27}$, not 28."],
)
def test_a_reference_may_be_a_number_or_a_worked_solution(reference):
    assert [verify(rf"\boxed{{{n}}}", reference).reward for n in (27, 28)] == [1, 0]


def test_a_float_is_the_decimal_that_it_prints_as():
    assert verify(r"\boxed{10^{-7}}", 1e-7).reward == verify(r"\boxed{1/10}", 0.1).reward == 1


@pytest.mark.parametrize("reference", [None, "", " ", float("nan"), [3, 4], {"a": 4}, b"4", r"\frac10", r"\approx 4"])
@pytest.mark.parametrize(("response", "extracted"), [(r"\boxed{4}", "4"), ("no box", None)])
def test_a_reference_outside_the_contract_has_no_reward(reference, response, extracted):
    verdict = verify(response, reference)
    assert (verdict.reward, verdict.reason, verdict.extracted) == (None, "bad_reference", extracted)
    assert verdict.objection.startswith("the answer")


def test_a_response_that_is_not_text_is_the_callers_fault():
    with pytest.raises(TypeError, match="NoneType"):
        verify(None, "4")


def test_the_reward_function_takes_what_trl_passes():
    chats = [
        [{"role": "assistant", "content": r"\boxed{3}"}, {"role": "assistant", "content": r"\boxed{4}"}],
        [{"role": "assistant", "content": None}, {"role": "tool", "content": r"\boxed{4}"}],
        [{"role": "assistant", "content": [{"type": "text", "text": r"\boxed{4}"}]}],
    ]
    rewards = boxed_reward(
        prompts=[""] * 6,
        completions=[r"\boxed{4}", r"\boxed{5}", r"\boxed{4}", *chats],
        completion_ids=[[]] * 6,
        trainer_state=None,
        solution=["5"] * 6,
        answer=["4", "4", r"\frac10", 4, 4, 4],
    )
    assert rewards == [1, 0, None, 1, 0, 1]


def test_a_data_set_without_answers_is_refused():
    with pytest.raises(UserError, match="no column called reference or answer"):
        boxed_reward(completions=["a"], prompts=["b"])
