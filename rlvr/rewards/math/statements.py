"""Gives a meaning to parts joined by relations, commas, `and` and `or`."""

import re
from collections.abc import Sequence
from dataclasses import replace

from rlvr.rewards.math.limits import Unsupported
from rlvr.rewards.math.tree import (
    INFINITY,
    MINUS_INFINITY,
    Answer,
    Chain,
    Collection,
    Combination,
    Inequality,
    Interval,
    Labelled,
    Matrix,
    Region,
    Scalar,
    Tuple,
    Word,
    difference,
    variable,
)

REAL_LINE = Interval(Scalar(MINUS_INFINITY), Scalar(INFINITY), (False, False))
_MIRRORED = {">": "<", r"\ge": r"\le"}


def as_scalar(answer: Answer) -> Scalar:
    if isinstance(answer, Word) and answer.product:
        return Scalar(answer.product)
    if not isinstance(answer, Scalar):
        raise Unsupported("a number or formula is needed where something else stands")
    return answer


def interval(low: Answer, high: Answer, closed: tuple[bool, bool], bracketed: bool = False) -> Interval:
    ends = as_scalar(low), as_scalar(high)
    for end, included, unreachable in zip(ends, closed, (INFINITY, MINUS_INFINITY), strict=True):
        if end.expr == unreachable or (included and end.expr in (INFINITY, MINUS_INFINITY)):
            raise Unsupported("infinity is on the wrong side of an interval, or inside it")
    return Interval(*ends, closed, bracketed)


def as_region(answer: Answer) -> Region:
    match answer:
        case Interval() | Combination():
            return answer
        case Tuple((low, high), round=True):
            return interval(low, high, (False, False), bracketed=True)
        case Collection(items, braced=True):
            return Combination(r"\cup", tuple(interval(item, item, (True, True)) for item in items))
    raise Unsupported("a set of numbers is needed where something else stands")


def labelled(name: str, value: Answer) -> Answer:
    if isinstance(value, Scalar) and name in value.expr.variables:  # x = 2x + 3 names nothing
        return Chain((Scalar(variable(name)), value))
    if isinstance(value, Collection) and value.items:
        return replace(value, items=tuple(Labelled(name, item) for item in value.items))
    return Labelled(name, value)


def equality(sides: Sequence[Answer]) -> Answer:
    match sides:
        case [Tuple(names), Tuple(values) as point] if len(names) == len(values) and all(map(_name_of, names)):
            pairs = zip(names, values, strict=True)
            return replace(point, items=tuple(Labelled(_name_of(name), value) for name, value in pairs))
        case [Scalar(spelling=name), Matrix() as matrix] if re.fullmatch(r"[A-Z]+(\^(T|\{(-1|T)\}))?", name):
            return Labelled(re.sub("[{}]", "", name), matrix)
        case [value, last] if _name_of(last):
            return labelled(_name_of(last), value)
    return Chain(tuple(sides))


def inequality(sides: Sequence[Answer], signs: Sequence[str]) -> Answer:
    """A region if it bounds one variable, else a half-plane or the like."""
    if all(sign in _MIRRORED for sign in signs):
        sides, signs = sides[::-1], [_MIRRORED[sign] for sign in signs[::-1]]
    scalars = [as_scalar(side) for side in sides]
    names, closed = [_name_of(side) for side in sides], [sign == r"\le" for sign in signs]
    constant = [not scalar.expr.variables for scalar in scalars]
    if list(signs) == [r"\ne"] and names[0] and constant[1]:
        return Labelled(names[0], excluding([scalars[1]]))
    if len(signs) > 2 or not set(signs) <= {"<", r"\le"}:
        raise Unsupported("these relations cannot be chained")
    if len(signs) == 2:
        if not names[1] or names[1] in scalars[0].expr.variables | scalars[2].expr.variables:
            raise Unsupported("the middle of a double inequality is not a lone variable")
        return Labelled(names[1], interval(scalars[0], scalars[2], (closed[0], closed[1])))
    if names[0] and constant[1]:
        return Labelled(names[0], interval(REAL_LINE.low, scalars[1], (False, closed[0])))
    if names[1] and constant[0]:
        return Labelled(names[1], interval(scalars[0], REAL_LINE.high, (closed[0], False)))
    if all(constant) or any(scalar.unit for scalar in scalars):
        raise Unsupported("the inequality has no variable, or has units")
    return Inequality(difference(scalars[1].expr, scalars[0].expr), strict=not closed[0])


def excluding(points: Sequence[Answer]) -> Combination:
    return Combination(r"\setminus", (REAL_LINE, as_region(Collection(tuple(points), braced=True))))


def listing(items: Sequence[Answer], separators: set[str]) -> Answer:
    """One item, a region, solutions for one unknown, or one solution for several."""
    if len(items) == 1:
        return items[0]
    if {",", ";"} <= separators or {"or", "and"} <= separators:
        raise Unsupported("it is unclear how the list is grouped")
    names = [item.name for item in items if isinstance(item, Labelled)]
    values = [item.value if isinstance(item, Labelled) else item for item in items]
    if len(set(names)) > 1:
        if len(set(names)) < len(items) or ("or" in separators and len({stem(name) for name in names}) > 1):
            raise Unsupported("it is unclear which values belong together")
        return Collection(tuple(items))
    if any(isinstance(value, Interval | Combination) for value in values):
        region = _joint_region(items, values, separators)
        if region:
            return Labelled(names[0], region) if names else region
    if "or" in separators and any(isinstance(item, Word | Inequality | Chain) for item in items):
        raise Unsupported("`or` offers a choice")
    return Collection(tuple(Labelled(names[0], value) for value in values) if names else tuple(values))


def stem(name: str) -> str:
    return name.partition("_")[0]


def _joint_region(items: Sequence[Answer], values: Sequence[Answer], separators: set[str]) -> Region | None:
    if all(_excludes_points(value) for value in values) and "or" not in separators:  # x != 1, x != 2
        return Combination(r"\cap", tuple(map(as_region, values)))
    if _excludes_points(values[0]) and not any(isinstance(item, Labelled) for item in items[1:]):  # x != 1, 2
        if "or" in separators:
            raise Unsupported("it is unclear what `or` joins")
        return Combination(r"\cap", (as_region(values[0]), excluding(values[1:])))
    if "or" in separators:
        parts = (Collection((value,), braced=True) if isinstance(value, Scalar) else value for value in values)
        return Combination(r"\cup", tuple(map(as_region, parts)))
    if separators == {"and"} and all(isinstance(item, Labelled) for item in items):
        return Combination("and", tuple(map(as_region, values)))
    return None


def _excludes_points(value: Answer) -> bool:
    return isinstance(value, Combination) and value.op == r"\setminus" and value.parts[0] == REAL_LINE


def _name_of(answer: Answer) -> str:
    """The name of a lone variable, else the empty string."""
    expr = answer.product if isinstance(answer, Word) else answer.expr if isinstance(answer, Scalar) else None
    has_unit = isinstance(answer, Scalar) and answer.unit
    return min(expr.variables) if expr and expr.op == "variable" and not has_unit else ""
