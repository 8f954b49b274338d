"""What W&B shows of a run: metric names in groups, and a table of sample rollouts."""

from collections.abc import Iterable
from itertools import groupby
from math import ceil
from typing import Any

from rlvr.config import flatten
from rlvr.types import Record

_GROUPS = {
    "reward": "reward_mean success_rate boxed_rate unevaluated_share exploit_share hacking_alarm",
    "signal": "groups mixed_groups zero_advantage_groups all_wrong_groups all_right_groups rounds short_batch",
    "responses": "length_mean truncated_share entropy turns_mean",
    "update": "policy_loss gradient_norm update_skipped trained_tokens learning_rate clip_share kl logprob_gap "
    "logprob_gap_alarm",
    "speed": "tokens_per_second sampled_tokens peak_memory_gib",
}
TABLE = "samples/rollouts"
COLUMNS = ("step", "reward", "reason", "problem", "response", "extracted", "reference")
_SAMPLED_STEPS, _SAMPLED_ROLLOUTS = 20, 8


def step_row(metrics: Record) -> dict[str, Any]:
    return {chart_name(key): value for key, value in _numbers(metrics).items()}


def eval_row(record: Record) -> dict[str, Any]:
    return {key if key == "step" else f"eval/{key}": value for key, value in _numbers(record).items()}


def chart_name(key: str) -> str:
    """A key of metrics.jsonl, with its group in front."""
    if key == "step" or "/" in key:
        return key
    usual = "speed" if key.endswith("_seconds") else "other"
    return f"{next((group for group, keys in _GROUPS.items() if key in keys.split()), usual)}/{key}"


def is_sampled(step: int, steps: int) -> bool:
    return step in (1, steps) or step % ceil(steps / _SAMPLED_STEPS) == 0


def sample_rows(rollouts: Iterable[Record]) -> list[list[Any]]:
    """From one step's rollouts, its first mixed group, or failing that its first group."""
    groups = [list(group) for _, group in groupby(rollouts, key=lambda rollout: rollout["group"])]
    chosen = max(groups, key=lambda group: len({rollout["reward"] for rollout in group}) > 1, default=[])
    # W&B refuses a column of mixed types.
    return [
        [rollout["step"], float(rollout["reward"]), *(str(rollout.get(key) or "") for key in COLUMNS[2:])]
        for rollout in chosen[:_SAMPLED_ROLLOUTS]
    ]


def _numbers(record: Record) -> dict[str, float]:
    return {
        key.replace(".", "/"): int(value) if isinstance(value, bool) else value
        for key, value in flatten(record).items()
        if isinstance(value, int | float)
    }
