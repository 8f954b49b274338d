"""Compares sets of real numbers, however they are cut into intervals."""

from functools import cmp_to_key, reduce
from operator import and_, or_

from rlvr.rewards.math.identity import Comparer
from rlvr.rewards.math.limits import Unsupported
from rlvr.rewards.math.tree import INFINITY, MINUS_INFINITY, Combination, Expr, Interval, Region, Scalar


def same_region(a: Region, b: Region, comparer: Comparer) -> bool:
    ends = [*ends_of(a), *ends_of(b)]
    if len({end.unit for end in ends if end.unit}) > 1:
        return False
    if (isinstance(a, Interval) and isinstance(b, Interval)) or any(end.expr.variables for end in ends):
        return _same_parts(a, b, comparer)
    finite = dict.fromkeys(end.expr for end in ends if end.expr not in (INFINITY, MINUS_INFINITY))
    # The ends cut the line into pieces: a gap, a point, a gap, and so on. A region is a bit mask over them.
    places, place, previous = {MINUS_INFINITY: -1}, -1, None
    for end in sorted(finite, key=cmp_to_key(comparer.order)):
        if comparer.order(end, previous or end) or not previous:
            place += 2
        places[end], previous = place, end
    places[INFINITY] = place + 2
    return _mask(a, places) == _mask(b, places)


def _same_parts(a: Region, b: Region, comparer: Comparer) -> bool:
    """Ends with variables have no order, so such regions must be written alike."""
    if isinstance(a, Interval) and isinstance(b, Interval):
        return (
            a.closed == b.closed and comparer.same(a.low.expr, b.low.expr) and comparer.same(a.high.expr, b.high.expr)
        )
    if isinstance(a, Combination) and isinstance(b, Combination) and (a.op, len(a.parts)) == (b.op, len(b.parts)):
        return all(_same_parts(ours, theirs, comparer) for ours, theirs in zip(a.parts, b.parts, strict=True))
    return False


def ends_of(region: Region) -> list[Scalar]:
    if isinstance(region, Interval):
        return [region.low, region.high]
    return [end for part in region.parts for end in ends_of(part)]


def _mask(region: Region, places: dict[Expr, int]) -> int:
    if isinstance(region, Interval):
        first = places[region.low.expr] + (not region.closed[0])
        last = places[region.high.expr] - (not region.closed[1])
        if first > last:
            raise Unsupported("an interval runs backwards")
        return (2 << last) - (1 << first)
    masks = [_mask(part, places) for part in region.parts]
    if region.op == r"\cup":
        return reduce(or_, masks, 0)
    if region.op == r"\setminus":
        return masks[0] & ~reduce(or_, masks[1:])
    common = reduce(and_, masks)
    if region.op == "and" and not common:
        raise Unsupported("`and` between separate ranges may mean their union")
    return common
