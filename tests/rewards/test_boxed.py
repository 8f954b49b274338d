import json
import os
import random
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal
from pathlib import Path

import pytest

from rlvr.config.presets import with_presets
from rlvr.configure import configure
from rlvr.errors import RewardError, UserError
from rlvr.rewards.boxed import BoxedReward, fingerprint
from rlvr.rewards.loading import open_reward
from rlvr.rewards.rulings import ORDER_RULINGS, RULINGS, VERSION_2_RULINGS
from rlvr.types import Problem, Verdict
from tests.rewards.golden import GOLDEN, GOLDEN_2

# Model-labelled cases.
CASES = [json.loads(line) for line in (Path(__file__).parent / "boxed-cases.jsonl").read_bytes().splitlines()]


def score(response, reference, in_reasoning=False, **rules):
    return BoxedReward(**rules).score(response, Problem("", reference, {}, "test", in_reasoning=in_reasoning))


@pytest.mark.parametrize(
    ("response", "verdict"),
    [
        (r"so \boxed{7}", Verdict(1, "correct", "7")),
        (r"\boxed{5} no, \boxed{7}", Verdict(1, "correct", "7")),
        (r"n = 3, \boxed{\boxed{7}}", Verdict(1, "correct", "7")),
        (r"\boxed{7.} \boxedx", Verdict(1, "correct", "7.")),
        (r"\boxed{7} no, \boxed{5}", Verdict(0, "wrong", "5")),
        ("it is 7", Verdict(0, "no_answer", None)),
        (r"\boxed{7", Verdict(0, "no_answer", None)),
        (r"\boxed{7\}", Verdict(0, "no_answer", None)),
        (r"\boxed{7} \boxed{7", Verdict(0, "no_answer", None)),
        (r"\boxed{7} \boxed 5", Verdict(0, "no_answer", None)),
        (r"\boxed{7} \boxed{ }", Verdict(0, "no_answer", None)),
        (r"\fbox{7}", Verdict(0, "no_answer", None)),
        (r"\boxed{unsupported(...)}", Verdict(0, "unsupported", "unsupported(...)")),
    ],
)
def test_only_the_last_box_counts(response, verdict):
    assert score(response, "7") == verdict


def test_every_labelled_case_gets_its_label():
    assert [case for case in CASES if score(case["response"], case["reference"]).reward != case["accept"]] == []


def test_every_ruling_holds():
    contracts = [(RULINGS, {"version": 1}), (RULINGS + VERSION_2_RULINGS, {}), (ORDER_RULINGS, {"ordered": True})]
    for rulings, rules in contracts:
        for answer, reference, accepted in rulings:
            assert score(rf"\boxed{{{answer}}}", reference, **rules).reward == accepted, (answer, reference)


@pytest.mark.parametrize(
    ("response", "in_reasoning", "reward"),
    [
        (r"<think>\boxed{9}. No.</think> It is 12.", False, 0),
        (r"<think>\boxed{9}", False, 0),
        (r"So \boxed{9}", True, 0),
        (r"So \boxed{9}</think>", False, 0),
        (r"<think>a</think>\boxed{9}<think>but", False, 0),
        (r"<think>a</think>\boxed{9}<think>b</think>", False, 0),
        (r"<think><reasoning>a</reasoning>\boxed{9}", False, 0),
        (r"<think>a</reasoning>\boxed{9}", False, 0),
        (r"<THINK>\boxed{9}</THINK>", False, 0),
        (r"<think >\boxed{9}</think > 12", False, 0),
        (r'<think mode="long">\boxed{9}', False, 0),
        (r"<scratchpad>\boxed{9}</scratchpad> 12", False, 0),
        (r'<think mode="long">12</think >\boxed{9}', False, 1),
        (r"[THINK]\boxed{9}[/THINK] 12", False, 0),
        (r"<|begin_of_thought|>\boxed{9}", False, 0),
        (r"<think>\boxed{12}</think>\boxed{9}<|im_end|>", False, 1),
        (r"\boxed{12}</think>\boxed{9}", True, 1),
        (r"<think>I could write <reasoning> tags.</think>\boxed{9}", True, 1),
    ],
)
def test_only_what_follows_the_reasoning_counts_from_version_2(response, in_reasoning, reward):
    assert [score(response, "9", in_reasoning, version=version).reward for version in (1, 2)] == [1, reward]


@pytest.mark.parametrize(
    ("answer", "reference", "reward"),
    [
        ("1, 2, 3", "1,2,3", 1),
        ("[1, 2, 3]", "1, 2, 3", 1),
        ("1, 2, 3", "[1, 2, 3]", 1),
        (r"0.5, \sqrt4", r"\frac12, 2", 1),
        ("y=2, x=1", "x=1, y=2", 1),
        ("1, 3, 2", "1, 2, 3", 0),
        ("300,200,100", "100,200,300", 0),
        ("100200300", "100,200,300", 0),
        (r"\text{pear, apple}", r"\text{apple, pear}", 0),
        ("(3,4), (1,2)", "(1,2), (3,4)", 0),
        (r"\{3\}, \{1,2\}", r"\{1,2\}, \{3\}", 0),
        (r"\{2,1\}, \{3\}", r"\{1,2\}, \{3\}", 1),
        ("x_{10}=1, x_2=2", "1, 2", 0),
        ("x=2, 1", "x=1, 2", 0),
        ("x_2=1, x_1=2", "1, 2", 0),
        (r"1 \text{ or } 2", "1, 2", 0),
    ],
)
def test_an_ordered_list_is_earned_only_in_its_order(answer, reference, reward):
    assert score(rf"\boxed{{{answer}}}", reference, ordered=True).reward == reward


