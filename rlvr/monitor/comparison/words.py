"""A comparison's labels, cells and verdicts, for the terminal and the report alike."""

import json
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from rlvr.monitor.comparison.groups import Group, is_minor, telling_keys, varying
from rlvr.monitor.comparison.ranking import Row, Table
from rlvr.monitor.comparison.reading import Note, Problems

Show = Callable[[Any, str], str]  # a setting's value and key, to text
_LONGEST_VALUE, _KEYS_SHOWN, _RIVALS_SHOWN = 48, 3, 3
_SPLITS = {"dev": "development ", "sealed": "sealed ", "train": "training "}


@dataclass(frozen=True)
class Worded:
    title: str
    labels: list[str]  # by row
    columns: dict[str, list[str]]  # by heading. One with nothing in it is left out.
    footnotes: list[str]
    verdict: str


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


def distinct_texts(values: Sequence[Any], show: Callable[[Any], str]) -> list[str]:
    """Values that differ and would look the same, such as files of one name in different folders, are numbered."""
    raw, texts = list(map(as_text, values)), list(map(show, values))
    distinct = list(dict.fromkeys(raw))
    if len(set(texts)) == len(distinct):
        return texts
    return [f"{text} ({distinct.index(value) + 1})" for text, value in zip(texts, raw, strict=True)]


def describe_problems(problems: Problems) -> str:
    return f"{problems.count:,} {_SPLITS.get(problems.split, '')}problem{'s' * (problems.count != 1)}"


def describe_notes(notes: Sequence[Note], name: Callable[[Path], str]) -> list[str]:
    """One sentence for all the folders of which the same is said."""
    names = defaultdict(list)
    for note in notes:
        names[note.text].append(name(note.folder))
    return [f"{'Each of ' * (len(named) > 1)}{', '.join(named)} {text}" for text, named in names.items()]


def put_in_words(tables: Sequence[Table], show: Show) -> list[Worded]:
    worded, seen = [], list[Problems]()
    for table in tables:
        title = "With no held-out accuracy"
        if problems := table.problems:
            other = any(earlier.split == problems.split and not earlier.same_as(problems) for earlier in seen)
            title = f"On {'another ' * other}{describe_problems(problems)}"
            seen.append(problems)
        keys = table.keys if len(table.keys) <= _KEYS_SHOWN else telling_keys(table.among, table.keys)
        keys = [key for key in keys if not is_minor(key) or key in telling_keys(table.groups, keys)]
        labels = _labels(table, keys, show)
        worded.append(Worded(title, labels, _columns(table), _footnotes(table, keys), _verdict(table, labels)))
    return worded


def _labels(table: Table, keys: Sequence[str], show: Show) -> list[str]:
    def own_keys(group: Group) -> Sequence[str]:
        """A model that was only evaluated goes by its name."""
        return keys if group.trained else ["model.name", *(key for key in keys if key not in ("command", "model.name"))]

    parts: dict[Group, list[str]] = {group: [] for group in table.among}
    for key in dict.fromkeys([*keys, "model.name"]):
        groups = [group for group in table.among if key in group.settings and key in own_keys(group)]
        texts = distinct_texts([group.settings[key] for group in groups], partial(_value, key=key, show=show))
        for group, text in zip(groups, texts, strict=True):
            parts[group].append(text if key == "model.name" and not group.trained else f"{key}={text}")
    return [" ".join(parts[group]) or "the same in all" for group in table.groups]


def _value(value: Any, key: str, show: Show) -> str:
    """On one line. Both ends of a long one are kept."""
    text, half = show(value, key).replace("\n", "\\n"), _LONGEST_VALUE // 2
    return text if len(text) <= _LONGEST_VALUE else f"{text[: half - 3]}...{text[-half:]}"


