"""Whether a stored run's data is still its data, and whether this release reads it as the run did.

A release that corrects how rows, prompts or responses are read raises `READING`. No earlier reader is kept: a run from
before goes on under today's, unless the difference can be told to be an edit of its files.
"""

import hashlib
import re
import struct
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from rlvr.config import Config, flatten
from rlvr.config.training import SftConfig
from rlvr.data.dataset import Dataset, Past, content_hash, load_dataset
from rlvr.data.prompts import training_prompts
from rlvr.models.folder import ModelFolder
from rlvr.rewards.composite import Composite
from rlvr.runs.folder import ROLLOUTS
from rlvr.runs.history import History
from rlvr.runs.settings import differences
from rlvr.runs.shapes import RolloutLine
from rlvr.runs.stored import StoredRun, sealed_record
from rlvr.types import Group, Problem, Prompt, Record

READING = 3  # a manifest that names none has 1


def past_of(inherited: History, stored: StoredRun | None) -> Past:
    """For loading a run's data as the run has it. `inherited` is the history of its starting model."""
    if stored is None:
        return Past(inherited.sealed, inherited.trained)
    lenient = stored.manifest.get("reading", 1) < READING
    return Past(inherited.sealed, inherited.trained, stored.latest("data_sources", ()), lenient)


def sft_of(stored: StoredRun) -> SftConfig | None:
    return stored.config.sft if stored.supervised else None


def load_stored(
    stored: StoredRun, reward: Composite, given: Mapping[str, Any], folder: ModelFolder, history: History
) -> Dataset[Prompt]:
    """The run's data as it is today. `folder` is one of the run's checkpoints, and `history` is that one's."""
    config, past = stored.config, past_of(history.before(stored.manifest["run_id"]), stored)
    problems = load_dataset(config.data, reward, given, past, config.prompt, sft_of(stored))
    return training_prompts(config, problems, folder, reward.schemas)


def inputs_record(
    config: Config, data: Dataset[Prompt], folder: ModelFolder, targets: Sequence[Group] = ()
) -> dict[str, Any]:
    """The manifest's entries that identify the problems, and how they were read."""
    whole_rows = config.reads_rows
    splits = {
        name: {"problems": len(prompts), "sha256": content_hash([prompt.problem for prompt in prompts], whole_rows)}
        for name, prompts in (("train", data.train), ("dev", data.dev))
    }
    splits["dev"] |= {"copies": data.copies} if data.copies > 1 else {}
    record = {
        "reading": READING,
        "data": splits,
        "sealed": sealed_record(data.sealed),
        "prompts": _prompts_sha256((*data.train, *data.dev)),
        "stop_ids": list(folder.tokenizer.stop_ids),
        "data_sources": list(data.sources),
    }
    if whole_rows:  # by which a comparison knows them for those of a run whose reward reads no rows
        record["plain_dev"] = content_hash([prompt.problem for prompt in data.dev])
    if targets:  # they come from columns, or from another run, that the problems' hash does not cover
        ids = [target.rollouts[0].completion.ids for target in targets]
        record["targets"] = {"count": len(targets), "sha256": hashlib.sha256(ascii(ids).encode()).hexdigest()}
    return record


def check_inputs(
    stored: StoredRun, data: Dataset[Prompt], folder: ModelFolder, targets: Sequence[Group] = ()
) -> list[str]:
    """Refuses data that was edited. Returns what is now read differently from the same data, in words."""
    data = replace(data, dev=data.dev[: stored.config.eval.limit])  # the run knows only the part that it scored
    now = inputs_record(stored.config, data, folder, targets)
    before = {key: value for key in now if (value := stored.latest(key)) is not None}
    changed = {key for key, value in before.items() if value != now[key]}
    same_files = same_sources(before.get("data_sources", ()), now["data_sources"])
    if before.get("reading", 1) >= READING:
        # The same files give other ids if a new release of the tokenizer's library reads them another way.
        edited = changed & {"data", "sealed", "targets", *([] if same_files else ["prompts"])}
    elif same_files is False or (same_files is None and _shows_an_edit(stored, now, data)):
        edited = changed & {"data", "sealed", "targets", "prompts"}
    else:
        edited = set()
    if edited:
        recorded = {key: before[key] for key in sorted(edited)}
        raise stored.refusal(differences(recorded, now) or ["its development problems have other copies"])
    words = {"data": "rows", "sealed": "sealed problems", "stop_ids": "stop tokens"}
    reread = {words.get(key, key) for key in changed - {"reading", "data_sources", "plain_dev"}}
    if "prompts" not in before:
        reread.update(_reread_in_log(stored, data, folder))
    return sorted(reread)


