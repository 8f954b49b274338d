"""The audit's checks of the logs. Each reads them a step at a time, and yields what it finds wrong."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby
from statistics import mean, stdev
from typing import Any

from rlvr.config import Config
from rlvr.errors import excerpt
from rlvr.model.folder import ModelFolder
from rlvr.rewards.reward import Reward
from rlvr.rollout import encode_prompt
from rlvr.runs.folder import METRICS, ROLLOUTS, RunFolder
from rlvr.runs.metrics import batch_metrics
from rlvr.tasks.dataset import batch_at
from rlvr.types import Completion, Group, Problem, Prompt, Rollout, Verdict

Record = Mapping[str, Any]


def place(record: Record) -> str:
    return f"step {record['step']}, group {record['group']}"


def counts(run: RunFolder, config: Config, reached: int) -> Iterator[str]:
    """`reached` is the newest checkpoint's step."""
    steps = [record["step"] for record in run.stream(METRICS)]
    last = max([reached, *steps])
    if steps != list(range(1, len(steps) + 1)) or len(steps) != last or last > config.train.steps:
        yield f"{METRICS} does not hold steps 1 to {min(last, config.train.steps)}, once each and in order"
    found = Counter((record["step"], record["group"]) for record in run.stream(ROLLOUTS))
    for step in steps:
        for group in range(config.train.prompts_per_step):
            if (count := found.pop((step, group), 0)) != config.rollout.group_size:
                yield f"step {step}, group {group} has {count} rollouts, not {config.rollout.group_size}"
    for step, group in found:
        if not step == last + 1 <= config.train.steps:  # a step's rollouts are written before its metrics
            yield f"step {step}, group {group} is not part of this run"


def texts(run: RunFolder, config: Config, folder: ModelFolder) -> Iterator[str]:
    limit, tokenizer = config.rollout.max_new_tokens, folder.tokenizer
    for records in _groups(run):
        prompt = encode_prompt(_problem(records[0]), config.prompt, folder, limit)
        for record in records:
            ids = record["completion_ids"]
            if _problem(record) != _problem(records[0]):
                yield f"{place(record)}: its rollouts are not of one problem"
            if isinstance(prompt, str) or prompt.ids != tuple(record["prompt_ids"]):
                yield f"{place(record)}: prompt_ids do not spell the problem's prompt"
            if tokenizer.decode(ids) != record["response"]:
                yield f"{place(record)}: completion_ids do not spell {excerpt(record['response'])}"
            stops = [token in tokenizer.stop_ids for token in ids]
            ended = len(ids) == limit if record["truncated"] else len(ids) <= limit
            if any(stops[:-1]) or stops[-1] == record["truncated"] or not ended:
                yield f"{place(record)}: a completion does not end at its first stop token or at the cap"


def problems(run: RunFolder, config: Config, train: Sequence[Prompt]) -> Iterator[str]:
    for record, due in _with_problems(run, config, train):
        if (record["problem"], record["reference"]) != (due.text, due.reference):
            yield f"{place(record)}: the problem or its reference is not that of {due.origin}"


def rewards(run: RunFolder, config: Config, reward: Reward, train: Sequence[Prompt] | None) -> Iterator[str]:
    """Without `train`, the problems are taken from the log, which has their references but not their rows."""
    for record, problem in _with_problems(run, config, train):
        objection = reward.objection(problem.reference)
        if objection or (verdict := reward.score(record["response"], problem)) != _verdict(record):
            now = objection or f"it scores {verdict.reward:g} ({verdict.reason})"
            yield f"{place(record)}: {excerpt(record['response'])} has {record['reward']} ({record['reason']}); {now}"


def advantages(run: RunFolder) -> Iterator[str]:
    for records in _groups(run):
        values = [record["reward"] for record in records]
        centre, spread = mean(values), stdev(values) if len(values) > 1 else 0.0
        for record in records:
            expected = (record["reward"] - centre) / (spread + 1e-4) if spread else 0.0
            if not math.isclose(record["advantage"], expected, abs_tol=1e-9 if spread else 0):
                yield f"{place(record)}: an advantage is {record['advantage']:.6g}, not {expected:.6g}"


def metrics(run: RunFolder) -> Iterator[str]:
    logged = {record["step"]: record for record in run.stream(METRICS)}
    for step, of_step in groupby(_groups(run), lambda records: records[0]["step"]):
        record, expected = logged[step], batch_metrics([_group(records) for records in of_step])
        for key, value in expected.items():
            if record[key] != value and not (isinstance(value, float) and math.isclose(record[key], value)):
                yield f"step {step}: {key} is {record[key]}, and the rollouts give {value}"
        if not expected["mixed_groups"] and (record["gradient_norm"], record["policy_loss"]) != (0, 0):
            yield f"step {step} has a loss or a gradient, but no mixed group"


def _groups(run: RunFolder) -> Iterator[list[Record]]:
    """Of the steps that have their metrics; a kill may have left part of one more."""
    steps = {record["step"] for record in run.stream(METRICS)}
    for (step, _), records in groupby(run.stream(ROLLOUTS), lambda record: (record["step"], record["group"])):
        if step in steps:
            yield list(records)


def _with_problems(run: RunFolder, config: Config, train: Sequence[Prompt] | None) -> Iterator[tuple[Record, Problem]]:
    for step, of_step in groupby(_groups(run), lambda records: records[0]["step"]):
        due = batch_at(train, step, config.train.prompts_per_step, config.shuffle_seed) if train else None
        for record in (record for records in of_step for record in records):
            yield record, due[record["group"]].problem if due else _problem(record)


def _problem(record: Record) -> Problem:
    messages = tuple((role, content) for role, content in record.get("messages", ()))
    return Problem(record["problem"], record["reference"], {}, record["origin"], messages)


def _verdict(record: Record) -> Verdict:
    return Verdict(record["reward"], record["reason"], record["extracted"], record["unevaluated"])


def _group(records: Sequence[Record]) -> Group:
    rollouts = (
        Rollout(Completion(tuple(each["completion_ids"]), (), (), each["truncated"]), each["response"], _verdict(each))
        for each in records
    )
    return Group(Prompt(_problem(records[0]), tuple(records[0]["prompt_ids"])), tuple(rollouts))
