"""Finds the answer in a response: the content of its last box."""

import re

_OPENING = re.compile(r"\\boxed(?![A-Za-z])\s*(\{)?")
_BRACE_OR_ESCAPE = re.compile(r"\\.|[{}]", re.DOTALL)


def last_box(text: str) -> str | None:
    r"""The content of the last `\boxed{...}`, or None if that box is missing, unclosed or empty.

    An earlier box never stands in: the policy would learn to scatter guesses.
    """
    openings = list(_OPENING.finditer(text))
    if not openings or openings[-1][1] is None:
        return None
    start, depth = openings[-1].end(), 1
    for mark in _BRACE_OR_ESCAPE.finditer(text, start):
        depth += {"{": 1, "}": -1}.get(mark[0], 0)
        if depth == 0:
            return text[start : mark.start()].strip() or None
    return None
