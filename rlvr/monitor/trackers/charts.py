"""What a tracker shows of a run: metric names in groups, and a table of sample rollouts."""

import re
from collections.abc import Iterable, Mapping
from math import ceil
from typing import Any

from rlvr.config import flatten
from rlvr.monitor.rollouts import first_mixed_group, was_scored
from rlvr.types import Record

_GROUPS = {
    "reward": "reward_mean success_rate boxed_rate unevaluated_share exploit_share hacking_alarm",
    "signal": "groups mixed_groups zero_advantage_groups all_wrong_groups all_right_groups "
    "rewarded_wrong_groups rounds short_batch",
    "responses": "length_mean truncated_share entropy turns_mean tool_calls_mean tool_error_share",
    "update": "policy_loss gradient_norm update_skipped trained_tokens learning_rate clip_share kl logprob_gap "
    "logprob_gap_alarm",
    "speed": "tokens_per_second sampled_tokens prefill_tokens decode_passes peak_memory_gib",
}
TABLE = "samples/rollouts"
COLUMNS = ("step", "reward", "reason", "problem", "response", "extracted", "reference")
# Each ends its kind of row, so a tracker's newest values of the two say how much of the run it has.
TRAIN_STEP, EVAL_STEP = "train/step", "eval/step"
_SAMPLED_STEPS, _SAMPLED_ROLLOUTS = 20, 8
# A reward may write anything as its reason, the reference too. A label is `no_answer`, or `component:no_answer`.
_LABEL = re.compile(r"([^\W\d]\w*:)*[a-z_]{1,40}")

Row = dict[str, float]


def step_row(metrics: Record, with_text: bool = False) -> Row:
    row = {chart_name(key): value for key, value in _numbers(metrics, with_text).items()}
    return row | {TRAIN_STEP: metrics["step"]}


def eval_row(record: Record, with_text: bool = False) -> Row:
    row = {key if key == "step" else f"eval/{key}": value for key, value in _numbers(record, with_text).items()}
    return row | {EVAL_STEP: record["step"]}


def chart_name(key: str) -> str:
    """A key of metrics.jsonl, with its group in front."""
    if key == "step" or "/" in key:
        return key
    usual = "speed" if key.endswith("_seconds") else "other"
    return f"{next((group for group, keys in _GROUPS.items() if key in keys.split()), usual)}/{key}"


def is_sampled(step: int, steps: int) -> bool:
    return step in (1, steps) or step % ceil(steps / _SAMPLED_STEPS) == 0


def sample_rows(rollouts: Iterable[Record]) -> list[list[Any]]:
    """From one step's rollouts."""
    # W&B refuses a column of mixed types.
    return [
        [
            rollout["step"],
            float(rollout["reward"]) if was_scored(rollout) else None,
            *(_utf8(str(rollout.get(key) or "")) for key in COLUMNS[2:]),
        ]
        for rollout in first_mixed_group(rollouts)[:_SAMPLED_ROLLOUTS]
    ]


def _numbers(record: Record, with_text: bool) -> Row:
    shown = {
        key: _labelled(value) if key.endswith("reasons") and not with_text else value for key, value in record.items()
    }
    return {
        _utf8(key).replace(".", "/"): int(value) if isinstance(value, bool) else value
        for key, value in flatten(shown).items()
        if isinstance(value, int | float)
    }


def _labelled(counts: Record) -> Record:
    return {
        name: _labelled(count) if isinstance(count, Mapping) else count
        for name, count in counts.items()
        if isinstance(count, Mapping) or _LABEL.fullmatch(name)
    }


def _utf8(text: str) -> str:
    """JSON data may hold half of a surrogate pair, which no tracker can store."""
    return text.encode(errors="backslashreplace").decode()
