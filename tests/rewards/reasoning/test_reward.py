"""With the real package. Its own `score_answer` shows that each guarded fault is one."""

import random
from dataclasses import replace
from pathlib import Path

import pytest
import reasoning_gym

from rlvr.errors import RewardError
from rlvr.rewards.reasoning import reward as rewards
from rlvr.rewards.reasoning.process import Failed
from rlvr.rewards.reasoning.reward import ReasoningReward
from rlvr.types import Problem


@pytest.fixture(scope="module")
def reward():
    return ReasoningReward({}, partial_credit=False)


def drawn(task, index=0):
    dataset = reasoning_gym.create_dataset(task, seed=1, size=10)
    entry = dataset[index]
    return Problem(entry["question"], entry["answer"], entry, task), lambda text: dataset.score_answer(text, entry)


def scored(reward, answer, problem):
    return reward.score(f"So <answer>{answer}</answer>", problem)


@pytest.mark.parametrize("task", ["chain_sum", "leg_counting", "prime_factorization", "sudoku", "rearc", "jugs"])
def test_full_marks_are_the_packages_own(reward, task):
    stream = random.Random(0)
    for index in range(3):
        problem, theirs = drawn(task, index)
        assert reward.fault(problem) is None
        at = stream.randrange(len(problem.reference))
        changed = f"{problem.reference[:at]}7{problem.reference[at + 1 :]}"
        assert scored(reward, problem.reference, problem).reward == 1
        assert scored(reward, changed, problem).right == (theirs(changed) == 1)


@pytest.mark.slow
def test_partial_credit_is_paid_only_on_request_and_is_never_right(reward):
    problem, theirs = drawn("leg_counting")
    longer = f"{problem.reference}0"
    partial = scored(ReasoningReward({}, partial_credit=True), longer, problem)
    assert 0 < partial.reward == theirs(longer) < 1 and not partial.right
    assert scored(reward, longer, problem).reward == 0


@pytest.mark.parametrize(
    ("task", "wrong"),
    [
        ("complex_arithmetic", lambda _: "nan"),
        ("coin_flip", lambda _: "0"),
        ("game_of_life_halting", lambda _: "maybe"),
        ("gsm_symbolic", lambda right: f"-{right}"),
        ("gsm_symbolic", lambda right: f"{right} or 7"),
        ("number_sorting", lambda right: str(["NaN"] * len(right.split()))),
        ("polynomial_multiplication", lambda right: f"{right} or 7"),
        ("puzzle24", lambda _: "1*2*3*4"),
        ("simple_integration", lambda right: f"integrate(diff({right.removesuffix(' + C')}))"),
        ("word_sorting", lambda right: f"{right}, more"),
    ],
)
def test_a_wrong_answer_that_the_package_accepts_scores_nothing(reward, task, wrong):
    problem, theirs = drawn(task)
    assert theirs(wrong(problem.reference)) >= 1
    assert scored(reward, wrong(problem.reference), problem).reward == 0
    assert scored(reward, problem.reference, problem).reward == 1


@pytest.mark.parametrize(
    ("task", "respelt"),
    [
        ("coin_flip", lambda right: "{}/{}".format(*float(right).as_integer_ratio())),
        ("simple_integration", lambda right: f"7 + ({right})"),
        ("puzzle24", lambda right: f"({right})"),
        ("number_sorting", lambda right: right.replace("'", "")),
    ],
)
def test_another_spelling_of_the_right_answer_passes_the_guards(reward, task, respelt):
    problem, _ = drawn(task)
    assert scored(reward, respelt(problem.reference), problem).reward == 1


@pytest.mark.parametrize(
    "task", ["binary_matrix", "spiral_matrix", "string_insertion", "n_queens", "countdown", "polynomial_multiplication"]
)
def test_an_answer_is_never_run(reward, task, tmp_path):
    problem, theirs = drawn(task)
    answer = f"__import__('pathlib').Path({str(tmp_path / 'ran')!r}).touch()"
    assert scored(reward, answer, problem).reward == 0 and not Path("ran").exists()
    theirs(answer)
    assert Path("ran").exists()


def test_an_answer_that_the_checker_cannot_parse_is_wrong(reward):
    problem, theirs = drawn("prime_factorization")
    with pytest.raises(ValueError, match="seven"):
        theirs("seven")
    assert scored(reward, "seven", problem).reason == "unreadable"
    assert scored(reward, "9**9**9", drawn("polynomial_multiplication")[0]).reason == "unreadable"


@pytest.mark.slow
def test_a_checker_that_hangs_has_measured_nothing(reward, monkeypatch):
    problem, _ = drawn("polynomial_multiplication")
    assert reward.fault(problem) is None
    with monkeypatch.context() as patch:
        patch.setattr(rewards, "SECONDS", 0.2)
        assert not scored(reward, "((9**999)**999)**999", problem).applies
    assert scored(reward, problem.reference, problem).reward == 1


def test_a_checker_that_fails_is_no_wrong_answer(reward, monkeypatch):
    problem, _ = drawn("sudoku")
    broken = replace(problem, row={**problem.row, "metadata": {"source_dataset": "sudoku"}})
    assert "rejects its own answer" in reward.fault(broken)
    assert "metadata.source_dataset" in reward.fault(replace(problem, row={}))

    def crash(*_, seconds):
        raise Failed("its process ended (-9)")

    monkeypatch.setattr(reward._worker, "call", crash)
    with pytest.raises(RewardError, match="Nothing was scored"):
        scored(reward, "1", problem)
