"""What a run's records mean, in words."""

from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

Record = Mapping[str, Any]

LOW_SIGNAL_SHARE = 0.25
_STEPS_LISTED = 12


def describe_step(metrics: Record) -> str:
    def show(key: str, spec: str) -> str:
        return "-" if metrics[key] is None else format(metrics[key], spec)

    reasons = " ".join(f"{reason}={count}" for reason, count in metrics["reasons"].items())
    parts = [
        f"reward {show('reward_mean', '.3f')}",
        f"mixed {metrics['mixed_groups']}/{metrics['groups']} ({_silent_groups([metrics])})",
        f"loss {show('policy_loss', '.3g')} grad {show('gradient_norm', '.3g')}{_why_no_gradient(metrics)}",
        reasons,
        f"boxed {show('boxed_rate', '.0%')} length {show('length_mean', '.0f')} "
        f"truncated {show('truncated_share', '.0%')}",
        f"entropy {show('entropy', '.2f')} gap {show('logprob_gap', '.0e')}",
        f"{show('tokens_per_second', '.0f')} tok/s {show('step_seconds', '.1f')}s (sample "
        f"{show('sample_seconds', '.1f')} reward {show('reward_seconds', '.1f')} "
        f"update {show('update_seconds', '.1f')}) {show('peak_memory_gib', '.1f')} GiB",
    ]
    return " | ".join(parts)


def describe_eval(record: Record) -> str:
    return (
        f"eval at step {record['step']}: accuracy {describe_accuracy(record)} on {record['problems']} held-out "
        f"problems, boxed {record['boxed_rate']:.0%}, truncated {record['truncated_share']:.0%}"
    )


def describe_accuracy(record: Record) -> str:
    return f"{record['accuracy']:.1%} (95% interval {record['accuracy_low']:.1%} to {record['accuracy_high']:.1%})"


def best_step(evals: Sequence[Record]) -> int | None:
    """The trained step with the highest development accuracy; the latest of equals, which spares a checkpoint."""
    return max(((each["accuracy"], each["step"]) for each in evals if each["step"]), default=(0, None))[1]


def alarms(metrics: Record) -> list[str]:
    found = []
    if metrics["update_skipped"]:
        found.append(
            f"The gradient of step {metrics['step']} was not finite, so the weights were left as they were. "
            "If this recurs, lower optim.lr or set model.dtype=float32."
        )
    if metrics["logprob_gap_alarm"]:
        found.append(
            f"At step {metrics['step']}, sampler and trainer disagree by {metrics['logprob_gap']:.3g} nats a token, "
            "more than rounding explains, so the gradient is biased. Try rollout.cuda_graphs=false, then "
            "model.dtype=float32."
        )
    return found


def summarise(steps: Sequence[Record], evals: Sequence[Record]) -> list[str]:
    groups, mixed = _total(steps, "groups"), _total(steps, "mixed_groups")
    moved = [each["step"] for each in steps if each["gradient_norm"]]
    gradient = f"non-zero at {_list_steps(moved, len(steps))}" if moved else "non-zero at no step"
    lines = [f"{mixed} of {groups} groups carried signal ({_silent_groups(steps)}); the gradient was {gradient}."]
    if mixed < LOW_SIGNAL_SHARE * groups:
        lines.append(f"That is little signal. {_advice(steps)}")
    for key, event in (
        ("update_skipped", "A non-finite gradient was discarded"),
        ("logprob_gap_alarm", "The sampler-trainer gap raised its alarm"),
    ):
        if hit := [each["step"] for each in steps if each[key]]:
            lines.append(f"{event} at {_list_steps(hit, len(steps))}.")
    rewarded = sum(each["reward_mean"] for each in steps)
    if rewarded > 0 and (share := sum(each.get("unevaluated_share", 0) for each in steps) / rewarded) > 0.1:
        lines.append(
            f"{share:.0%} of the reward went to unevaluated expressions, such as 2+2 for 4. "
            "The model may be echoing the problem: read its rollouts."
        )
    if len(evals) > 1:
        first, last = evals[0], evals[-1]
        lines.append(
            f"Held-out accuracy went from {first['accuracy']:.1%} at step {first['step']} to "
            f"{last['accuracy']:.1%} at step {last['step']} on {last['problems']} problems; the share of boxed "
            f"answers went from {first['boxed_rate']:.0%} to {last['boxed_rate']:.0%}."
        )
    return lines


def _advice(steps: Sequence[Record]) -> str:
    wrong, right = _total(steps, "all_wrong_groups"), _total(steps, "all_right_groups")
    tied = _total(steps, "zero_advantage_groups") - wrong - right
    if tied > max(wrong, right):
        return "The reward rarely tells rollouts apart: make it finer, or raise rollout.temperature."
    if right > wrong:
        return "The problems are too easy for this model: use harder ones."
    advice = []
    if (truncated := fmean(each["truncated_share"] for each in steps)) > 0.25:
        advice.append(f"{truncated:.0%} of rollouts were cut off: raise rollout.max_new_tokens.")
    unboxed = sum(each["reasons"].get("no_answer", 0) for each in steps)
    if (share := unboxed / sum(sum(each["reasons"].values()) for each in steps)) > 0.5:
        advice.append(f"{share:.0%} of rollouts had no boxed answer: show one in prompt.template.")
    advice.append("Try easier problems, a stronger model, or a larger rollout.group_size or train.prompts_per_step.")
    return " ".join(advice)


def _silent_groups(steps: Sequence[Record]) -> str:
    wrong, right = _total(steps, "all_wrong_groups"), _total(steps, "all_right_groups")
    tied = _total(steps, "zero_advantage_groups") - wrong - right
    return f"{wrong} all wrong, {right} all right" + (f", {tied} tied in between" if tied else "")


def _why_no_gradient(metrics: Record) -> str:
    if not metrics["mixed_groups"]:
        return " (no signal: rewards were equal within every group)"
    return "" if metrics["trained_tokens"] else " (no signal: truncated rollouts are masked)"


def _list_steps(numbers: Sequence[int], total: int) -> str:
    if len(numbers) > _STEPS_LISTED:
        return f"{len(numbers)} of {total} steps"
    return f"step{'s' if len(numbers) > 1 else ''} {', '.join(map(str, numbers))}"


def _total(steps: Sequence[Record], key: str) -> int:
    return sum(each[key] for each in steps)
