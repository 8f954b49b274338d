"""The value of a formula at a point.

Constants may be complex. A formula with variables is a real function, so `\\sqrt{x}` has no value at x = -1.
"""

import math
from collections.abc import Mapping
from fractions import Fraction
from functools import cached_property, reduce
from typing import TypeAlias

from rlvr.rewards.math.arithmetic import Arithmetic, Undefined, Value
from rlvr.rewards.math.limits import MAX_EXACT_BITS, Unsupported
from rlvr.rewards.math.tree import Expr

Point: TypeAlias = Mapping[str, Fraction]

_ONE = Fraction(1)


class Evaluator(Arithmetic):
    def value(self, expr: Expr, point: Point) -> Value:
        self.budget.spend(4)
        return self.note(self._value(expr, point), digits_count=not expr.variables)

    def _value(self, expr: Expr, point: Point) -> Value:
        if expr.op == "number":
            return expr.value
        if expr.op == "variable":
            return point[min(expr.variables)]
        if expr.op == "power" and expr.args[0].op == "e":
            return self.exp(self.value(expr.args[1], point))
        args = [self.value(arg, point) for arg in expr.args]
        match expr.op:
            case "sum":
                return reduce(self.add, args)
            case "product":
                return reduce(self.multiply, args)
            case "negative":
                return self.negative(*args)
            case "quotient":
                return self.divide(*args)
            case "power" if expr.args[1].variables and not expr.args[0].variables and self._is_negative(args[0]):
                # (-2)^n is 2^n with the sign that it has at the integers below, so it has values between them too.
                below = {name: Fraction(self.floor(point[name])) for name in sorted(expr.variables)}
                sign = self._power(-_ONE, self.value(expr.args[1], below), constant=False)
                return self.multiply(sign, self._power(self.negative(args[0]), args[1], constant=False))
            case "power":
                return self._power(args[0], args[1], constant=not expr.variables)
            case "factorial" | "double factorial" if expr.variables:
                return self._any_factorial(args[0], expr.op)
            case "binomial" if expr.args[1].variables:
                n, k, rest = map(self._any_factorial, (*args, self.subtract(*args)))
                return self.divide(n, self.multiply(k, rest))
            case "binomial":
                return self._binomial(args[0], self._natural(args[1]))
            case "pi":
                return self._pi
            case "e":
                return self.exp(_ONE)
            case "i":
                return self.times_i(_ONE)
            case "infinity":
                raise Undefined
        return self._function(expr.op, *args)

    @cached_property
    def _pi(self) -> Value:
        return self.parts(self.log(-_ONE))[1]

    def _function(self, name: str, x: Value) -> Value:
        match name:
            case "abs" if self.is_real(x):
                return self.negative(x) if self.sign(x) < 0 else x
            case "abs":
                return self._root(reduce(self.add, (self.multiply(part, part) for part in self.parts(x))))
            case "floor":
                return Fraction(self.floor(x))
            case "ceiling":
                return Fraction(-self.floor(self.negative(x)))
            case "factorial" | "double factorial":
                n = self._natural(x)
                self._spend_on_factors(n, n.bit_length())
                return Fraction(math.factorial(n) if name == "factorial" else math.prod(range(n, 0, -2)))
            case "exp":
                return self.exp(x)
            case "ln":
                if self.sign(x) <= 0:
                    raise Undefined
                return self.log(x)
            case "coth" | "sech" | "csch":
                return self.divide(_ONE, self._function({"coth": "tanh", "sech": "cosh", "csch": "sinh"}[name], x))
            case "sinh" | "cosh" | "tanh":
                rising, falling = self.exp(x), self.exp(self.negative(x))
                odd, even = self.subtract(rising, falling), self.add(rising, falling)
                return self.divide(even if name == "cosh" else odd, even if name == "tanh" else Fraction(2))
        if not self.is_real(x):
            raise Undefined
        return self._inverse(name, x) if name.startswith("arc") else self._trigonometric(name, x)

    def _trigonometric(self, name: str, x: Value) -> Value:
        cos, sin = self.parts(self.exp(self.times_i(x)))
        top = {"sin": sin, "tan": sin, "cos": cos, "cot": cos}.get(name, _ONE)
        return self.divide(top, {"tan": cos, "sec": cos, "cot": sin, "csc": sin}.get(name, _ONE))

    def _inverse(self, name: str, x: Value) -> Value:
        if name in ("arccot", "arcsec", "arccsc"):
            if self.sign(x) < 0:  # books disagree on the branch
                raise Undefined
            name, x = {"arccot": "arctan", "arcsec": "arccos", "arccsc": "arcsin"}[name], self.divide(_ONE, x)
        if name == "arctan":
            return self._angle(_ONE, x)
        other = self._root(self.note(self.subtract(_ONE, self.multiply(x, x))))
        return self._angle(other, x) if name == "arcsin" else self._angle(x, other)

    def _angle(self, x: Value, y: Value) -> Value:
        return self.parts(self.log(self.add(x, self.times_i(y))))[1]

    def _root(self, x: Value) -> Value:
        if self.sign(x) < 0:
            raise Undefined
        return self.square_root(x) if self.sign(x) else Fraction(0)

    def _is_negative(self, x: Value) -> bool:
        return self.is_real(x) and self.sign(x) < 0

    def _power(self, base: Value, exponent: Value, constant: bool) -> Value:
        if isinstance(exponent, Fraction) and exponent.denominator == 1:
            return self.whole_power(base, exponent.numerator)
        if self.is_zero(base):
            if self.sign(exponent) <= 0:
                raise Undefined
            return Fraction(0)
        if self._is_negative(base):
            return self._power_of_negative(self.negative(base), exponent, constant)
        if self.is_real(base) and isinstance(exponent, Fraction) and exponent.denominator == 2:
            return self.whole_power(self.square_root(base), exponent.numerator)
        return self.exp(self.note(self.multiply(exponent, self.note(self.log(base)))))

    def _power_of_negative(self, size: Value, exponent: Value, constant: bool) -> Value:
        """An odd root is the real one, and a constant's square root is imaginary. No other has an agreed value."""
        if isinstance(exponent, Fraction) and exponent.denominator % 2:
            return self.multiply(Fraction(-1 if exponent.numerator % 2 else 1), self._power(size, exponent, constant))
        if isinstance(exponent, Fraction) and exponent.denominator == 2 and constant:
            return self.whole_power(self.times_i(self.square_root(size)), exponent.numerator)
        raise Undefined

    def _natural(self, x: Value) -> int:
        n = self.floor(x)
        if n < 0 or not self.is_zero(self.subtract(x, Fraction(n))):
            raise Undefined
        return n

    def _any_factorial(self, x: Value, name: str = "factorial") -> Value:
        """Between the integers, a stand-in that obeys x! = x (x - 1)!, or x!! = x (x - 2)!!, and nothing else."""
        if not isinstance(x, Fraction) or x.denominator == 1:
            return self._function(name, x)
        step = x.denominator * (1 if name == "factorial" else 2)
        self.budget.spend_on_products(4, x.numerator.bit_length() + step.bit_length())
        whole, part = divmod(x.numerator, step)
        self._spend_on_factors(abs(whole), x.numerator.bit_length() + step.bit_length())
        start = 1 + Fraction((part + step) * 2654435761 % (2**31 - 1), 2**31)
        numerators = range(part + step, x.numerator + 1, step) if whole >= 0 else range(part, x.numerator, -step)
        product = self.divide(Fraction(math.prod(numerators)), Fraction(x.denominator ** abs(whole)))
        return self.multiply(start, product) if whole >= 0 else self.divide(start, product)

    def _binomial(self, n: Value, k: int) -> Value:
        if isinstance(n, Fraction) and n.denominator == 1 and n >= k:
            self._spend_on_factors(min(k, n.numerator - k), n.numerator.bit_length())
            return Fraction(math.comb(n.numerator, k))
        result: Value = _ONE
        self.budget.spend(16 * k)
        for taken in range(k):
            result = self.multiply(result, self.divide(self.subtract(n, Fraction(taken)), Fraction(taken + 1)))
            self.note(result)
        return result

    def _spend_on_factors(self, count: int, bits_each: int) -> None:
        if count * bits_each > MAX_EXACT_BITS:
            raise Unsupported("a factorial or binomial in it is too large")
        self.budget.spend(count)
        self.budget.spend_on_products(1, count * bits_each)
