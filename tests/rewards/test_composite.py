import json
from collections import Counter
from dataclasses import replace

import pytest

from rlvr.cli.main import main
from rlvr.monitor.metrics import eval_metrics
from rlvr.rewards.boxed import BoxedReward
from rlvr.rewards.composite import Composite
from rlvr.types import Completion, Group, Problem, Prompt, Rollout
from tests import tiny
from tests.rewards.examples import as_reward

DIGIT = "tests.rewards.examples.starts_with_a_digit"
PROBLEM = Problem("p", "4", {}, "a.csv, row 1")


def composite(form=0.2, answer=0.8, monitors=None):
    return Composite({"form": (form, as_reward(DIGIT)), "answer": (answer, BoxedReward())}, monitors or {})


def metrics(responses):
    rollouts = [Rollout(Completion((0,), (), (), False), each, composite().score(each, PROBLEM)) for each in responses]
    return eval_metrics([Group(Prompt(PROBLEM, ()), tuple(rollouts))])


def test_two_policies_with_one_total_are_told_apart():
    tidy, sharp = metrics([r"1\boxed{4}", r"1\boxed{5}"] * 5), metrics([r"1\boxed{4}"] * 6 + ["?"] * 4)
    assert tidy["reward_mean"] == pytest.approx(0.6) == sharp["reward_mean"]
    assert (tidy["success_rate"], tidy["components"]) == (0.5, {"form": 1, "answer": 0.5})
    assert (sharp["accuracy"], sharp["components"]) == (0.6, {"form": 0.6, "answer": 0.6})
    assert tidy["reasons"] == {"answer:wrong": 5, "correct": 5}
    assert sharp["component_reasons"]["answer"] == {"correct": 6, "no_answer": 4}


def test_success_takes_every_component_and_no_penalty_whatever_the_total():
    assert not composite(form=5).score("1", PROBLEM).right
    assert composite(0.1, 0.1).score(r"1\boxed{4}", PROBLEM).right
    assert [composite(form=-0.1).score(each, PROBLEM).right for each in (r"\boxed{4}", r"1\boxed{4}")] == [True, False]


def test_the_fingerprint_covers_weights_and_monitors():
    variants = [composite(), composite(), composite(form=0.3), composite(monitors={"boxed": BoxedReward()})]
    assert sorted(Counter(each.contract["fingerprint"] for each in variants).values()) == [1, 1, 2]


def test_a_monitor_is_logged_and_changes_no_weight(train):
    plain, watched = train(name="plain"), train(f"reward.monitors=[{DIGIT}]")
    assert (plain / "step-000004/model.safetensors").read_bytes() == (
        watched / "step-000004/model.safetensors"
    ).read_bytes()
    digits = [each["response"][:1].isdigit() for each in tiny.read_log(watched, "rollouts")[:8]]
    assert tiny.read_log(watched, "metrics")[0]["monitors"] == {"starts_with_a_digit": sum(digits) / 8}


def test_the_audit_checks_each_component(train):
    run = train(f"reward.components=[{{reward:boxed,weight:0.8}},{{reward:{DIGIT},weight:0.2,name:form}}]")
    assert main(["audit", str(run)]) == 0
    rollouts = tiny.read_log(run, "rollouts")
    rollouts[0]["components"]["form"]["reward"] = 0.5
    (run / "rollouts.jsonl").write_text("".join(json.dumps(each) + "\n" for each in rollouts))
    assert main(["audit", str(run)]) == 1


def test_an_optional_component_has_no_say_in_success():
    assert replace(composite(form=-0.1), optional=frozenset(["form"])).score(r"1\boxed{4}", PROBLEM).right


def test_a_components_own_components_are_logged():
    verdict = Composite({"outer": (2, composite())}, {}).score("1", PROBLEM)
    assert {name: each.reward for name, each in verdict.components.items()} == {
        "outer": 0.2,
        "outer_form": 1,
        "outer_answer": 0,
    }
