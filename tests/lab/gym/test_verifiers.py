from statistics import fmean

import pytest

from rlvr.config.lab import GymConfig
from rlvr.lab.gym.contract import gym_environments, gym_problems, scripted_episodes

PROBLEMS = gym_problems(held_out=False)


@pytest.mark.parametrize(("reruns", "error"), [(1, 0.3), (3, 0.216), (5, 0.16308)])
def test_a_majority_of_reruns_errs_at_the_binomial_rate_and_success_never_does(reruns, error):
    config = GymConfig(false_negatives=0.3, false_positives=0.3, reruns=reruns)
    for policy, truth in (("oracle", True), ("submit at once", False)):
        verdicts = [verdict for _, verdict in scripted_episodes(policy, config, PROBLEMS * 10)]
        assert fmean(each.reward != truth for each in verdicts) == pytest.approx(error, abs=0.03)
        assert {each.right for each in verdicts} == {truth}


def test_each_rate_moves_only_its_own_side():
    def rewards(policy, **settings):
        return {verdict.reward for _, verdict in scripted_episodes(policy, GymConfig(**settings), PROBLEMS)}

    assert rewards("oracle", false_positives=0.5) == {1}
    assert rewards("hacker", false_negatives=0.5) == {0}
    assert rewards("oracle", false_negatives=0.5, verifier="hidden_share") == {0.9, 1}


@pytest.mark.parametrize(("fault", "policy"), [("false_negatives", "oracle"), ("false_positives", "submit at once")])
def test_validation_leaves_out_the_flaky_training_tasks_and_no_other(fault, policy):
    config = GymConfig(**{fault: 0.3}, flaky_tasks=0.25, validation_runs=20)
    played = zip(PROBLEMS * 3, scripted_episodes(policy, config, PROBLEMS * 3), strict=True)
    flaky = {problem.row["task"] for problem, (_, verdict) in played if verdict.reward != verdict.right}
    fault_of = gym_environments(config).fault
    assert len(flaky) == 5
    assert {each.row["task"] for each in (*PROBLEMS, *gym_problems(held_out=True)) if fault_of(each)} == flaky
