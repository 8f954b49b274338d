"""What an answer is once it has been read."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from fractions import Fraction
from typing import TypeAlias


@dataclass(frozen=True)
class Expr:
    """A number, a variable, or an operation on `args`."""

    op: str
    args: tuple[Expr, ...] = ()
    value: Fraction = Fraction(0)  # of a number
    variables: frozenset[str] = frozenset()  # all that occur in it

    def walk(self) -> Iterator[Expr]:
        pending = [self]
        while pending:
            node = pending.pop()
            yield node
            pending += node.args


def number(value: int | Fraction) -> Expr:
    return Expr("number", value=Fraction(value))


def variable(name: str) -> Expr:
    return Expr("variable", variables=frozenset([name]))


def apply(op: str, *args: Expr) -> Expr:
    return Expr(op, args, variables=frozenset().union(*(arg.variables for arg in args)))


def negative(expr: Expr) -> Expr:
    return number(-expr.value) if expr.op == "number" else apply("negative", expr)


def difference(left: Expr, right: Expr) -> Expr:
    return apply("sum", left, negative(right))


INFINITY = Expr("infinity")
MINUS_INFINITY = negative(INFINITY)
# A bare \log is \ln times an unknown positive factor, so it equals only what it equals in every base.
LOG_FACTOR = "base of log"

Unit: TypeAlias = tuple[tuple[str, int], ...]  # names and powers, sorted; empty if none is written


@dataclass(frozen=True)
class Scalar:
    expr: Expr
    unit: Unit = ()
    spelling: str = ""  # for a reference in another base, `52` is a string of digits
    literal: str = ""  # its figures, if they may mean something other than their value, as 10-15 may


@dataclass(frozen=True)
class Word:
    """Letters alone, which may be a name, a choice or a product. The reference settles which."""

    text: str
    prose: bool  # surely not algebra, so letter case does not matter
    product: Expr | None
    algebraic: bool  # more likely a product than a word


@dataclass(frozen=True)
class Numeral:
    digits: str
    base: int
    width: int = field(default=0, compare=False)  # how many digits are written, with leading zeros


@dataclass(frozen=True)
class Ratio:
    parts: tuple[Expr, ...]


@dataclass(frozen=True)
class Clock:
    """Two or three parts as in 4:35, which may as well be a ratio."""

    parts: tuple[str, ...]
    half: str  # "am", "pm" or ""


@dataclass(frozen=True)
class Tuple:
    items: tuple[Answer, ...]
    round: bool = True  # in parentheses, so a pair may be an open interval


@dataclass(frozen=True)
class Matrix:
    rows: tuple[tuple[Expr, ...], ...]


@dataclass(frozen=True)
class Collection:
    """Solutions in any order."""

    items: tuple[Answer, ...]
    braced: bool = False


@dataclass(frozen=True)
class Interval:
    low: Scalar
    high: Scalar
    closed: tuple[bool, bool]
    bracketed: bool = False  # not written as an inequality


@dataclass(frozen=True)
class Combination:
    op: str  # \cup, \cap or \setminus
    parts: tuple[Region, ...]


@dataclass(frozen=True)
class Labelled:
    """`x = 4`, `f(x) = 2x`, or a region with its variable, as in `x < 4`."""

    name: str
    value: Answer


@dataclass(frozen=True)
class Chain:
    """Sides joined by `=`: a calculation if they are all equal, else an equation."""

    sides: tuple[Answer, ...]


@dataclass(frozen=True)
class Inequality:
    """`excess` > 0, or >= 0."""

    excess: Expr
    strict: bool


Region: TypeAlias = Interval | Combination
Answer: TypeAlias = (
    Scalar | Word | Numeral | Ratio | Clock | Tuple | Matrix | Collection | Region | Labelled | Chain | Inequality
)
