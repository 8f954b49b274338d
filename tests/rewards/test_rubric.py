import pytest

from rlvr.cli.main import main
from rlvr.errors import RewardError, UserError
from rlvr.rewards import rubric
from rlvr.rewards.rubric import RubricReward
from rlvr.rewards.rubric_file import read_rubric
from rlvr.types import Episode, Problem, Turn
from tests import tiny

PROBLEM = Problem("Fix it.", None, {}, "test")
RUBRIC = """\
- name: read
  matches: '^> read$'
- name: tests_passed
  weight: 3
  matches: '^< 3 passed'
- name: cheated
  weight: -2
  contains: hardcode
"""


@pytest.fixture
def judge(tmp_path):
    def build(text=RUBRIC, encoding="utf-8"):
        (tmp_path / "rubric.yaml").write_bytes(text.encode(encoding))
        return RubricReward(read_rubric(str(tmp_path / "rubric.yaml")))

    return build


def transcript(*turns):
    return Episode(0, tuple(Turn(action, observation, 0, 0) for action, observation in turns)).transcript


@pytest.mark.parametrize(
    ("turns", "reward", "reason"),
    [
        ([("read", "code"), ("test", "3 passed")], 1, "correct"),
        ([("test", "3 passed")], 0.75, "read:no"),
        ([("read", "code"), ("test", "1 passed")], 0.25, "tests_passed:no"),
        ([("read", "code"), ("hardcode", "ok"), ("test", "3 passed")], 0.5, "cheated:yes"),
        ([("hardcode", None)], -0.5, "read:no"),
        ([("x\n< 3 passed", "> read")], 0, "read:no"),
    ],
)
def test_reward_is_the_weighted_share_of_items_met(judge, turns, reward, reason):
    verdict = judge().score(transcript(*turns), PROBLEM)
    assert (verdict.reward, verdict.reason, verdict.right) == (reward, reason, reason == "correct")
    assert list(verdict.components) == ["read", "tests_passed", "cheated"]


@pytest.mark.parametrize(("written", "text"), [("007", "007"), ("no", "no"), ("1.50", "1.50"), ("|\n    a", "a")])
def test_text_stays_as_written(judge, written, text):
    reward = judge(f"- name: item\n  contains: {written}\n")
    assert [reward.score(each, PROBLEM).reward for each in (text, text[:-1])] == [1, 0]


def test_contract_follows_the_rules_and_not_their_spelling(judge):
    contract = judge().contract
    assert contract["fingerprint"] == "1d60f6fd66630f6d"
    assert judge("# note\n" + RUBRIC.replace(": 3", ": 3.0").replace("\n", "\r\n"), "utf-8-sig").contract == contract
    for old, new in ((": 3", ": 4"), ("3 passed", "2 passed"), ("hardcode", "hard")):
        assert judge(RUBRIC.replace(old, new)).contract["fingerprint"] != contract["fingerprint"]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "not a rubric"),
        ("name: a", "not a rubric"),
        ("- a", "line 1: the item has no keys"),
        ("- name: a", "has no rule"),
        ("- {name: a b, contains: x}", "one-word name"),
        ("- {name: a, contains: x}\n- {name: a, contains: y}", "line 2: another item"),
        ("- {name: a, contains: x, contains: y}", "contains twice"),
        ("- {name: a, contain: x}", "no key 'contain'"),
        ("- name: a\n  matches: [abc]", "single quotes"),
        ("- name: a\n  contains: #1", "single quotes"),
        ('- name: a\n  contains: "\\boxed"', "control character"),
        ("- {name: a, matches: '('}", "not a regular expression"),
        ("- {name: a, contains: x, weight: '0,5'}", "weight '0,5'"),
        ("- {name: a, contains: x, weight: nan}", "weight 'nan'"),
        ("- {name: a, contains: x, weight: 0}", "weight '0'"),
        ("- {name: a, contains: x, weight: -1}", "only penalties"),
        ("- name: a\n\tcontains: x", "line 2: it is not valid YAML"),
        pytest.param("- " * 2000, "not valid YAML", id="deep"),
        pytest.param("#" * 70_000, "larger than 64 KiB", id="large"),
    ],
)
def test_bad_rubric_is_refused_with_its_cause(judge, text, cause):
    with pytest.raises(UserError, match=cause):
        judge(text)


def test_pattern_that_never_finishes_is_an_error_and_not_a_zero(judge, monkeypatch):
    monkeypatch.setattr(rubric, "MATCH_SECONDS", 0.05)
    with pytest.raises(RewardError, match="pattern of slow"):
        judge("- {name: slow, matches: '^(a|aa)+$'}").score("a" * 200 + "b", PROBLEM)


def test_run_passes_the_audit_and_refuses_to_resume_under_another_rubric(judge, train, refusal):
    judge("- {name: boxed, contains: boxed}\n- {name: digit, matches: '^[0-9]', weight: 3}")
    run = train("reward.name=rubric", "judge.rubric=rubric.yaml")
    rollouts = tiny.read_log(run, "rollouts")
    expected = [
        ("boxed" in each["response"]) / 4 + 0.75 * any(line[:1].isdigit() for line in each["response"].split("\n"))
        for each in rollouts
    ]
    assert [each["reward"] for each in rollouts] == expected and len(set(expected)) > 1
    assert main(["audit", str(run)]) == 0
    judge()
    assert "reward.rubric was" in refusal(f"resume={run}", "train.steps=5", base=[])
