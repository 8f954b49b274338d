"""Finds where a formula may change sign, so that `identity` can test between those places.

A corner that is a little off, or one too many, does no harm: the comparison there is as exact as anywhere.
"""

import math
from collections.abc import Callable
from fractions import Fraction
from functools import reduce
from itertools import pairwise, zip_longest
from typing import TypeAlias

from rlvr.rewards.math.limits import Budget, Unsupported
from rlvr.rewards.math.tree import Expr

_Polynomial: TypeAlias = list[Fraction]  # from the constant term up
_Quotient: TypeAlias = tuple[_Polynomial, _Polynomial]

_MAX_DEGREE = 8
_MAX_ROOT = 10**30  # so that no float overflows
_ONE = [Fraction(1)]


class CornerFinder:
    def __init__(self, name: str, estimate: Callable[[Expr], Fraction | None], budget: Budget) -> None:
        """`estimate` gives the real value of a part in which the variable `name` does not occur."""
        self._name = name
        self._estimate = estimate
        self._budget = budget

    def corners(self, expr: Expr) -> set[Fraction]:
        """The zeros and poles of its rational parts."""
        if self._name not in expr.variables:
            return set()
        if expr.op in ("variable", "sum") and (quotient := self._quotient(expr)):
            return self._zeros(quotient[0]) | self._zeros(quotient[1])
        return set().union(*map(self.corners, expr.args))

    def every_corner(self, expr: Expr) -> set[Fraction] | None:
        """All zeros and poles, however close together. None unless they are those of lines and parabolas."""
        if expr.variables != {self._name} or not (quotient := self._quotient(expr)):
            return None
        corners = {Fraction(0)} if not all(polynomial[0] for polynomial in quotient) else set()
        for polynomial in quotient:
            used = [power for power, coefficient in enumerate(polynomial) if coefficient] or [0]
            self._spend(8, polynomial)
            match polynomial[used[0] : used[-1] + 1]:
                case [constant, slope]:
                    corners.add(-constant / slope)
                case [constant, slope, bend] if (discriminant := slope * slope - 4 * bend * constant) >= 0:
                    top, bottom = discriminant.as_integer_ratio()
                    root = Fraction(math.isqrt(top * bottom << 128), bottom << 64)
                    far = -(slope + (root if slope > 0 else -root)) / 2  # no digits cancel this way
                    corners |= {far / bend, constant / far}
                case [_, _, _, _, *_]:
                    return None
        return corners

    def _quotient(self, expr: Expr) -> _Quotient | None:
        self._budget.spend(2)
        if self._name not in expr.variables:
            value = self._estimate(expr)
            return None if value is None else ([value], _ONE)
        if expr.op == "variable":
            return [Fraction(0), Fraction(1)], _ONE
        op, args = expr.op, expr.args
        if op == "power" and args[1].value in range(1, _MAX_DEGREE + 1):
            op, args = "product", args[:1] * int(args[1].value)
        if op not in ("sum", "product", "quotient", "negative"):
            return None
        total = self._quotient(args[0])
        for arg in args[1:]:
            if not total or not (part := self._quotient(arg)):
                return None
            (a, b), (c, d) = total, (part[::-1] if op == "quotient" else part)
            if op == "sum":
                top = [x + y for x, y in zip_longest(self._times(a, d), self._times(c, b), fillvalue=Fraction(0))]
            else:
                top = self._times(a, c)
            total = top, self._times(b, d)
            if max(map(len, total)) > _MAX_DEGREE + 1:
                return None
        return ([-coefficient for coefficient in total[0]], total[1]) if total and op == "negative" else total

    def _times(self, a: _Polynomial, b: _Polynomial) -> _Polynomial:
        self._spend(len(a) * len(b), a + b)
        product = [Fraction(0)] * (len(a) + len(b) - 1)
        for i, x in enumerate(a):
            for j, y in enumerate(b):
                product[i + j] += x * y
        return product

    def _spend(self, steps: int, numbers: _Polynomial) -> None:
        bits = max(number.numerator.bit_length() + number.denominator.bit_length() for number in numbers)
        self._budget.spend(steps * (5 + bits * bits // 50_000))

    def _zeros(self, polynomial: _Polynomial) -> set[Fraction]:
        used = [power for power, coefficient in enumerate(polynomial) if coefficient]
        if not used:
            return set()
        self._spend(len(polynomial), polynomial)
        monic = [coefficient / polynomial[used[-1]] for coefficient in polynomial[used[0] : used[-1] + 1]]
        zeros = {Fraction(0)} if used[0] else set()
        if len(monic) <= 2:
            return zeros | {-coefficient for coefficient in monic[:-1]}
        bound = 1 + max(map(abs, monic))
        if bound > _MAX_ROOT:
            raise Unsupported("a number in it is too large")
        self._budget.spend(10 * len(monic) ** 3)
        crossings, turns = _crossings([float(coefficient) for coefficient in monic], float(bound))
        return zeros | {Fraction(f"{zero:.9g}") for zero in crossings + turns}  # a double zero is a turn


def _crossings(polynomial: list[float], bound: float) -> tuple[list[float], list[float]]:
    """Where it changes sign, and where its slope does. Floats are only added and multiplied, alike on any machine."""
    if len(polynomial) < 2:
        return [], []

    def positive(x: float) -> bool:
        return reduce(lambda total, coefficient: total * x + coefficient, reversed(polynomial)) > 0

    turns, _ = _crossings([power * coefficient for power, coefficient in enumerate(polynomial)][1:], bound)
    crossings = []
    for low, high in pairwise([-bound, *turns, bound]):
        if (rising := positive(high)) != positive(low):
            for _step in range(64):
                middle = (low + high) / 2
                low, high = (low, middle) if positive(middle) == rising else (middle, high)
            crossings.append(low if abs(low) < abs(high) else high)
    return crossings, turns
