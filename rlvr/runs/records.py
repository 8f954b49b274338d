"""A rollout as a line of rollouts.jsonl, and back."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, replace
from typing import Any

from rlvr.data.problems import identity
from rlvr.errors import UserError
from rlvr.runs.folder import ROLLOUTS
from rlvr.runs.naming import find_run
from rlvr.runs.shapes import RolloutLine
from rlvr.types import Advantage, Completion, Episode, Group, Problem, Prompt, Record, Rollout, ToolCall, Turn, Verdict


def rollout_records(
    step: int, groups: Sequence[Group], advantages: Mapping[int, Sequence[Advantage]]
) -> Iterator[dict[str, Any]]:
    """`advantages` go by a group's index. One that was left out of the batch has none."""
    for index, group in enumerate(groups):
        problem, by_rollout = group.prompt.problem, advantages.get(index, [(0.0,)] * len(group.rollouts))
        for rollout, advantage in zip(group.rollouts, by_rollout, strict=True):
            yield {
                "step": step,
                "group": index,
                "origin": problem.origin,
                **({"source": problem.source} if problem.source else {}),
                "problem": problem.text,
                **({"messages": problem.messages} if problem.messages else {}),
                **({"message_extras": problem.message_extras} if problem.message_extras else {}),
                **({"fields": problem.fields} if problem.fields else {}),
                **({"in_reasoning": True} if problem.in_reasoning else {}),
                **({"tools": problem.tools} if problem.tools else {}),
                **({"prefill": problem.prefill} if problem.prefill else {}),
                **({"note": problem.note} if problem.note else {}),
                **({"conversation": problem.conversation} if problem.conversation else {}),
                **({"spans": rollout.completion.spans} if problem.conversation else {}),
                "response": rollout.response,
                "reference": problem.reference,
                **verdict_record(rollout.verdict),
                "advantage": advantage[0],
                "truncated": rollout.completion.truncated,
                **_episode_record(rollout, advantage),
                "prompt_ids": group.prompt.ids,
                "completion_ids": rollout.completion.ids,
            }


def verdict_record(verdict: Verdict) -> dict[str, Any]:
    parts = {
        kind: {name: {"reward": part.reward, "reason": part.reason} for name, part in named.items()}
        for kind, named in (("components", verdict.components), ("monitors", verdict.monitors))
        if named
    }
    outcome = {key: getattr(verdict, key) for key in ("extracted", "reward", "reason", "unevaluated")}
    return {**outcome, "success": verdict.right, **parts}


def stored_problem(record: Record) -> Problem:
    """Without its data row, which the log does not have."""
    messages, fields = (tuple((name, text) for name, text in record.get(key, ())) for key in ("messages", "fields"))
    return Problem(
        record["problem"],
        record["reference"],
        {},
        record["origin"],
        messages,
        fields,
        "in_reasoning" in record,
        tuple(record.get("message_extras", ())),
        tools=tuple(record.get("tools", ())),
        conversation=tuple(record.get("conversation", ())),
        source=record.get("source", ""),
        prefill=record.get("prefill", ""),
        note=record.get("note", ""),
    )


def stored_rollout(record: Record) -> Rollout:
    """Without the sampler's log-probabilities, likewise."""
    components, monitors = (
        {name: Verdict(part["reward"], part["reason"]) for name, part in record.get(kind, {}).items()}
        for kind in ("components", "monitors")
    )
    outcome = (record[key] for key in ("reward", "reason", "extracted", "unevaluated", "success"))
    verdict = Verdict(*outcome, components=components, monitors=monitors)  # type: ignore[misc]
    turns = record.get("turns", ())
    spans = tuple((turn["start"], turn["end"]) for turn in turns) or tuple(map(tuple, record.get("spans", ())))
    played = tuple(map(_stored_turn, turns))
    completion = Completion(tuple(record["completion_ids"]), (), (), record["truncated"], spans)
    return Rollout(completion, record["response"], verdict, Episode(record["seed"], played) if played else None)


def stored_group(records: Sequence[Record]) -> Group:
    prompt = Prompt(stored_problem(records[0]), tuple(records[0]["prompt_ids"]))
    return Group(prompt, tuple(map(stored_rollout, records)))


def verified_rollouts(path: str) -> dict[str, dict[str, tuple[int, ...]]]:
    """By problem, each distinct right response of a run and its ids. RUN:N stands for its steps up to N."""
    found: dict[str, dict[str, tuple[int, ...]]] = defaultdict(dict)
    run = find_run(path, any_step=True)
    if run.step is not None and not run.folder.has_step(ROLLOUTS, run.step):
        raise UserError(f"sft.rollouts: {run.folder.path} has no step {run.step}. Name one that it has taken.")
    for record in run.folder.between(ROLLOUTS, 1, math.inf if run.step is None else run.step, RolloutLine):
        if "turns" in record:
            raise UserError(f"sft.rollouts={path} is a run of episodes, which cannot be targets. Name another.")
        if record["success"] and not record["truncated"]:
            found[identity(record["problem"])].setdefault(record["response"], tuple(record["completion_ids"]))
    return found


def _episode_record(rollout: Rollout, advantage: Advantage) -> dict[str, Any]:
    if rollout.episode is None:
        return {}
    turns = [
        {**_turn_record(turn), "advantage": advantage[min(index, len(advantage) - 1)], "start": start, "end": end}
        for index, (turn, (start, end)) in enumerate(zip(rollout.episode.turns, rollout.completion.spans, strict=True))
    ]
    return {"seed": rollout.episode.seed, "turns": turns}


def _turn_record(turn: Turn) -> dict[str, Any]:
    return {key: value for key, value in asdict(turn).items() if value not in ((), None) or key == "observation"}


def _stored_turn(record: Record) -> Turn:
    calls, messages = tuple(ToolCall(**call) for call in record.get("calls", ())), tuple(record.get("messages", ()))
    played = (record[key] for key in ("action", "observation", "reward", "potential"))
    return replace(Turn(*played), calls=calls, messages=messages, in_reasoning=record.get("in_reasoning"))
