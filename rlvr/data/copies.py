"""Rows that state one problem several times, as verl's AIME file does 32 times over."""

import json
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from functools import cache
from itertools import combinations
from typing import Any

from rlvr.data.problems import BadRow, identity
from rlvr.errors import excerpt
from rlvr.rewards.cells import column_key
from rlvr.types import Problem

_COUNTERS = frozenset({"", "id", "idx", "index", "uid", "uuid", "unique_id", "__index_level_0__", "unnamed:_0"})


def without_contradictions(
    items: Sequence[Problem | BadRow],
    shown: Collection[str],
    same_answer: Callable[[str, str], bool],
    answered: Callable[[str], bool],
) -> Sequence[Problem | BadRow]:
    """Where copies have different answers, nothing says which is right, so all of them are bad rows.

    Only the sources that are `answered` are scored by their answers.
    """
    prompt_key = _prompt_key(shown)
    answers: dict[Hashable, dict[str, str]] = defaultdict(dict)
    for item in items:
        if isinstance(item, Problem) and item.reference and answered(item.source) and not item.conversation:
            answers[prompt_key(item)].setdefault(item.reference, item.origin)
    causes = {}
    for key, origins in answers.items():
        if pair := next((pair for pair in combinations(origins, 2) if not same_answer(*pair)), None):
            both = " and ".join(f"{excerpt(answer)} ({origins[answer]})" for answer in pair)
            causes[key] = f"copies of this problem have different answers, {both}"
    if not causes:
        return items
    return [
        BadRow(item.origin, cause) if isinstance(item, Problem) and (cause := causes.get(prompt_key(item))) else item
        for item in items
    ]


def distinct(problems: Sequence[Problem], shown: Collection[str], whole_rows: bool) -> tuple[list[Problem], int]:
    """The first copy of each problem, and how many copies every one has at least.

    With `whole_rows`, scoring may read any column, so rows that differ in more than a counter are different problems.
    """
    prompt_key = _prompt_key(shown)
    first: dict[Hashable, Problem] = {}
    counts: Counter[Hashable] = Counter()
    for problem in problems:
        key = prompt_key(problem), _row_key(problem) if whole_rows else None
        first.setdefault(key, problem)
        counts[key] += 1
    return list(first.values()), min(counts.values(), default=1)


def _prompt_key(shown: Collection[str]) -> Callable[[Problem], Hashable]:
    """The same for problems that the model cannot tell apart. `shown` are the columns that the template may name."""
    known, columns = cache(identity), set(map(column_key, shown))

    def key(problem: Problem) -> Hashable:
        cells = sorted(str(cell) for cell in problem.row.items() if column_key(cell[0]) in columns) if columns else ()
        turns = ((role, known(content)) for role, content in problem.messages)
        return known(problem.text), *turns, *cells, *map(str, (*problem.message_extras, *problem.conversation))

    return key


def _row_key(problem: Problem) -> str:
    def uncounted(value: Any) -> Any:
        if not isinstance(value, Mapping):
            return value
        return {str(name): uncounted(item) for name, item in value.items() if column_key(name) not in _COUNTERS}

    return json.dumps(uncounted(problem.row), sort_keys=True, default=str)
