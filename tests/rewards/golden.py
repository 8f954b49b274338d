"""The golden verdicts of version 1: for each kind of answer, its (response, reference, reason) cases."""

from pathlib import Path

_REASONS = {"+": "correct", "-": "wrong", "?": "unsupported", "!": "bad_reference"}


def _case(line):
    mark, answer, reference = line.split(" ¦ ")
    return rf"\boxed{{{answer}}}", reference, _REASONS[mark]


_SECTIONS = (Path(__file__).parent / "language.txt").read_text(encoding="utf-8").split("\n## ")[1:]
GOLDEN = {kind: [_case(line) for line in lines] for kind, *lines in map(str.splitlines, _SECTIONS)}
