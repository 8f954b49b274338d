"""Whether an answer says the same as the reference. Where the answer has two readings, the reference's type picks.

Where the reference has two, version 1 takes the likelier, and version 2 accepts only what is right under both.
"""

import re
from collections.abc import Sequence
from itertools import combinations

from rlvr.rewards.math.identity import Comparer
from rlvr.rewards.math.limits import Unsupported
from rlvr.rewards.math.regions import ends_of, same_region
from rlvr.rewards.math.spelled import canonical_digits
from rlvr.rewards.math.statements import as_region, as_scalar, stem
from rlvr.rewards.math.tree import (
    INFINITY,
    LOG_FACTOR,
    MINUS_INFINITY,
    Answer,
    Chain,
    Clock,
    Collection,
    Combination,
    Expr,
    Inequality,
    Interval,
    Labelled,
    Matrix,
    Numeral,
    Ratio,
    Region,
    Scalar,
    Tuple,
    Word,
    apply,
    difference,
    number,
    variable,
)
from rlvr.rewards.math.vocabulary import QUANTITIES, SHORT_WORDS

_ORDERS = (["x", "y", "z"], ["a", "b", "c", "d"], ["r", r"\theta"])
_CAPITAL_CHOICES = frozenset("ABCDEFGHIJ")
_CASE_COUNTS = re.compile(r".*[a-z][A-Z].*|..|(?i:(?:([a-z])\1++)++)")  # AaBb, Co and aabb are symbols, not words
_BIT_STRING = re.compile("0[01]{3,}")