def test_version_2_keeps_its_fingerprints():
    assert [BoxedReward(ordered=ordered).contract for ordered in (False, True)] == [
        {"name": "boxed", "version": "2", "fingerprint": "a340d20baa8e914a"},
        {"name": "boxed_ordered", "version": "2", "fingerprint": "51435f823df8bd36"},
    ]


def test_version_1_keeps_its_fingerprint():
    """Stored runs resume only under this one."""
    assert BoxedReward(1).contract == {"name": "boxed", "version": "1", "fingerprint": "f306697467a3d8f0"}
    assert BoxedReward(1, ordered=True).contract["fingerprint"] == "7c27f7d2d44413bc"


@pytest.mark.parametrize(
    ("rule", "value"),
    [
        ("rlvr.rewards.math.limits.MAX_DEPTH", 33),
        ("rlvr.rewards.math.equivalence._compatible", lambda ours, theirs: True),
        ("rlvr.rewards.math.identity.Comparer.same", lambda self, a, b: a == b),
    ],
)
def test_a_changed_rule_changes_the_fingerprint(rule, value, monkeypatch):
    before = BoxedReward().contract
    monkeypatch.setattr(rule, value)
    monkeypatch.setattr("rlvr.rewards.boxed.fingerprint", fingerprint.__wrapped__)  # a process works it out once
    assert BoxedReward().contract != before


def test_an_unknown_version_is_refused():
    with pytest.raises(UserError, match=r"reward\.version=3 .* Use 1 or 2"):
        BoxedReward(3)


def test_threads_give_the_same_verdicts():
    cases = [(r"\boxed{2}", "2", "correct"), *GOLDEN["Trigonometry and logarithms"]]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda case: score(*case[:2]).reason, cases)) == [case[2] for case in cases]


@pytest.mark.parametrize("seed", ["1", "2"])
def test_a_subprocess_gives_the_same_verdicts_under_any_hash_seed_with_no_clock_and_little_stack(seed):
    """Other libraries may change the last two settings for the whole process."""
    deepest = r"\boxed{" + r"\frac{1}{1-" * 32 + "x" + "}" * 32 + "}"
    cases = [(r"\boxed{2}", "2", "correct"), (deepest, "x", "wrong"), *GOLDEN["Counting"]]
    cases += GOLDEN_2["Formulas with corners"] + GOLDEN_2["Products that may not commute"]
    program = """if True:
        import decimal, json, sys, rlvr.standalone as rewards, time
        time.time = time.monotonic = time.perf_counter = time.process_time = None
        sys.setrecursionlimit(600)
        sys.set_int_max_str_digits(640)
        decimal.getcontext().prec = 3
        print(json.dumps([rewards.verify(*case[:2]).reason for case in json.load(sys.stdin)]))
    """
    output = subprocess.check_output(
        [sys.executable, "-c", program],
        input=json.dumps(cases).encode(),
        cwd=Path(__file__).parents[2],
        env=os.environ | {"PYTHONHASHSEED": seed},
    )
    assert json.loads(output) == [case[2] for case in cases]


def test_a_tower_among_right_answers_costs_them_nothing():
    """Eight threads are the load. benchmarks/verifier.py times it."""
    responses = [r"\boxed{\sqrt4}"] * 31 + [r"\boxed{5^{5^{5^{5^5}}}}"] + [r"\boxed{2}"] * 32
    with ThreadPoolExecutor(8) as pool:
        rewards = list(pool.map(lambda response: score(response, "2").reward, responses))
    assert rewards == [1] * 31 + [0] + [1] * 32


def test_a_random_number_matches_its_respellings_and_never_its_neighbour():
    rng = random.Random(0)
    for _ in range(300):
        top, places, k = rng.randint(-(10**20), 10**20), rng.randint(0, 6), rng.randint(2, 9)
        bottom, decimal = 10**places, Decimal(top).scaleb(-places)
        for text in (
            f"{decimal:f}",
            f"{decimal:,f}",
            f"{decimal:E}",
            rf"\dfrac{{{top * k}}}{{{bottom * k}}}",
            f"{-top} / -{bottom}",
        ):
            assert score(rf"\boxed{{{text}}}", f"{top}/{bottom}").reason == "correct"
            assert score(rf"\boxed{{{text}}}", f"{top + 1}/{bottom}").reason == "wrong"


def test_random_text_never_raises():
    rng = random.Random(0)
    pieces = [*"0123456789{}()/-.,e $", r"\frac", r"\,", r"\overline{", r"\text", r"\left(", r"\right)", r"\boxed{"]
    reasons = {
        score(r"\boxed{" + "".join(rng.choices(pieces, k=rng.randint(0, 8))) + "}", "1").reason for _ in range(5000)
    }
    assert reasons == {"correct", "wrong", "unsupported", "no_answer"}


def test_an_unreadable_reference_is_never_a_reward_of_zero():
    with pytest.raises(RewardError, match="test: the answer"):
        score(r"\boxed{1}", "see the back of the book")


def test_a_new_run_takes_version_2_and_a_stored_run_keeps_version_1_under_resume_auto():
    def contract(folder):
        settings = {"resume": "auto", "run.dir": str(folder), "reward.name": "boxed_ordered"}
        return open_reward(configure("train", with_presets("train", settings), settings), {}).contract

    assert contract("new") == BoxedReward(2, ordered=True).contract
    assert contract(Path(__file__).parents[1] / "stored/format-1/run") == BoxedReward(1, ordered=True).contract
