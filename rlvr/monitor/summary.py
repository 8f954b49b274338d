"""What a run's records mean, in words."""

from collections.abc import Sequence
from math import isfinite
from statistics import fmean

from rlvr.errors import excerpt
from rlvr.monitor.hacking import hacking_signs
from rlvr.monitor.statistics import paired_gains, paired_interval
from rlvr.runs.evals import measured_alike
from rlvr.types import NOT_APPLICABLE, Record

LOW_SIGNAL_SHARE = 0.25
_STEPS_LISTED = _SOURCES_LISTED = 12


def number(record: Record, key: str) -> float | None:
    """Any metric may be missing or null."""
    value = record.get(key)
    return value if isinstance(value, int | float) and isfinite(value) else None


def describe_step(metrics: Record) -> str:
    def show(key: str, spec: str) -> str:
        return "-" if metrics[key] is None else format(metrics[key], spec)

    def optional(label: str, key: str, spec: str) -> str:
        return f" {label} {metrics[key]:{spec}}" if metrics.get(key) else ""

    update = f"loss {show('policy_loss', '.3g')} grad {show('gradient_norm', '.3g')}"
    if "groups" not in metrics:  # a supervised step
        return f"{update} | {metrics['trained_tokens']} tokens {show('step_seconds', '.1f')}s"
    short = " (the batch is short)" if metrics.get("short_batch") else ""
    parts = [
        f"reward {show('reward_mean', '.3f')}{_parts(metrics)}{_sources(metrics, 'reward_mean', '.2f')}",
        f"mixed {metrics['mixed_groups']}/{metrics['groups']} ({_silent_groups([metrics])})"
        f"{optional('rounds', 'rounds', 'd')}{short}",
        f"{update}{optional('clipped', 'clip_share', '.1%')}{optional('kl', 'kl', '.2g')}{_why_no_gradient(metrics)}",
        " ".join(f"{reason}={count}" for reason, count in metrics["reasons"].items()),
        _form(metrics),
        f"entropy {show('entropy', '.2f')} gap {show('logprob_gap', '.0e')}",
        f"{show('tokens_per_second', '.0f')} tok/s {show('step_seconds', '.1f')}s (sample "
        f"{show('sample_seconds', '.1f')} reward {show('reward_seconds', '.1f')} "
        f"update {show('update_seconds', '.1f')}) {show('peak_memory_gib', '.1f')} GiB",
    ]
    return " | ".join(parts)


def describe_eval(record: Record) -> str:
    parts = [f"loss {record['loss']:.4g}"] if "loss" in record else []
    if "accuracy" not in record:
        return f"eval at step {record['step']}: {', '.join(parts)} on {record['problems']} held-out problems"
    parts += [f"accuracy {describe_accuracy(record)} on {scored_problems(record)} held-out problems", _form(record)]
    return f"eval at step {record['step']}: {', '.join(parts)}{_sources(record, 'accuracy', '.1%')}"


def describe_accuracy(record: Record) -> str:
    return f"{record['accuracy']:.1%} (95% interval {record['accuracy_low']:.1%} to {record['accuracy_high']:.1%})"


def scored_problems(record: Record) -> int:
    """Of an evaluation: the problems that its accuracy is about."""
    return record["problems"] - record.get("unscored_problems", 0)


def alarms(metrics: Record) -> list[str]:
    found = []
    if metrics["update_skipped"]:
        found.append(
            f"The gradient of step {metrics['step']} was not finite, so the weights were left as they were. "
            "If this recurs, lower optim.lr or set model.dtype=float32."
        )
    if metrics.get("logprob_gap_alarm"):
        found.append(
            f"At step {metrics['step']}, sampler and trainer disagree by {metrics['logprob_gap']:.3g} nats a token, "
            "more than rounding explains, so the gradient is biased. Try rollout.cuda_graphs=false, then "
            "model.dtype=float32."
        )
    return found


