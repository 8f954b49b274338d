"""docs/boxed.md is the contract, so its examples are tests."""

import re
from pathlib import Path

from rlvr import verify
from rlvr.rewards.boxed import BoxedReward

PAGE = (Path(__file__).parents[2] / "docs" / "boxed.md").read_text(encoding="utf-8")


def test_every_example_of_the_language_gets_its_verdict():
    tables = PAGE.split("| Accepted | Rejected |\n|---|---|---|\n")[1:]
    rows = [row for table in tables for row in table.partition("\n\n")[0].splitlines()]
    cases = [
        (answer, reference, reward)
        for row in rows
        for cell, reward in zip(row.split(" | ")[1:], (1, 0), strict=True)
        for answer, reference in re.findall("`([^`]+)` for `([^`]+)`", cell)
    ]
    assert len(cases) > 100
    assert [case for case in cases if verify(rf"\boxed{{{case[0]}}}", case[1]).reward != case[2]] == []


def test_the_page_gives_the_fingerprint():
    for reward in (BoxedReward(1), BoxedReward(2), BoxedReward(2, ordered=True)):
        assert f"`{reward.contract['fingerprint']}`" in PAGE
