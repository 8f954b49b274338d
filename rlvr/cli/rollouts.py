"""`rlvr rollouts`: what the model wrote, for a terminal or a pipe."""

import json
import re
import sys
from collections.abc import Iterable, Iterator
from itertools import groupby, islice
from math import isclose
from typing import Any

from rich.console import Console
from rich.text import Text

from rlvr.console import discard, encodable, printable, warn
from rlvr.errors import UserError, excerpt
from rlvr.monitor.rollouts import describe_reward, grade, read_steps, was_scored
from rlvr.monitor.summary import number
from rlvr.runs.folder import METRICS, RunFolder
from rlvr.runs.naming import find_run

Line = tuple[str, str]  # text, and its style in a terminal
_STYLES = {"good": "green", "partial": "yellow", "bad": "red"}


def show_rollouts(
    run: str, *, step: str | None, reward: float | None, reason: str | None, limit: int | None, as_json: bool
) -> None:
    if limit is not None and limit < 1:
        raise UserError(f"--limit {limit} is not possible: it must be 1 or more.")
    named = find_run(run, any_step=True)
    folder, step = named.folder, str(named.step) if step is None and named.step is not None else step
    rollouts = read_steps(folder) if step is None else read_steps(folder, *_step_range(step))
    matches = (
        rollout
        for rollout in rollouts
        # To the six digits with which a reward is shown.
        if (reward is None or (was_scored(rollout) and isclose(rollout["reward"], reward, rel_tol=1e-5)))
        and (reason is None or rollout["reason"].casefold() == reason.casefold())
    )
    shown = islice(matches, limit and min(limit, sys.maxsize))
    try:
        if not _print(((json.dumps(rollout), "") for rollout in shown) if as_json else _lines(shown)):
            warn(f"No rollout matches. {_contents(folder)}")
    except BrokenPipeError:  # the reader has had enough
        discard(sys.stdout)


def _step_range(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"\s*(\d{1,18})\s*(?:-\s*(\d{1,18})\s*)?", text)
    if not match:
        raise UserError(f"--step {excerpt(text)} is not a step or a range. Write it like --step 7 or --step 5-10.")
    first, last = int(match[1]), int(match[2] or match[1])
    if first > last:
        raise UserError(f"--step {first}-{last} runs backwards. Write --step {last}-{first}.")
    return first, last


def _lines(rollouts: Iterable[dict[str, Any]]) -> Iterator[Line]:
    for (step, group), members in groupby(rollouts, key=lambda rollout: (rollout["step"], rollout["group"])):
        for index, rollout in enumerate(members):
            if index == 0:
                origin = f" ({_one_line(rollout['origin'])})" if rollout.get("origin") else ""
                yield f"step {step}, group {group}{origin}", "bold"
                for key in ("problem", "reference"):
                    if rollout.get(key) is not None:
                        yield from _quoted(f"  {key:<9} | ", str(rollout[key]))
                yield "", ""
            yield f"  {_verdict(rollout)}", _STYLES[grade(rollout)]
            yield from _quoted("  | ", rollout["response"])
            yield "", ""


def _verdict(rollout: dict[str, Any]) -> str:
    parts = [f"{describe_reward(rollout)} ({_one_line(rollout['reason'])})"]
    if (advantage := number(rollout, "advantage")) is not None:
        parts.append(f"advantage {advantage:+.2f}")
    for name, part in (rollout.get("components", {}) | rollout.get("monitors", {})).items():
        parts.append(f"{_one_line(name)} {part['reward']:g}")
    if rollout.get("extracted") is not None:
        parts.append(f"extracted {_one_line(rollout['extracted'])}")
    if ids := rollout.get("completion_ids"):
        parts.append(f"{len(ids)} tokens")
    if calls := [call for turn in rollout.get("turns", ()) for call in turn.get("calls", ())]:
        parts.append(f"tool calls {len(calls)} ({sum(call['error'] is not None for call in calls)} failed)")
    if rollout.get("truncated"):
        parts.append("truncated")
    return ", ".join(parts)


def _quoted(margin: str, text: str) -> Iterator[Line]:
    """Every line stands behind a bar, so that none can pass for one of ours."""
    for index, line in enumerate(text.split("\n")):
        yield ("| ".rjust(len(margin)) if index else margin) + line, ""


def _one_line(text: str) -> str:
    return text.replace("\n", r"\n")


def _print(lines: Iterable[Line]) -> bool:
    """Whether there was anything to print."""
    console = Console(soft_wrap=True) if sys.stdout.isatty() else None
    printed = False
    for line, style in lines:
        printed = True
        text = encodable(printable(line), sys.stdout)
        if console and style:
            console.print(Text(text, style))
        else:
            print(text)
    sys.stdout.flush()
    return printed


def _contents(folder: RunFolder) -> str:
    steps = folder.records(METRICS)
    if not steps:
        return "The run has not finished a step."
    reasons = sorted({reason for metrics in steps for reason in metrics.get("reasons") or ()})
    return f"The run has steps 1-{steps[-1]['step']}" + (f", and the reasons {', '.join(reasons)}." if reasons else ".")