def summarise(steps: Sequence[Record], evals: Sequence[Record]) -> list[str]:
    lines = describe_training(steps, evals)
    lines += describe_loss(alike := measured_alike(evals))
    if len(alike) > 1 and "accuracy" in alike[-1]:
        first, last = alike[0], alike[-1]
        boxed = f"; the share of boxed answers went from {first['boxed_rate']:.0%} to {last['boxed_rate']:.0%}"
        lines.append(
            f"Held-out accuracy went from {first['accuracy']:.1%} at step {first['step']} to {last['accuracy']:.1%} "
            f"at step {last['step']} on {scored_problems(last)} problems{boxed if _about_boxes(last) else ''}."
        )
        lines.append(against_start(first, last))
    elif not evals and "groups" not in steps[0]:  # a supervised run
        lines.append("Nothing was evaluated, so the model may have got worse unseen. Compare with rlvr eval.")
    return lines


def describe_loss(evals: Sequence[Record]) -> list[str]:
    """The held-out loss of rlvr sft."""
    if len(measured := [record for record in evals if "loss" in record]) < 2:
        return []
    first, last, lowest = measured[0], measured[-1], min(reversed(measured), key=lambda record: record["loss"])
    start, end, least = (f"{record['loss']:.4g} at step {record['step']}" for record in (first, last, lowest))
    remark = "" if lowest is last else ", which is WORSE" if lowest is first else f", and was lowest with {least}"
    return [f"Held-out loss went from {start} to {end}{remark}."]


def describe_training(steps: Sequence[Record], evals: Sequence[Record]) -> list[str]:
    signal = _signal(steps) if "groups" in steps[0] else []
    return [*signal, *_incidents(steps), *hacking_signs(steps, evals).values()]


def against_start(first: Record, last: Record) -> str:
    if not (gains := paired_gains(shares_right(first), shares_right(last))):
        return "A reward applied to no problem in both evaluations, so they cannot be compared."
    gain, (low, high) = fmean(gains), paired_interval(gains)
    start = f"it was at step {first['step']}" if first["step"] else "the starting model"
    figures = f"{100 * gain:+.1f} points, paired 95% interval {100 * low:+.1f} to {100 * high:+.1f}"
    if high < 0:
        return f"The model got WORSE than {start} ({figures})."
    if low > 0:
        return f"The model got better than {start} ({figures})."
    outcome = "worse than" if gain < 0 else "better than" if gain > 0 else "the same as"
    return f"The model scored {outcome} {start} ({figures}), which chance can explain."


def shares_right(record: Record) -> list[float | None]:
    """Of an evaluation, by problem. None stands for one that no reward applied to."""
    rights = record["right_by_problem"]
    counts = record.get("scored_by_problem") or [record.get("samples") or 1] * len(rights)
    return [right / scored if scored else None for right, scored in zip(rights, counts, strict=True)]


def _signal(steps: Sequence[Record]) -> list[str]:
    groups, mixed = _total(steps, "groups"), _total(steps, "mixed_groups")
    moved = [metrics["step"] for metrics in steps if metrics["gradient_norm"]]
    gradient = f"non-zero at {_list_steps(moved, len(steps))}" if moved else "non-zero at no step"
    lines = [f"{mixed} of {groups} groups carried signal ({_silent_groups(steps)}); the gradient was {gradient}."]
    if mixed < LOW_SIGNAL_SHARE * groups:
        lines.append(f"That is little signal. {advice(steps)}")
    return lines


def _incidents(steps: Sequence[Record]) -> list[str]:
    lines = []
    for key, event in (
        ("update_skipped", "A non-finite gradient was discarded"),
        ("logprob_gap_alarm", "The sampler-trainer gap raised its alarm"),
        ("short_batch", "Dynamic sampling reached train.max_rounds with a short batch"),
        ("hacking_alarm", "The reward-hacking alarm was raised"),
    ):
        if hit := [metrics["step"] for metrics in steps if metrics.get(key)]:
            lines.append(f"{event} at {_list_steps(hit, len(steps))}.")
    # Counted in rollouts, since weights and other components scale the reward.
    unevaluated = sum(metrics.get("unevaluated_share", 0) for metrics in steps)
    right = max(unevaluated, sum(metrics.get("success_rate") or 0 for metrics in steps))
    if unevaluated > 0.1 * right:
        lines.append(
            f"{unevaluated / right:.0%} of the right answers were unevaluated expressions, such as 2+2 for 4. "
            "The model may be echoing the problem: read its rollouts."
        )
    return lines


