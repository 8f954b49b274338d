"""Decides whether two formulas are the same function, by evaluating both at some points. This is no proof.

The points come from a hash of the two answers, so they are the same on every run, yet no answer can be built to fit
them. Smooth formulas that agree at one such point agree everywhere. Roots, absolute values and the like split a formula
into pieces, so they get points of every sign, beyond their constants, and between their corners. Those points can
still miss a piece, so version 2 goes on to a point in each of the `cells`.
"""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from fractions import Fraction
from functools import partial
from itertools import pairwise, product
from typing import TypeVar

from rlvr.rewards.math.arithmetic import Imprecise, Undefined, Value
from rlvr.rewards.math.cells import cut
from rlvr.rewards.math.corners import CornerFinder
from rlvr.rewards.math.evaluation import Evaluator, Point
from rlvr.rewards.math.limits import MAX_PRECISION_BITS, Budget, Unsupported
from rlvr.rewards.math.rules import Rules
from rlvr.rewards.math.shapes import PERIODIC, STEPS, bends_only_at_zero, grows_fast, has_pieces
from rlvr.rewards.math.tree import INFINITY, MINUS_INFINITY, Expr, apply, difference, number

_T = TypeVar("_T")
_AGREEMENTS = 2
_NO_VALUE = "it has no value"