class Equivalence:
    def __init__(self, comparer: Comparer) -> None:
        self._comparer = comparer
        self._rules = comparer.rules

    def holds(self, answer: Answer, reference: Answer) -> bool:
        if isinstance(answer, Collection) != isinstance(reference, Collection):
            if self._rules.both_readings and _may_be_fractional_part(reference):
                return False
            answer, reference = _sole_solution(answer), _sole_solution(reference)
        return self._same(answer, reference)

    def _same(self, answer: Answer, reference: Answer) -> bool:
        self._comparer.budget.spend(4)
        stated = self._worked_out(reference)
        if self._rules.both_readings and isinstance(reference, Chain) and stated is not reference:
            # 3^2 + 4^2 = 5^2 may be the answer itself, and no calculation of 25.
            return isinstance(answer, Chain) and _forms(answer) in (_forms(reference), _forms(reference)[::-1])
        answer, reference = self._worked_out(answer), stated
        if isinstance(answer, Labelled | Chain) and isinstance(reference, Labelled | Chain):
            return self._same_statement(answer, reference)
        if self._rules.both_readings and isinstance(reference, Word) and reference.text in _CAPITAL_CHOICES:
            return isinstance(answer, Word) and self._same_word(answer, reference)
        if isinstance(answer, Labelled) and isinstance(reference, Word) and reference.prose:
            return False  # A = B names no choice
        if isinstance(answer, Labelled) or isinstance(reference, Labelled):
            if self._rules.both_readings and _label_counts(answer, reference):
                return False
            return self._same(_unlabelled(answer), _unlabelled(reference))
        match answer, reference:
            case Scalar(), Scalar():
                return self._same_quantity(answer, reference)
            case Word(), Word():
                return self._same_word(answer, reference)
            case (Word(product=Expr()), Scalar()) | (Scalar(), Word(algebraic=True)):
                if self._rules.both_readings and not _may_be_algebra(answer, reference):
                    return False
                return self._same(as_scalar(answer), as_scalar(reference))
            case _, Numeral():
                return _spells(answer, reference) and (not self._rules.both_readings or _keeps_width(answer, reference))
            case Clock(), Clock():
                return answer.parts == reference.parts and _compatible(answer.half, reference.half)
            case Ratio(), Ratio():
                return self._proportional(answer.parts, reference.parts)
            case Clock(half=""), Ratio() if not any(part.startswith("0") for part in answer.parts):
                return self._proportional([number(int(part)) for part in answer.parts], reference.parts)
            case Matrix(), Matrix():
                rows = zip(answer.rows, reference.rows, strict=False)
                return len(answer.rows) == len(reference.rows) and all(self._same_entries(*pair) for pair in rows)
            case Inequality(), Inequality():
                if self._rules.both_readings and answer.excess.variables != reference.excess.variables:
                    return False
                same_side = self._comparer.factor_sign(answer.excess, reference.excess) > 0
                return same_side and answer.strict == reference.strict
            case Collection() | Tuple(), Collection() | Tuple():
                return self._same_members(answer, reference)
            case Interval(closed=(False, False), bracketed=True), Tuple(round=True):  # x \in (1, 4)
                if self._rules.both_readings and self._is_empty(answer):
                    return False
                return not _names(reference) and self._same(Tuple((answer.low, answer.high)), reference)
            case Interval() | Combination(), Interval() | Combination() | Collection(braced=True):
                return self._same_region(answer, as_region(reference))
            case Tuple((_, _), round=True) | Collection(braced=True), Interval() | Combination():
                return self._same_region(as_region(answer), reference)
        return False

    def _is_empty(self, interval: Interval) -> bool:
        length = difference(interval.high.expr, interval.low.expr)
        return not length.variables and (self._comparer.estimate(length) or 0) <= 0

    def _same_region(self, answer: Region, reference: Region) -> bool:
        """An end is held to the rules of any quantity, so 0.5% is not 0.5 there either."""
        if not same_region(answer, reference, self._comparer):
            return False
        return not self._rules.both_readings or all(
            self._same_quantity(ours, theirs)
            for ours in ends_of(answer)
            for theirs in ends_of(reference)
            if (theirs.literal or ours.unit != theirs.unit)
            and not {ours.expr, theirs.expr} & {INFINITY, MINUS_INFINITY}
            and self._comparer.same(ours.expr, theirs.expr)
        )

    def _worked_out(self, answer: Answer) -> Answer:
        """A true calculation, such as 2 + 2 = 4, stands for its last side. What stays a chain is an equation."""
        if isinstance(answer, Labelled) and isinstance(answer.value, Chain):
            value = self._worked_out(answer.value)
            if isinstance(value, Chain):
                raise Unsupported("its sides are not equal")
            return Labelled(answer.name, value)
        if not isinstance(answer, Chain):
            return answer
        *steps, last = answer.sides
        units = [side.unit for side in answer.sides if isinstance(side, Scalar) and side.unit]
        keeps_unit = not units or (isinstance(last, Scalar) and set(units) == {last.unit})
        if keeps_unit and all(self._same(step, last) for step in steps):
            return last
        if len(steps) > 1 or units or not _excess(answer).variables - {LOG_FACTOR}:
            raise Unsupported("its sides are not equal")
        return answer

    def _same_statement(self, answer: Labelled | Chain, reference: Labelled | Chain) -> bool:
        if isinstance(answer, Labelled) and isinstance(reference, Labelled) and _same_name(answer.name, reference.name):
            return self._same(answer.value, reference.value)
        if not _is_equation(answer) or not _is_equation(reference):
            return False
        # 2x = 4 does not solve for x, but 3x + y = 7 is the line y = 7 - 3x.
        if isinstance(reference, Labelled) and not as_scalar(reference.value).expr.variables - {LOG_FACTOR}:
            return False
        if not self._comparer.factor_sign(_excess(answer), _excess(reference)):
            return False
        if self._rules.both_readings and self._cancels(reference):
            ours, theirs = _sides(answer), _sides(reference)
            return self._same_entries(ours, theirs) or self._same_entries(ours[::-1], theirs)
        return True

    def _cancels(self, equation: Labelled | Chain) -> bool:
        """Whether part of it stands on both sides. A = A + C and A = A - C both solve to C = 0, yet say opposites."""
        left, right = _sides(equation)
        excess = difference(left, right)
        if not all(self._comparer.depends_on(excess, name) for name in sorted(excess.variables - {LOG_FACTOR})):
            return True
        return any(
            side.op == "sum" and other != number(0) and self._comparer.same(apply("sum", *terms), other)
            for side, other in ((left, right), (right, left))
            for terms in combinations(side.args, max(1, len(side.args) - 1))
        )

    def _same_quantity(self, answer: Scalar, reference: Scalar) -> bool:
        if not _compatible(answer.unit, reference.unit) or not self._comparer.same(answer.expr, reference.expr):
            return False
        if reference.literal or _BIT_STRING.fullmatch(answer.literal):
            return answer.literal == reference.literal
        if not self._rules.both_readings or answer.unit == reference.unit:
            return True
        # Without its sign, 0.5% is a share of one half, and a multiple of pi or an arctangent is in radians.
        if "%" in dict(answer.unit) and not answer.expr.variables:
            return not (size := self._comparer.estimate(answer.expr)) or abs(size) > 1
        in_radians = (node.op == "pi" or node.op.startswith("arc") for node in reference.expr.walk())
        return "°" not in dict(answer.unit + reference.unit) or not any(in_radians)

    def _same_word(self, answer: Word, reference: Word) -> bool:
        is_symbol = _CASE_COUNTS.fullmatch(reference.text) and reference.text.lower() not in {*SHORT_WORDS, "ok"}
        if self._rules.both_readings and is_symbol:
            return answer.text == reference.text
        if reference.prose and (answer.prose or len(reference.text) > 1):
            return answer.text.casefold() == reference.text.casefold()
        # `ab` may be a string of letters, which `ba` is not.
        if reference.algebraic and reference.product and answer.product and not self._rules.both_readings:
            return self._comparer.same(answer.product, reference.product)
        return answer.text == reference.text

    def _same_entries(self, ours: Sequence[Expr], theirs: Sequence[Expr]) -> bool:
        return len(ours) == len(theirs) and all(map(self._comparer.same, ours, theirs))

    def _proportional(self, ours: Sequence[Expr], theirs: Sequence[Expr]) -> bool:
        if any(self._comparer.same(parts[0], number(0)) for parts in (ours, theirs)):
            return self._same_entries(ours, theirs)
        return self._same_entries(
            [apply("product", part, theirs[0]) for part in ours], [apply("product", part, ours[0]) for part in theirs]
        )

    def _same_members(self, answer: Collection | Tuple, reference: Collection | Tuple) -> bool:
        if len(answer.items) != len(reference.items):
            return False
        ours, theirs = _names(answer), _names(reference)
        if len(theirs) == len(ours) == len(answer.items) > 1:  # each value has its own name, so order is free
            return self._pair_off(answer.items, reference.items)
        if self._rules.ordered and not _is_set(reference) and max(len(ours), len(theirs)) < 2:
            return not _is_set(answer) and all(map(self._same, answer.items, reference.items))
        if isinstance(answer, Tuple) or isinstance(reference, Tuple):
            if self._rules.both_readings and (_out_of_order(answer) or _out_of_order(reference)):
                return False
            first, second = _coordinates(answer), _coordinates(reference)
            return bool(first and second) and all(map(self._same, first, second))
        if len(theirs) > 1 or len({stem(name) for name in ours}) > 1:
            return False
        items = answer.items
        if len(ours) > 1:  # x_1 = 2, x_2 = 3 lists the values of x
            items = tuple(Labelled(stem(ours[0]), _unlabelled(item)) for item in items)
        if self._rules.ordered and not _is_set(reference):
            in_order = ours == sorted(ours, key=lambda name: (len(name) * self._rules.both_readings, name))  # x_2, x_10
            return in_order and all(map(self._same, items, reference.items))
        return self._pair_off(items, reference.items)

    def _pair_off(self, items: Sequence[Answer], wanted: Sequence[Answer]) -> bool:
        unpaired = list(wanted)
        for item in items:
            partner = next((at for at, other in enumerate(unpaired) if self._same(item, other)), None)
            if partner is None:
                return False
            del unpaired[partner]
        return True