def advice(steps: Sequence[Record]) -> str:
    """The remedy that fits the way in which groups lack signal."""
    wrong, right = _total(steps, "all_wrong_groups"), _total(steps, "all_right_groups")
    rewarded = sum(metrics.get("rewarded_wrong_groups", 0) for metrics in steps)
    select = ["train.curriculum=true spends fewer rollouts on such problems, and train.max_rounds=4 refills the batch."]
    if "rounds" in steps[0] or not _total(steps, "mixed_groups"):  # it is being done, or there is nothing to select
        select = []
    success = fmean([metrics["success_rate"] for metrics in steps if metrics["success_rate"] is not None] or [0])
    remedies = []
    if (unscored := _reason_share(steps, NOT_APPLICABLE.reason)) > 0.5:
        return f"No reward applied to {unscored:.0%} of rollouts: check where your rewards return None."
    if right > wrong and success > 0.5:
        return " ".join(["The problems are too easy for this model: use harder ones.", *select])
    if rewarded > wrong / 2:
        remedies.append(
            f"Groups tie above a reward of 0 while {success:.0%} of rollouts succeed, so the reward pays for something "
            "else: make it finer, or raise rollout.temperature."
        )
    if (truncated := fmean(metrics["truncated_share"] for metrics in steps)) > 0.25:
        remedies.append(f"{truncated:.0%} of rollouts were cut off: raise rollout.max_new_tokens.")
    if (share := _reason_share(steps, "no_answer")) > 0.5:
        remedies.append(f"{share:.0%} of rollouts had no boxed answer: show one in the prompt, or start with rlvr sft.")
    remedies.append("Try easier problems, a stronger model, or a larger rollout.group_size.")
    return " ".join([*remedies, *select])


def _reason_share(steps: Sequence[Record], reason: str) -> float:
    """Under several rewards, a reason has its component's name in front."""
    counts = [pair for metrics in steps for pair in metrics["reasons"].items()]
    return sum(count for name, count in counts if name.rpartition(":")[2] == reason) / sum(count for _, count in counts)


def _parts(metrics: Record) -> str:
    named = {**metrics.get("components", {}), **metrics.get("monitors", {})}
    shown = {"success": metrics["success_rate"], **named} if named else {}
    return "".join(f" {name} {value:.2f}" for name, value in shown.items() if value is not None)


def _sources(record: Record, key: str, spec: str) -> str:
    sources = record.get("sources", {})
    shown = ", ".join(f"{excerpt(name, 30)} {figures[key]:{spec}}" for name, figures in sources.items())
    return f" ({shown})" if 1 < len(sources) <= _SOURCES_LISTED else ""


def _form(record: Record) -> str:
    turns = f"turns {record['turns_mean']:.1f} " if "turns_mean" in record else ""
    if "tool_calls_mean" in record:
        turns += f"tool calls {record['tool_calls_mean']:.1f} ({record['tool_error_share']:.0%} failed) "
    boxed = f"boxed {record['boxed_rate']:.0%} " if _about_boxes(record) else ""
    return f"{turns}{boxed}length {record['length_mean']:.0f} truncated {record['truncated_share']:.0%}"


def _about_boxes(record: Record) -> bool:
    """A task that never asks for a box is not told that it has none."""
    return record["boxed_rate"] > 0 or any(reason.endswith("no_answer") for reason in record["reasons"])


def _silent_groups(steps: Sequence[Record]) -> str:
    wrong, right = _total(steps, "all_wrong_groups"), _total(steps, "all_right_groups")
    tied = _total(steps, "zero_advantage_groups") - wrong - right
    return f"{wrong} all wrong, {right} all right" + (f", {tied} tied or unscored" if tied else "")


def _why_no_gradient(metrics: Record) -> str:
    if metrics["reward_mean"] is None:
        return " (no signal: no reward applied)"
    if not metrics["mixed_groups"]:
        return " (no signal: rewards were equal within every group)"
    return "" if metrics["trained_tokens"] else " (no signal: truncated rollouts are masked)"


def _list_steps(numbers: Sequence[int], total: int) -> str:
    if len(numbers) > _STEPS_LISTED:
        return f"{len(numbers)} of {total} steps"
    return f"step{'s' if len(numbers) > 1 else ''} {', '.join(map(str, numbers))}"


def _total(steps: Sequence[Record], key: str) -> float:
    return sum(metrics[key] for metrics in steps)
