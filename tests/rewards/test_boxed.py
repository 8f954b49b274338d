import json
import random
from decimal import Decimal
from pathlib import Path

import pytest

from rlvr.errors import RewardError
from rlvr.rewards.boxed import BoxedReward
from rlvr.types import Problem, Verdict

# Model-labelled cases. They span more of mathematics than the verifier reads.
CASES = [json.loads(line) for line in (Path(__file__).parent / "boxed-cases.jsonl").read_bytes().splitlines()]
NUMBER_KINDS = {"thousands", "integer", "decimal_vs_fraction", "fraction_forms", "mixed_number", "box_extraction"}


def score(response, reference):
    return BoxedReward().score(response, Problem("", reference, {}, "test"))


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
    """Trap 20."""
    assert score(response, "7") == verdict


def test_every_labelled_case_gets_its_label():
    assert [case for case in CASES if score(case["response"], case["reference"]).reward != case["accept"]] == []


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