def _compatible(ours: object, theirs: object) -> bool:
    """A unit may be left out, but not changed."""
    return not ours or not theirs or ours == theirs


def _unlabelled(answer: Answer) -> Answer:
    return answer.value if isinstance(answer, Labelled) else answer


def _label_counts(answer: Answer, reference: Answer) -> bool:
    """Whether a label that only one side has says more than which value this is."""
    match answer, reference:
        case Labelled(name), Word(text) if {name, text} <= {*"abcde"}:  # a = b may name two choices
            return True
        case Labelled(name), _:
            return len(name) > 2 and name.isalpha() and name not in QUANTITIES
        case _, Labelled(name, Interval(low, high, bracketed=False)):  # a < b < c may put three numbers in order
            letters = (low.expr.variables | high.expr.variables) - {LOG_FACTOR}
            return bool(letters if name != "x" else letters & {"y", "z"})
    return False


def _may_be_algebra(answer: Answer, reference: Answer) -> bool:
    """`Option e` is not Euler's number, and the letters of `ab` must keep their order, also in `b*a`."""
    match answer, reference:
        case Word(text, algebraic=False), _:
            return len(text) > 1
        case Scalar(spelling=spelling), Word(text) if len(text) > 1:
            return "".join(re.findall("[A-Za-z]", re.sub(r"\\[A-Za-z]+", "", spelling))) == text
    return True


