"""The golden verdicts of each version: for each kind of answer, its (response, reference, reason) cases."""

from pathlib import Path

_REASONS = {"+": "correct", "-": "wrong", "?": "unsupported", "!": "bad_reference"}


def _case(line):
    mark, answer, reference = line.split(" ¦ ")
    return rf"\boxed{{{answer}}}", reference, _REASONS[mark]


def _sections(name):
    sections = (Path(__file__).parent / name).read_text(encoding="utf-8").split("\n## ")[1:]
    return {kind: [_case(line) for line in lines] for kind, *lines in map(str.splitlines, sections)}


GOLDEN, GOLDEN_2 = _sections("language.txt"), _sections("language-2.txt")