def same_sources(before: Sequence[Record], now: Sequence[Record]) -> bool | None:
    """Whether every source of `now` has bytes that one of `before` had. None if that cannot be told."""

    def fingerprint(source: Record) -> str | None:
        if re.fullmatch("[0-9a-f]{40}", source.get("revision", "")):
            return ascii([source.get(key) for key in ("id", "subset", "split", "revision", "role")])
        built_in = source.keys() == {"id", "role"}
        return source["id"] if built_in else source.get("sha256") and f"{source['sha256']} {source['role']}"

    recorded, found = set(map(fingerprint, before)), set(map(fingerprint, now))
    return None if None in recorded | found else found <= recorded


def _shows_an_edit(stored: StoredRun, now: Record, data: Dataset[Prompt]) -> bool:
    """For a run that recorded no hash of its files: whether something differs that no correction could explain."""
    before, dropped = stored.latest("data"), len(stored.latest("dropped_rows", ()))
    same_rows_kept = len(data.dropped) == dropped
    for name, prompts, merged in (("train", data.train, False), ("dev", data.dev, data.merged)):
        if before[name] != now["data"][name] and not merged:
            if not -len(data.dropped) <= len(prompts) - before[name]["problems"] <= dropped:
                return True
            if same_rows_kept and all(_has_one_reading(prompt.problem) for prompt in prompts):
                return True
    if stored.latest("sealed") != now["sealed"] and not stored.sealed() <= data.sealed:
        return True
    if before == now["data"]:
        return False
    return any(
        _has_one_reading(prompt.problem)
        and (prompt.problem.text, prompt.problem.reference) != (rollout["problem"], rollout["reference"])
        for rollout, prompt in _logged(stored, data)
    )


def _has_one_reading(problem: Problem) -> bool:
    """Whether the row is so plain that every release reads it alike: its reference is a cell, or GSM8K's last line."""
    roles = [role for role, _ in problem.messages]
    if roles and (roles[-1] != "user" or {*roles} - {"system", "user", "assistant"}):
        return False
    if (reference := problem.reference) is None:
        return True
    cells = (str(value).strip() for value in flatten(problem.row).values())
    marked = "####" in reference or "\\boxed" in reference
    return not marked and any(cell == reference or cell.partition("####")[2].strip() == reference for cell in cells)


def _reread_in_log(stored: StoredRun, data: Dataset[Prompt], folder: ModelFolder) -> Iterator[str]:
    """For a run that recorded no hash of its prompts."""
    for rollout, prompt in _logged(stored, data):
        if prompt.problem.text == rollout["problem"] and list(prompt.ids) != rollout["prompt_ids"]:
            yield "prompts"
        if "turns" not in rollout and folder.tokenizer.decode(rollout["completion_ids"]) != rollout["response"]:
            yield "responses"


def _logged(stored: StoredRun, data: Dataset[Prompt]) -> Iterator[tuple[Mapping[str, Any], Prompt]]:
    """Each logged rollout, with what its row is today."""
    by_row = {row_of(prompt.problem.origin): prompt for prompt in data.train}
    for rollout in stored.folder.stream(ROLLOUTS, RolloutLine):
        if prompt := by_row.get(row_of(rollout["origin"])):
            yield rollout, prompt


def row_of(origin: str) -> str:
    """Without the file's name, since a file may be renamed."""
    return origin.rpartition(", ")[2]


def _prompts_sha256(prompts: Sequence[Prompt]) -> str:
    digest = hashlib.sha256()
    for ids in dict.fromkeys(prompt.ids for prompt in prompts):
        digest.update(struct.pack(f"<{len(ids) + 1}I", len(ids), *ids))
    return digest.hexdigest()
