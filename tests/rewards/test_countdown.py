import operator
import random
from fractions import Fraction
from itertools import permutations

import pytest

from rlvr.config.inputs import PromptConfig
from rlvr.data.problems import Fields, to_entries
from rlvr.data.rows import Row
from rlvr.errors import RewardError
from rlvr.rewards.countdown import CountdownReward
from rlvr.types import Problem

OPERATORS = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.truediv}


def puzzle(nums, target):
    return Problem("", None, {"nums": nums, "target": target}, "puzzles.csv, row 2")


def reason(answer, nums=(2, 3, 4), target=10):
    return CountdownReward().score(f"<answer>{answer}</answer>", puzzle(nums, target)).reason


def test_random_expressions_are_right_for_their_exact_value_alone():
    stream = random.Random(0)
    for _ in range(500):
        nums = [stream.randint(1, 12) for _ in range(stream.randint(2, 5))]
        terms = [(str(number), Fraction(number)) for number in nums]
        while len(terms) > 1:
            (left, a), (right, b) = (terms.pop(stream.randrange(len(terms))) for _ in range(2))
            sign = stream.choice("+-*/" if b else "+-*")
            terms.append((f"({left} {sign} {right})", OPERATORS[sign](a, b)))
        ((text, value),) = terms
        assert reason(text, nums, round(value)) == ("correct" if value.denominator == 1 else "wrong")
        assert reason(text, nums, round(value) + 1) == "wrong"
        assert reason(text, [*nums, nums[0]], round(value)) == "wrong_numbers"


@pytest.mark.parametrize(
    "answer", ["2*3+4", " (3 \u00d7 2)\n+ 4 = 10", "10 = 4+2*3", r"$\left(3 \cdot 4\right) - 2$", "-2 + 3*4"]
)
def test_the_usual_spellings_are_read(answer):
    assert reason(answer) == "correct"


@pytest.mark.parametrize("answer", [r"\( 2*3+4 \)", r"\[ 2*3+4 = 10. \]", "`2*3+4`", "[2*3]+4", "2*3+4 = 10."])
def test_what_wraps_an_answer_is_no_part_of_it(answer):
    assert reason(answer) == "correct"


def test_a_puzzle_is_refused_exactly_if_no_expression_solves_it():
    def values(terms):
        if len(terms) == 1:
            return {abs(terms[0])}
        steps = (
            (op(a, b), *rest) for a, b, *rest in permutations(terms) for s, op in OPERATORS.items() if b or s != "/"
        )
        return {value for step in set(steps) for value in values(step)}

    for nums in ([1, 1, 1], [0, 5], [0, 2, 7], [3, 3, 8, 8], [1, 2, 9, 13]):
        solved = values([*map(Fraction, nums)])
        assert {n for n in range(60) if not CountdownReward().fault(puzzle(nums, n))} == solved & {*range(60)}


def test_one_puzzle_in_two_orders_is_one_problem():
    rows = [Row("row", {"nums": nums, "target": 10}) for nums in ([2, 3, 4], "4, 2, 3", [2, 3, 5])]
    fields = Fields(needs_answer=lambda _: False, templates=PromptConfig("{nums} {target}"))
    first, second, third = (entry.identity for entry in to_entries("file", rows, fields))
    assert first == second != third


def test_arithmetic_is_exact():
    assert reason(r"\frac{8}{3 - \frac{8}{3}}", [3, 3, 8, 8], 24) == "correct"
    assert reason("8/(3-8/3)", [3, 3, 8, 8], 24) == "correct"
    assert reason("5 + 1/100000000000000000", [5, 1, 10**17], 5) == "wrong"
    assert reason("1/(2-2)", [1, 2, 2], 0) == "wrong"


@pytest.mark.parametrize(
    ("answer", "nums", "target"),
    [
        ("10", (2, 3, 4), 10),
        ("2+3+4 = 10", (2, 3, 4), 10),
        ("2*3+4 = 11", (2, 3, 4), 10),
        ("2*3+4 =", (2, 3, 4), 10),
        ("2+3+4 or 2*3+4", (2, 3, 4), 10),
        ("2**3+4", (2, 3, 4), 12),
        (r"2\times*3+4", (2, 3, 4), 12),
        ("7//2", (7, 2), 3),
        ("7%4", (7, 4), 3),
        ("23+4", (2, 3, 4), 27),
        ("2 3+4", (2, 3, 4), 27),
        ("2.5*4", (2, 5, 4), 10),
        ("1e1", (1, 1), 10),
        ("0x2*3+4", (2, 3, 4), 10),
        ("2*3+4+True-True", (2, 3, 4), 10),
        ("\uff12*3+4", (2, 3, 4), 10),
        ("2*3 # 4", (2, 3, 4), 6),
        ("(2, 3, 4)", (2, 3, 4), 4),
        ("[2, 3, 4]", (2, 3, 4), 4),
        ("2[3]+4", (2, 3, 4), 10),
        ("2(3)(4)", (2, 3, 4), 24),
        (r"\frac{2)+(4}{2}", (2, 4, 2), 3),
        ("__import__('os').getpid()", (2, 3), 5),
        ("(" * 400 + "2+3" + ")" * 400, (2, 3), 5),
        ("2+3" + "+0" * 10**5, (2, 3), 5),
    ],
    ids=lambda value: str(value)[:30],
)
def test_nothing_else_earns_the_reward(answer, nums, target):
    assert reason(answer, nums, target) != "correct"


@pytest.mark.parametrize(
    ("response", "expected"),
    [
        (r"<answer>2+3+4</answer> no, \boxed{2*3+4}", "correct"),
        (r"<answer>\boxed{2*3+4}</answer>", "correct"),
        (r"\boxed{2*3+4} <answer>2+3+4</answer>", "wrong"),
        ("<answer>2*3+4</answer> <answer>2+3", "no_answer"),
        ("<think><answer>2*3+4</answer>", "no_answer"),
        ("2*3+4", "no_answer"),
    ],
)
def test_only_the_last_answer_counts(response, expected):
    assert CountdownReward().score(response, puzzle([2, 3, 4], 10)).reason == expected


@pytest.mark.parametrize("nums", ["[2, 3, 4]", "[ 2  3  4]", "2,3,4", "(2, 3, 4)", "2; 3; 4", ["2", "3", 4.0]])
def test_a_cell_may_spell_its_list(nums):
    assert reason("2*3+4", nums, "10.0") == "correct"


@pytest.mark.parametrize(
    ("nums", "target"), [(None, 5), ([2, 3], ""), (23, 5), ([2, 3.5], 5), ([2, 3], 5.5), ([2, -3], 5), ([2, True], 3)]
)
def test_a_bad_puzzle_is_a_fault_of_the_data(nums, target):
    assert CountdownReward().fault(puzzle(nums, target))
    with pytest.raises(RewardError, match="row 2"):
        reason("2+3", nums, target)
