"""The rubric judge by rules, and the sum that it shares with the judge by a language model."""

import math
from collections.abc import Sequence

import regex

from rlvr.errors import RewardError, UserError, excerpt
from rlvr.rewards.contracts import contract, digest
from rlvr.rewards.extraction import last_box
from rlvr.rewards.rubric_file import Item
from rlvr.types import Problem, Verdict

VERSION = 1
MATCH_SECONDS = 5.0  # a pattern that backtracks for longer has measured nothing


class RubricReward:
    needs_reference = False
    reads_transcripts = True

    def __init__(self, items: Sequence[Item]) -> None:
        if lacking := [item for item in items if not (item.contains or item.matches)]:
            raise UserError(f"{lacking[0].origin}: the item {lacking[0].name} has no rule. Add contains or matches.")
        self._items = items
        rules = [(item.name, item.weight, item.contains, item.matches) for item in items]
        self.contract = contract("rubric", VERSION, None, rubric=digest(rules))

    def fault(self, problem: Problem) -> str | None:
        return None

    def score(self, response: str, problem: Problem) -> Verdict:
        return weighed(self._items, [float(_meets(item, response)) for item in self._items], response)


def weighed(items: Sequence[Item], scores: Sequence[float], response: str) -> Verdict:
    """From each item's score, 0 to 1. Meeting all that is paid for, and no penalty, earns 1."""
    parts = {
        item.name: Verdict(score, "yes" if score > 0.5 else "no", success=score > 0.5)
        for item, score in zip(items, scores, strict=True)
    }
    failed = [item.name for item in items if parts[item.name].right != (item.weight > 0)]
    earned = math.fsum(item.weight * parts[item.name].reward for item in items)
    return Verdict(
        round(earned / math.fsum(item.weight for item in items if item.weight > 0), 12),
        f"{failed[0]}:{parts[failed[0]].reason}" if failed else "correct",
        last_box(response),
        success=not failed,
        components=parts,
    )


def _meets(item: Item, response: str) -> bool:
    if item.contains and item.contains not in response:
        return False
    try:
        return not item.matches or bool(regex.search(item.matches, response, regex.MULTILINE, timeout=MATCH_SECONDS))
    except TimeoutError as error:
        raise RewardError(
            f"{item.origin}: the pattern of {item.name} took over {MATCH_SECONDS:g} seconds on the response "
            f"{excerpt(response)}. Write one that backtracks less, and start a new run from the checkpoint."
        ) from error