def _columns(table: Table) -> dict[str, list[str]]:
    def cells(figure: str, form: str, scale: int = 1) -> list[str]:
        values = [getattr(group, figure) for group in table.groups]
        return ["" if value is None else format(scale * value, form) for value in values]

    best, differences = cells("best", ".1%"), list(map(_difference, table.rows[1:]))
    columns = {
        "Seeds": [str(len(group.repeats)) if group.trained else "" for group in table.groups],
        "Step": list(map(_steps, table.groups)),
        "Last" if any(best) else "Accuracy": cells("accuracy", ".1%"),
        "Spread": cells("spread", ".1f", 100),
        "Best": best,
        "Held-out loss": cells("loss", ".3f"),
        "Against the leader": ["leader" * any(differences), *differences],
        "Rollouts": cells("rollouts", ",.0f"),
        "Seconds": cells("seconds", ",.0f"),
    }
    return {heading: column for heading, column in columns.items() if any(column)}


def _steps(group: Group) -> str:
    """Of evaluated checkpoints, and of runs that ended early."""
    if all(entry.is_run and entry.step == entry.settings["train.steps"] for entry in group.entries):
        return ""
    steps = sorted({entry.step for entry in group.entries if entry.step})
    return "-".join(map(str, dict.fromkeys(steps[:1] + steps[-1:])))


def _difference(row: Row) -> str:
    if not (gap := row.difference):
        return ""
    return f"{100 * gap.mean:+.1f} ({100 * gap.low:+.1f} to {100 * gap.high:+.1f}){'' if gap.covers_seeds else '*'}"


def _footnotes(table: Table, keys: Sequence[str]) -> list[str]:
    lines = []
    if any(row.difference and not row.difference.covers_seeds for row in table.rows):
        lines.append("* With a single seed, the interval covers the choice of problems alone.")
    all_below = all(row.difference and row.difference.high < 0 for row in table.rows[1:])
    if table.outcome == ("close" if all_below else "winner"):
        lines.append("Each interval is for one pair, while the verdict weighs all the groups at once.")
    differing = varying([group.settings for group in table.groups])
    if unshown := [key for key in table.keys if key in differing and key not in keys and not is_minor(key)]:
        lines.append(f"They also differ in {', '.join(unshown)}.")
    return lines


def _verdict(table: Table, labels: Sequence[str]) -> str:
    leader = labels[0]
    named = [label for label, group in zip(labels, table.groups, strict=True) if group in table.rivals]
    unnamed = len(named[_RIVALS_SHOWN:])
    rivals = ", and ".join(named[:_RIVALS_SHOWN]) + (f", and {unnamed} more" if unnamed else "")
    return {
        "winner": f"The winner is {leader}: it leads every other by more than chance explains.{_caps(table)}",
        "close": f"Too close to call: {leader} leads, but chance can explain its lead over {rivals}.",
        "one seed": f"{leader} leads by more than the choice of problems explains. To name a winner takes more seeds.",
        "chosen": f"No winner is named: {leader} leads on problems that it was picked or trained on.",
        "other rewards": f"No winner is named: another reward decided what is right for {rivals}. To compare them, "
        "score them under one reward with rlvr eval.",
        "other sampling": f"No winner is named: the answers of {rivals} were sampled at another temperature, top_p or "
        "top_k. To compare them, score them with rlvr eval under eval.temperature=0.",
        "sealed": "No winner is named: settings that are chosen on sealed problems would leave none to test them on.",
        "alone": "There is nothing else on these problems to compare it with.",
        "unscored": "To rank them, train with a development set, or score them on the same problems with rlvr eval.",
    }[table.outcome]


def _caps(table: Table) -> str:
    """A model is used with the cap that it was scored with, so a lead that comes from the cap is a real one."""
    if len({score.cap for group in table.groups for score in group.scores}) < 2:
        return ""
    return (
        " Each was scored with its own rollout.max_new_tokens, so that counts among the settings that won. To compare "
        "the models alone, score them with rlvr eval under one cap."
    )
