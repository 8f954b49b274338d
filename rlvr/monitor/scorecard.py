"""The result of `rlvr eval`, in words."""

from collections.abc import Iterator

from rlvr.errors import excerpt
from rlvr.monitor.summary import describe_accuracy, scored_problems
from rlvr.types import Record

_VALUES_LISTED = 30


def describe_scores(summary: Record, column: str | None) -> Iterator[str]:
    yield from _describe_model(summary, column)
    if "baseline" not in summary:
        return
    yield from _describe_model(summary["baseline"], column)
    change = summary["comparison"]
    gain, low, high = (100 * change[key] for key in ("gain", "gain_low", "gain_high"))
    yield (
        f"Gain over the baseline: {gain:+.1f} points (paired 95% interval {low:+.1f} to {high:+.1f}); "
        f"{change['better']} problems got better and {change['worse']} worse."
    )
    if change["learned_to_box"] is not None:
        yield f"  learned to box  {100 * change['learned_to_box']:+.1f} (where only one of the two boxed an answer)"
        yield f"  got more right  {100 * change['got_more_right']:+.1f} (where both did)"
    if low <= 0 <= high:
        yield "The interval includes 0: these problems do not tell the two models apart."


def _describe_model(scores: Record, column: str | None) -> Iterator[str]:
    how = f"{scores['samples']} at temperature {scores['temperature']:g}" if scores["temperature"] else "greedy"
    yield f"{scores['model']}, {scores['problems']} problems, {how}"
    yield f"  accuracy       {describe_accuracy(scores)}"
    if unscored := scores.get("unscored_problems"):
        yield f"  left out       {unscored} problems that no reward applied to"
    if scores["samples"] > 1:
        yield "  pass@k         " + ", ".join(f"@{k} {rate:.1%}" for k, rate in scores["pass_at"].items())
        if scores["majority_vote"] is not None:
            yield f"  majority vote  {scores['majority_vote']:.1%}"
    yield f"  boxed          {scores['boxed_rate']:.1%}"
    yield f"  truncated      {scores['truncated_share']:.1%}"
    if "tool_calls_mean" in scores:
        yield f"  tool calls     {scores['tool_calls_mean']:.1f} each, {scores['tool_error_share']:.1%} failed"
    yield "  reasons        " + " ".join(f"{reason}={count}" for reason, count in scores["reasons"].items())
    if len(sources := scores.get("sources", {})) > 1:
        yield from _describe_parts("source", sources)
    yield from _describe_parts(column, scores["by"] or {})


def _describe_parts(column: str | None, parts: Record) -> Iterator[str]:
    values = list(parts.items())
    for value, own in values[:_VALUES_LISTED]:
        yield f"  {column} {excerpt(value, 40)}: {describe_accuracy(own)} on {scored_problems(own)}"
    if len(values) > _VALUES_LISTED:
        yield f"  ... and {len(values) - _VALUES_LISTED} more values of {column}"
