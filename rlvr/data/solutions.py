"""Responses to imitate, written from a data row. Each ends in the reference, boxed."""

import re
from collections.abc import Mapping
from itertools import pairwise
from typing import Any

from rlvr.data.answers import split_at_marker
from rlvr.data.rows import look_up
from rlvr.rewards.cells import column_key
from rlvr.rewards.extraction import after_reasoning, last_box
from rlvr.types import Problem

# GSM8K's notes for a tool, as in 48/2 = <<48/2=24>>24. Shifts of bits, as in 1<<2=4>>0, have no sum between them.
_CALCULATOR = re.compile(r"<<(?:([\d.]+)=\1(?:\.0+)?|(?=[^=<>]*[-+*/(.])[-+(.\d][-+*/().,\d ]*= ?-?[\d.,/]+)>>")
# Mathematics is matched too, so that a line break or full stop inside it is passed over.
_MATHS_OR_BREAK = re.compile(
    r"\\\$|\$\$.*?\$\$|\$.*?(?<!\\)\$|\\\[.*?\\\]|\\\(.*?\\\)|\\begin\{(\w+\*?)\}.*?\\end\{\1\}"
    r"|(?P<break>\n|(?<=[.?!])(?<!\bMr\.)(?<!\bMs\.)(?<!\bDr\.)(?<!\bMrs\.) +(?=[A-Z]))",
    re.DOTALL,
)
_NUMBERING = re.compile(r"\A(?:Step \d+[:.]|\d+[.)])\s+", re.IGNORECASE)


def answer_alone(problem: Problem) -> str:
    return rf"\boxed{{{(problem.reference or '').removeprefix('$').removesuffix('$')}}}"


def _solution_cell(row: Mapping[str, Any], field: str | None) -> str:
    """The column `field`, else `solution`, else an answer that ends in `####` or a box."""
    if field:
        return named if isinstance(named := look_up(row, field), str) else ""
    cells = {column_key(name): value for name, value in row.items() if isinstance(value, str)}
    marked = (value for name, value in cells.items() if "answer" in name and ("####" in value or r"\boxed" in value))
    return cells.get("solution") or next(marked, "")


def has_working(row: Mapping[str, Any]) -> bool:
    """Whether it has a solution that is more than its answer."""
    working = split_at_marker(_solution_cell(row, None))[0].strip(" $\n")
    return bool(working) and working != rf"\boxed{{{last_box(working)}}}"


def worked_solution(problem: Problem, field: str | None) -> str | None:
    """None if the row has none."""
    text = _CALCULATOR.sub("", split_at_marker(_solution_cell(problem.row, field))[0]).strip()
    if not text or text == problem.reference:
        return None
    answered = last_box(after_reasoning(text)) or problem.reference is None
    return text if answered else f"{text}\nThe answer is {answer_alone(problem)}."


def numbered_steps(solution: str) -> str:
    """A step for each line or sentence."""
    # Dollars in a word problem are money, and there the lines are the steps already.
    money = re.search(r"(?<!\\)\$\d[\d,.]*(?:\s+[a-z]{2}|[.,]?$)", solution, re.MULTILINE)
    pattern = re.compile(r"(?P<break>\n)") if money else _MATHS_OR_BREAK
    cuts = [0, *(match.end() for match in pattern.finditer(solution) if match["break"]), len(solution)]
    steps = (_NUMBERING.sub("", solution[start:end].lstrip()).strip() for start, end in pairwise(cuts))
    return "\n".join(f"Step {number}: {step}" for number, step in enumerate(filter(None, steps), 1))