class Comparer:
    def __init__(self, seed: str, budget: Budget, rules: Rules) -> None:
        self._seed = hashlib.blake2b(seed.encode(errors="replace")).digest()
        self.budget = budget
        self.rules = rules
        self._evaluator = Evaluator(384, budget)

    def same(self, a: Expr, b: Expr) -> bool:
        self.budget.spend(3)
        if a.op == b.op == "number" or a in (INFINITY, MINUS_INFINITY) or b in (INFINITY, MINUS_INFINITY):
            return a == b
        if not self._same_steps(a, b):
            return False
        agreements, identical = 0, a == b
        for point in self._points(a, b):
            agrees = self._settle(partial(_has_value, a, point) if identical else partial(_agree, a, b, point))
            if agrees is False or (agrees and identical):
                return agrees
            agreements += bool(agrees)
        if agreements < (_AGREEMENTS if a.variables | b.variables else 1):
            raise Unsupported(_NO_VALUE)
        return not (self.rules.every_cell and a.variables | b.variables) or self._same_in_every_cell(a, b)

    def order(self, a: Expr, b: Expr) -> int:
        """The sign of a - b, for real constants."""
        self.budget.spend(3)
        if a.op == b.op == "number":
            return (a.value > b.value) - (a.value < b.value)
        signs = [self._settle(partial(_sign, formula, {})) for formula in (a, difference(a, b))]
        if signs[0] is None or signs[1] is None:
            raise Unsupported("the end of an interval is not a real number")
        return signs[1]

    def factor_sign(self, a: Expr, b: Expr) -> int:
        """The sign of the constant c for which a = c b, or 0 if there is none."""
        factor = self.factor(a, b)
        return factor[0] if factor else 0

    def factor(self, a: Expr, b: Expr) -> tuple[int, Expr] | None:
        """That sign, and c."""
        both = apply("product", a, b)
        for point in self._points(a, b):
            if sign := self._settle(partial(_sign, both, point)):
                at_a, at_b = _substituted(a, point), _substituted(b, point)
                holds = a == b or self.same(apply("product", a, at_b), apply("product", b, at_a))
                return (sign, apply("quotient", at_a, at_b)) if holds else None
        return None

    def estimate(self, constant: Expr) -> Fraction | None:
        return self._settle(partial(_estimate, constant, {}))

    def depends_on(self, expr: Expr, name: str) -> bool:
        """Whether the variable does more than cancel."""
        for point in self._points(expr, expr):
            if self._settle(partial(_has_value, expr, point)):
                moved = _substituted(expr, {**point, name: point[name] * (1 + self._draw("move") / 1024)})
                return not self._settle(partial(_agree, expr, moved, point))
        return False

    def _same_in_every_cell(self, a: Expr, b: Expr) -> bool:
        nodes = [node for side in (a, b) for node in side.walk() if node.variables]
        if any(map(has_pieces, nodes)):
            a, b, corners = cut(a, b, self)
            names = sorted(a.variables | b.variables)
            values = [self._one_in_each_cell(name, sorted(corners.get(name, ()))) for name in names]
            points: Iterator[Point] = (dict(zip(names, cell, strict=True)) for cell in product(*values))
        else:  # the one cell is all there is, so it is met at other scales
            names = sorted(a.variables | b.variables)
            scales = [Fraction(1, 8)] if any(map(grows_fast, nodes)) else [Fraction(-1, 1024), Fraction(1024)]
            points = ({name: self._draw(name, "scale") * scale for name in names} for scale in scales)
        return all(self._settle(partial(_agree, a, b, point)) is not False for point in points)

    def _one_in_each_cell(self, name: str, corners: Sequence[Fraction]) -> list[Fraction]:
        edges = [corners[0] - 1, *corners, corners[-1] + 1] if corners else [Fraction(0), Fraction(2)]
        return [low + (high - low) * self._draw(name, "cell", at) / 3 for at, (low, high) in enumerate(pairwise(edges))]

    def _settle(self, question: Callable[[Evaluator], _T]) -> _T:
        """Asks again until the precision is as high as the numbers that were met call for."""
        while True:
            evaluator = self._evaluator
            evaluator.restart()
            try:
                result = question(evaluator)
                if evaluator.needed_bits <= evaluator.bits:
                    return result
                bits = evaluator.needed_bits + 128
            except Imprecise:
                bits = max(evaluator.needed_bits, 2 * evaluator.bits)
            if bits > MAX_PRECISION_BITS:
                raise Unsupported("it needs too many digits to check")
            self._evaluator = Evaluator(bits, self.budget)

    def _same_steps(self, a: Expr, b: Expr) -> bool:
        r"""Points would miss the gap between \lfloor x \rfloor and \lfloor x + 0.001 \rfloor, so steps must pair."""
        ours, theirs = ([node for node in side.walk() if node.op in STEPS and node.variables] for side in (a, b))
        return all(
            any(node.op == other.op and self.same(*node.args, *other.args) for other in others)
            for nodes, others in ((ours, theirs), (theirs, ours))
            for node in nodes
        )

    def _draw(self, *key: object) -> Fraction:
        """A number between 1 and 2."""
        self.budget.spend(8)
        digest = hashlib.blake2b(repr(key).encode(), key=self._seed, digest_size=4).digest()
        return 1 + Fraction(int.from_bytes(digest) | 1, 2**32)

    def _points(self, a: Expr, b: Expr) -> Iterator[Point]:
        names = sorted(a.variables | b.variables)
        if not names:
            yield {}
            return

        def point(signs: int, scales: Sequence[Fraction | int], key: object = None) -> dict[str, Fraction]:
            """Bit k of `signs` makes the kth variable negative."""
            return {
                name: self._draw(name, signs, scales, key) * scales[at % len(scales)] * (-1 if signs >> at & 1 else 1)
                for at, name in enumerate(names)
            }

        half = Fraction(1, 2)
        yield from (point(0, [half]), point(-1, [1]), point(0, [2, half, 1]))
        nodes = [node for side in (a, b) for node in side.walk() if node.variables]
        self.budget.spend(len(nodes))
        if any(node.op in STEPS for node in nodes):  # a floor meets its ceiling only at integers
            yield from ({name: Fraction(60 * at + off) for at, name in enumerate(names, 1)} for off in (-1, 0, 1))
        pieces = list(dict.fromkeys(filter(has_pieces, nodes)))
        if not pieces:
            return
        every_sign = range(1, 2 ** len(names)) if len(names) < 5 else (1 << at for at in range(len(names)))
        yield from (point(signs, [half]) for signs in every_sign)
        reach = max(self._reach(piece) for piece in pieces)
        for scale in (Fraction(2) ** power for power in sorted({-reach, -2, 1, 2, reach // 2, reach})):
            yield from (point(signs, [scale]) for signs in (0, -1))
        if len(names) > 1:  # one variable far beyond the others
            for at in range(len(names)):
                scales = [2**reach if at == other else 1 for other in range(len(names))]
                yield from (point(signs, scales) for signs in (0, 1 << at))
        start = point(0, [1])
        for name in names:
            yield from ({**start, name: value} for value in self._between_corners(pieces, name, start))

    def _reach(self, piece: Expr) -> int:
        """In bits: how far from 1 the constants inside a piece could move its corners."""
        if bends_only_at_zero(piece):
            return 2
        bits, inner, pending = 2, set(), [piece.args[0]]
        while pending:
            node = pending.pop()
            if not node.variables:
                bits += self._settle(partial(_size, node))
                continue
            pending += node.args
            if has_pieces(node):
                inner.add(node.op)
        # ln x = 50 lies further out than the root of x = 50, which lies further out than x = 50.
        return min(2 ** min(bits, 10) if "ln" in inner else 3 * bits if "power" in inner else bits, MAX_PRECISION_BITS)

    def _between_corners(self, pieces: Sequence[Expr], name: str, start: Point) -> Iterator[Fraction]:
        """Values of one variable, with the others at `start`."""
        insides = dict.fromkeys(piece.args[0] for piece in pieces if name in piece.variables)
        finder = CornerFinder(name, lambda part: self._settle(partial(_estimate, part, start)), self.budget)
        corners = sorted({corner for inside in insides for corner in finder.corners(inside)})
        if any(corners):
            edges = [corners[0] - 1, *corners, corners[-1] + 1]
            yield from (low + (high - low) * self._draw("gap") / 3 for low, high in pairwise(edges))
        if any(node.op in PERIODIC and name in node.variables for inside in insides for node in inside.walk()):
            yield from (eighth * Fraction(355, 452) + self._draw("turn") / 256 for eighth in range(-3, 5))


def _substituted(expr: Expr, point: Point) -> Expr:
    if expr.op == "variable":
        return number(point[min(expr.variables)])
    return replace(expr, args=tuple(_substituted(arg, point) for arg in expr.args), variables=frozenset())


def _at(expr: Expr, point: Point, evaluator: Evaluator) -> Value | Undefined:
    try:
        return evaluator.value(expr, point)
    except Undefined as error:
        return error


def _estimate(expr: Expr, point: Point, evaluator: Evaluator) -> Fraction | None:
    value = _at(expr, point, evaluator)
    if isinstance(value, Undefined) or not evaluator.is_real(value):
        return None
    return value if isinstance(value, Fraction) else Fraction(value.re >> evaluator.bits - 64, 2**64)


def _has_value(expr: Expr, point: Point, evaluator: Evaluator) -> bool | None:
    return None if isinstance(_at(expr, point, evaluator), Undefined) else True


def _agree(a: Expr, b: Expr, point: Point, evaluator: Evaluator) -> bool | None:
    """None if neither has a value. A point does not fall in a hole, so if only one has, their domains differ."""
    x, y = _at(a, point, evaluator), _at(b, point, evaluator)
    if not isinstance(x, Undefined) and not isinstance(y, Undefined):
        return evaluator.is_zero(evaluator.subtract(x, y))
    return False if point and isinstance(x, Undefined) != isinstance(y, Undefined) else None


def _sign(expr: Expr, point: Point, evaluator: Evaluator) -> int | None:
    value = _at(expr, point, evaluator)
    return None if isinstance(value, Undefined) or not evaluator.is_real(value) else evaluator.sign(value)


def _size(constant: Expr, evaluator: Evaluator) -> int:
    value = _at(constant, {}, evaluator)
    if isinstance(value, Undefined):
        raise Unsupported(_NO_VALUE)
    if isinstance(value, Fraction):
        return max(value.numerator.bit_length(), value.denominator.bit_length())
    return 0 if evaluator.is_zero(value) else 1 + abs((abs(value.re) + abs(value.im)).bit_length() - evaluator.bits)
