"""docs/rewards.md is the contract, so its examples are tests."""

import re
from pathlib import Path

from rlvr import verify
from rlvr.rewards.boxed import BoxedReward

PAGE = (Path(__file__).parents[2] / "docs" / "rewards.md").read_text(encoding="utf-8")


def test_every_example_of_the_language_gets_its_verdict():
    rows = PAGE.partition("| Kind | Accepted | Rejected |\n|---|---|---|\n")[2].partition("\n\n")[0].splitlines()
    cases = [
        (answer, reference, reward)
        for row in rows
        for cell, reward in zip(row.split(" | ")[1:], (1, 0), strict=True)
        for answer, reference in re.findall("`([^`]+)` for `([^`]+)`", cell)
    ]
    assert len(cases) > 100
    assert [case for case in cases if verify(rf"\boxed{{{case[0]}}}", case[1]).reward != case[2]] == []


def test_the_page_gives_the_fingerprint():
    assert f"`{BoxedReward().contract['fingerprint']}`" in PAGE