def _sole_solution(answer: Answer) -> Answer:
    match answer:
        case Collection((item,)) if isinstance(_unlabelled(item), Scalar | Word | Tuple | Matrix):
            return item
    return answer


def _may_be_fractional_part(reference: Answer) -> bool:
    match reference:
        case Collection((Scalar(expr) | Word(product=Expr() as expr),), braced=True):
            return bool(expr.variables)
    return False


def _same_name(ours: str, theirs: str) -> bool:
    """y(x) is y."""
    shorter, longer = sorted((ours, theirs), key=len)
    return bool(re.fullmatch(rf"{re.escape(shorter)}(\([a-z]\))?", longer))


def _names(members: Collection | Tuple) -> list[str]:
    return list(dict.fromkeys(item.name for item in members.items if isinstance(item, Labelled)))


def _is_set(members: Collection | Tuple) -> bool:
    return isinstance(members, Collection) and members.braced


def _out_of_order(members: Collection | Tuple) -> bool:
    """(q, p) = (1, 2) may be the point (2, 1)."""
    letters = [name for name in _names(members) if len(name) == 1 and name != "w"]
    return isinstance(members, Tuple) and letters != sorted(letters)


def _coordinates(members: Collection | Tuple) -> Sequence[Answer]:
    """The values in a point's order; none if that is in doubt, as in (y, x) = (1, 2) or m = 1, b = 2."""
    names = _names(members)
    if isinstance(members, Tuple):
        usual = [sorted(names)] if len(set(map(stem, names))) == 1 else _ORDERS
        swapped = any({*names} <= {*order} and names != sorted(names, key=order.index) for order in usual)
        return () if swapped else members.items
    for order in _ORDERS:
        if len(names) == len(members.items) > 1 and {*names} == {*order[: len(names)]}:
            return [members.items[names.index(name)] for name in order[: len(names)]]
    return ()


def _is_equation(statement: Labelled | Chain) -> bool:
    sides = statement.sides if isinstance(statement, Chain) else [statement.value]
    return all(
        (isinstance(side, Scalar) and not side.unit) or (isinstance(side, Word) and side.product) for side in sides
    )


def _sides(equation: Labelled | Chain) -> list[Expr]:
    if isinstance(equation, Labelled):
        return [variable(equation.name), as_scalar(equation.value).expr]
    return [as_scalar(side).expr for side in equation.sides]


def _excess(equation: Labelled | Chain) -> Expr:
    return difference(*_sides(equation))


def _forms(chain: Chain) -> list[Expr | Answer]:
    return [side.expr if isinstance(side, Scalar) else side for side in chain.sides]


def _written(answer: Answer) -> str:
    return answer.spelling if isinstance(answer, Scalar) else answer.text if isinstance(answer, Word) else ""


def _spells(answer: Answer, numeral: Numeral) -> bool:
    """The base may be left out, since the problem names it."""
    with_base = (f"{numeral.digits}_{numeral.base}", f"{numeral.digits}_{{{numeral.base}}}")
    return answer == numeral or canonical_digits(_written(answer)) in (numeral.digits, *with_base)


def _keeps_width(answer: Answer, numeral: Numeral) -> bool:
    """With leading zeros, as in 0011_2, the reference may be a string of digits."""
    width = answer.width if isinstance(answer, Numeral) else len(_written(answer).partition("_")[0])
    return numeral.width in (len(numeral.digits), width)


def is_unevaluated(answer: Answer, reference: Answer) -> bool:
    """Whether the reference is a plain number, and the answer a calculation."""
    ours, theirs = _final_value(answer), _final_value(reference)
    if not isinstance(theirs, Scalar) or not _is_plain(theirs.expr):
        return False
    return isinstance(ours, Scalar) and not _is_plain(ours.expr)


def _final_value(answer: Answer) -> Answer:
    value = _unlabelled(_sole_solution(answer))
    return value.sides[-1] if isinstance(value, Chain) else value


def _is_plain(expr: Expr) -> bool:
    """A decimal, a fraction in lowest terms, or scientific notation."""
    match expr.op, expr.args:
        case "negative", (inside,):
            return _is_plain(inside)
        case "quotient", (Expr("number", value=top), Expr("number", value=bottom)):
            return abs(bottom) > 1 and (top / bottom).denominator == abs(bottom) and top.denominator == 1
        case "product", (Expr("number"), Expr("power", (base, Expr("number", value=exponent)))):
            return base == number(10) and exponent.denominator == 1
    return expr.op == "number"
