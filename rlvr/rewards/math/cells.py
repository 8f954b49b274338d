r"""Cuts the domain of two formulas into cells, in each of which both are smooth, so that one point speaks for a cell.

That needs every corner. Those of \lvert x^2-2 \rvert can be worked out, and those of \lvert \sin(x/100) \rvert are too
many. So such a part becomes a variable of its own: formulas that agree whatever its value is agree at its true value.
"""

from collections.abc import Iterator, Mapping, Sequence
from fractions import Fraction
from typing import Protocol

from rlvr.rewards.math.corners import CornerFinder
from rlvr.rewards.math.limits import Budget
from rlvr.rewards.math.shapes import STEPS, has_pieces, is_positive
from rlvr.rewards.math.tree import Expr, apply, difference, number, variable

_BY_SINE_AND_COSINE = {"tan": ("sin", "cos"), "cot": ("cos", "sin"), "sec": (None, "cos"), "csc": (None, "sin")}
_WHOLE_NUMBERS = frozenset(map(Fraction, range(-1, 8)))


class Formulas(Protocol):
    """What `identity.Comparer` knows of them."""

    budget: Budget

    def same(self, a: Expr, b: Expr) -> bool: ...

    def factor(self, a: Expr, b: Expr) -> tuple[int, Expr] | None: ...

    def estimate(self, constant: Expr) -> Fraction | None: ...


def cut(a: Expr, b: Expr, formulas: Formulas) -> tuple[Expr, Expr, dict[str, set[Fraction]]]:
    """The formulas with their new variables, and the corners of each variable that has any."""
    a, b = (_by_sine_and_cosine(side) for side in (a, b))
    while True:
        nodes = [node for side in (a, b) for node in side.walk() if node.variables]
        formulas.budget.spend(4 * len(nodes))
        pieces = list(dict.fromkeys(filter(has_pieces, nodes)))
        corners, unknown = _corners(pieces, formulas)
        if not unknown:
            return a, b, corners
        names = a.variables | b.variables
        new = variable(next(name for count in range(len(names) + 1) if (name := f"@{count}") not in names))
        multiples = _multiples(unknown, new, formulas)
        a, b = (_replaced(side, multiples) for side in (a, b))


def _corners(pieces: Sequence[Expr], formulas: Formulas) -> tuple[dict[str, set[Fraction]], list[Expr]]:
    """The corners by variable, and the parts whose corners cannot be worked out."""
    corners: dict[str, set[Fraction]] = {}
    unknown = []
    for piece in pieces:
        inside = piece.args[0]
        if piece.op in STEPS:
            unknown.append(piece)
            continue
        if piece.op == "power" and not inside.variables:  # (-1)^n changes at the whole numbers
            for name in piece.variables:
                corners.setdefault(name, set()).update(_WHOLE_NUMBERS)
        is_inverse = piece.op.startswith("arc")
        levels = (0, 1, -1) if is_inverse and piece.op not in ("arctan", "arccot") else (0,)
        for part in [inside] if is_inverse else _factors(inside):
            name = min(part.variables)
            finder = CornerFinder(name, formulas.estimate, formulas.budget)
            found = [finder.every_corner(difference(part, number(level))) for level in levels]
            if None in found:
                unknown.append(part)
            else:
                corners.setdefault(name, set()).update(*filter(None, found))
    return corners, list(dict.fromkeys(unknown))


def _factors(expr: Expr) -> Iterator[Expr]:
    """The parts whose signs settle its sign."""
    if not expr.variables or is_positive(expr):
        return
    if expr.op in ("product", "quotient", "negative", "abs"):
        for arg in expr.args:
            yield from _factors(arg)
    elif expr.op == "power" and not expr.args[1].variables:
        yield from _factors(expr.args[0])
    else:
        yield expr


def _multiples(parts: Sequence[Expr], new: Expr, formulas: Formulas) -> dict[Expr, Expr]:
    """The first part, and those that are a constant times it, in terms of the new variable."""
    first, *others = parts
    multiples = {first: new}
    for part in others:
        if first.op in STEPS or part.op in STEPS:
            if part.op == first.op and formulas.same(*part.args, *first.args):
                multiples[part] = new
        elif part.variables == first.variables and (factor := formulas.factor(part, first)):
            multiples[part] = apply("product", factor[1], new)
    return multiples


def _replaced(expr: Expr, replacements: Mapping[Expr, Expr]) -> Expr:
    for old, new in replacements.items():
        if expr == old:
            return new
    return apply(expr.op, *(_replaced(arg, replacements) for arg in expr.args)) if expr.args else expr


def _by_sine_and_cosine(expr: Expr) -> Expr:
    """Arguments are left as they are, since a tangent of a tangent would double them at every level."""
    if expr.op in _BY_SINE_AND_COSINE:
        return apply("quotient", *(apply(op, *expr.args) if op else number(1) for op in _BY_SINE_AND_COSINE[expr.op]))
    return apply(expr.op, *map(_by_sine_and_cosine, expr.args)) if expr.args else expr
