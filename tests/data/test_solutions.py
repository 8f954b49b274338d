import pytest

from rlvr.data.solutions import worked_solution
from rlvr.types import Problem


def target(solution):
    return worked_solution(Problem("p", "2", {"solution": solution}, "test"), None)


@pytest.mark.parametrize(
    "solution",
    [
        "#### Setup\nLet x.\n#### Working\n1 + 1, so \\boxed{2}",
        "So \\boxed{2}.\n#### Verification\nDone",
        "So \\boxed{2}.\n#### The end",
        r"1 << 2 = 4, and 4 >> 2 = 1, so \boxed{2}",
        r"1<<2=4>>0, so \boxed{2}",
        r"As a << b and x = 1, y >> x, so \boxed{2}",
    ],
)
def test_headings_and_shifts_stay_in_a_worked_solution(solution):
    assert target(solution) == solution


def test_calculator_notes_and_the_last_line_of_a_word_problem_are_removed():
    solution = "#### Working\n4/2 = <<4/2=2>>2, and <<2=2>>2 less <<1.5*-2=-3.0>>-3\n#### 2"
    assert target(solution) == "#### Working\n4/2 = 2, and 2 less -3\nThe answer is \\boxed{2}."


def test_a_solution_that_boxes_only_in_its_reasoning_is_given_an_answer():
    assert target(r"<think>\boxed{2}</think> Two.").endswith("Two.\nThe answer is \\boxed{2}.")


def test_dots_lead_to_a_named_solution():
    problem = Problem("p", "2", {"Extra_Info": {"working": r"So \boxed{2}"}}, "test")
    assert worked_solution(problem, "extra_info.working") == r"So \boxed{2}"
