"""Arithmetic that is exact on rationals, and otherwise carries a bound on its error.

A value outside its error of zero is surely not zero. One inside is taken for zero, which is safe only at a precision
far beyond every number met on the way: `needed_bits` says which, and the caller starts again if it had less.
"""

import math
from fractions import Fraction
from typing import NamedTuple, TypeAlias

from rlvr.rewards.math import series
from rlvr.rewards.math.limits import MAX_EXACT_BITS, MAX_PRECISION_BITS, Budget, Unsupported


class Ball(NamedTuple):
    """A complex number within `error` of re + im i, all in units of 2**-bits."""

    re: int
    im: int
    error: int


Value: TypeAlias = Fraction | Ball


class Undefined(Exception):
    """There is no value here, as after a division by zero."""


class Imprecise(Exception):
    """The error has swamped the value."""


class Arithmetic:
    def __init__(self, bits: int, budget: Budget) -> None:
        self.bits = bits
        self.budget = budget
        self._series: dict[tuple[str, int, int], tuple[int, int]] = {}  # an answer repeats most of its reference
        self.restart()

    def restart(self) -> None:
        self._sizes = 0  # summed over the values met: how many bits each could hide a difference behind
        self._lost_bits = 0  # in the worst error; 0 while all is exact

    @property
    def needed_bits(self) -> int:
        return 128 + 2 * self._sizes + self._lost_bits if self._lost_bits else 0

    def note(self, value: Value, digits_count: bool = False) -> Value:
        """Counts how large or small a value is. For a constant, such as 3.14159, its digits count too."""
        if isinstance(value, Fraction):
            top, bottom = value.numerator.bit_length(), value.denominator.bit_length()
            self._sizes += 2 + (top + bottom if digits_count else abs(top - bottom))
            return value
        self._lost_bits = max(self._lost_bits, value.error.bit_length())
        if not self.is_zero(value):
            self._sizes += 2 + abs(_magnitude(value).bit_length() - self.bits)
        return value

    def ball(self, value: Value) -> Ball:
        if isinstance(value, Ball):
            return value
        self.budget.spend_on_products(2, self.bits + _length(value))
        return self._checked((value.numerator << self.bits) // value.denominator, 0, 1)

    def _checked(self, re: int, im: int, error: int) -> Ball:
        if max(abs(re), abs(im)).bit_length() > self.bits + MAX_PRECISION_BITS:
            raise Unsupported("a number in it is too large")
        self._lost_bits = max(self._lost_bits, error.bit_length())
        if self._lost_bits > self.bits - 32:
            raise Imprecise
        return Ball(re, im, error)

    def _exact(self, value: Fraction) -> Fraction:
        if _length(value) > MAX_EXACT_BITS:
            raise Unsupported("a number in it is too large")
        return value

    def _spend_on_fractions(self, a: Fraction, b: Fraction) -> None:
        """Reducing a fraction costs far more than multiplying."""
        whole = a.denominator == b.denominator == 1
        self.budget.spend(3 + _length(a) * _length(b) // (1_500_000 if whole else 100_000))

    def is_zero(self, value: Value) -> bool:
        return value == 0 if isinstance(value, Fraction) else max(abs(value.re), abs(value.im)) <= value.error

    def is_real(self, value: Value) -> bool:
        return isinstance(value, Fraction) or abs(value.im) <= value.error

    def sign(self, value: Value) -> int:
        if not self.is_real(value):
            raise Undefined
        if self.is_zero(value):
            return 0
        return 1 if (value if isinstance(value, Fraction) else value.re) > 0 else -1

    def floor(self, value: Value) -> int:
        if not self.is_real(value):
            raise Undefined
        if isinstance(value, Ball):
            return (value.re + value.error) >> self.bits
        self._spend_on_fractions(value, Fraction(value.denominator))
        return math.floor(value)

    def negative(self, value: Value) -> Value:
        return -value if isinstance(value, Fraction) else Ball(-value.re, -value.im, value.error)

    def parts(self, value: Value) -> tuple[Ball, Ball]:
        """The real and the imaginary part."""
        re, im, error = self.ball(value)
        return Ball(re, 0, error), Ball(im, 0, error)

    def times_i(self, value: Value) -> Ball:
        re, im, error = self.ball(value)
        return Ball(-im, re, error)

    def add(self, a: Value, b: Value) -> Value:
        if isinstance(a, Fraction) and isinstance(b, Fraction):
            self._spend_on_fractions(a, b)
            return self._exact(a + b)
        self.budget.spend(2)
        a, b = self.ball(a), self.ball(b)
        return self._checked(a.re + b.re, a.im + b.im, a.error + b.error)

    def subtract(self, a: Value, b: Value) -> Value:
        return self.add(a, self.negative(b))

    def multiply(self, a: Value, b: Value) -> Value:
        if isinstance(a, Fraction) and isinstance(b, Fraction):
            self._spend_on_fractions(a, b)
            return self._exact(a * b)
        a, b = self.ball(a), self.ball(b)
        self.budget.spend_on_products(4, max(_magnitude(a), _magnitude(b)).bit_length())
        error = (_magnitude(a) * b.error + _magnitude(b) * a.error + a.error * b.error >> self.bits) + 3
        return self._checked(a.re * b.re - a.im * b.im >> self.bits, a.re * b.im + a.im * b.re >> self.bits, error)

    def divide(self, a: Value, b: Value) -> Value:
        if self.is_zero(b):
            raise Undefined
        if isinstance(b, Fraction):
            return self.multiply(a, 1 / b)
        self.budget.spend_on_products(12, self.bits + _magnitude(b).bit_length())
        norm, shift = b.re * b.re + b.im * b.im, 2 * self.bits
        error = (b.error << shift) // self._least(b) ** 2 + 3
        return self.multiply(a, self._checked((b.re << shift) // norm, (-b.im << shift) // norm, error))

    def _least(self, value: Ball) -> int:
        """A positive lower bound on the absolute value."""
        least = max(abs(value.re), abs(value.im)) - value.error
        if least <= 0:
            raise Imprecise
        return least

    def whole_power(self, base: Value, exponent: int) -> Value:
        if exponent <= 0:
            reciprocal = self.divide(Fraction(1), base)  # so 0^0 has no value either
            return self.whole_power(reciprocal, -exponent) if exponent else Fraction(1)
        if isinstance(base, Fraction):
            if _length(base) == 1:  # 0, 1 and -1
                return base if exponent % 2 else abs(base)
            if (_length(base) - 1) * exponent > MAX_EXACT_BITS:
                raise Unsupported("a power in it is too large")
            self.budget.spend_on_products(1, _length(base) * exponent // 2)
            return self._exact(base**exponent)
        result: Value = base
        for digit in bin(exponent)[3:]:
            result = self.multiply(self.note(result), result)
            if digit == "1":
                result = self.multiply(result, base)
        return result

    def square_root(self, value: Value) -> Value:
        """Of a positive real."""
        if isinstance(value, Fraction):
            self.budget.spend_on_products(4, _length(value))
            top, bottom = math.isqrt(value.numerator), math.isqrt(value.denominator)
            if (top * top, bottom * bottom) == (value.numerator, value.denominator):
                self._spend_on_fractions(value, value)
                return Fraction(top, bottom)
        ball = self.ball(value)
        self._least(ball)
        self.budget.spend_on_products(6, self.bits + ball.re.bit_length() // 2)
        root = math.isqrt(ball.re << self.bits)
        return self._checked(root, 0, (ball.error << self.bits) // root + 2)

    def exp(self, value: Value) -> Ball:
        re, im, error = self.ball(value)
        growth = (abs(re) >> self.bits) * 3 // 2
        if growth > MAX_PRECISION_BITS:
            raise Unsupported("a power in it is too large")
        self._sizes += growth  # a tiny result would pass for zero, and go unnoted
        turns = (abs(im) >> self.bits).bit_length()
        if ("exp", re, im) not in self._series:
            steps = 3 * math.isqrt(self.bits) + turns
            self.budget.spend_on_products(steps * (2 if im else 1), self.bits + growth + turns)
            self._series["exp", re, im] = series.exp(re, im, self.bits)
        self.budget.spend_on_products(4, self.bits + growth)
        re, im = self._series["exp", re, im]
        return self._checked(re, im, (2 * (abs(re) + abs(im) + 4) * error >> self.bits) + 4)

    def log(self, value: Value) -> Ball:
        ball = self.ball(value)
        error = (ball.error << self.bits) // self._least(ball) + 4
        im = 0 if self.is_real(ball) else ball.im  # noise must not choose a side of the branch cut
        work = self.bits + 2 * abs(_magnitude(ball).bit_length() - self.bits)
        steps = math.isqrt(work) * (7 if work < 2 * self.bits else 24)
        if ("log", ball.re, im) not in self._series:
            self.budget.spend_on_products(steps * (2 if im or ball.re < 0 else 1), work)
            self._series["log", ball.re, im] = series.log(ball.re, im, self.bits)
        self.budget.spend_on_products(4, work)
        return self._checked(*self._series["log", ball.re, im], 2 * error)


def _length(value: Fraction) -> int:
    return max(value.numerator.bit_length(), value.denominator.bit_length())


def _magnitude(value: Ball) -> int:
    """An upper bound on the centre's absolute value."""
    return abs(value.re) + abs(value.im)
