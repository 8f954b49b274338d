r"""Notation that has a second meaning beside the arithmetic one, under which fewer things are equal.

`10-15` may be a range, so only the same figures match it. `AB` may be a product of matrices, so it is multiplied by a
tag: a variable that stands for just these factors in this order. What is then equal is equal under both readings.
"""

import hashlib
import re
from collections.abc import Collection, Sequence
from itertools import groupby, pairwise

from rlvr.rewards.math.tokens import CROSS, Token
from rlvr.rewards.math.tree import Expr, apply, number, variable

_SCIENTIFIC = rf"(?:[0-9.]++[*{CROSS}])?10\^\{{?-?[0-9]++\}}?"
_LITERAL = re.compile(
    "|".join(
        (
            rf"(?=.*[0-9)}}][-+*({CROSS}])(?:[-+*/0-9.(){{}}{CROSS}]|\\frac)++",  # a range, score, partition or cycles
            rf"[0-9.]*+([^-+]++)-[0-9.]*+\1|{_SCIENTIFIC}-{_SCIENTIFIC}",  # a range too, as 10k-15k is
            rf"\w++(?:{CROSS}\w++)+",  # dimensions
            r"(?!0(?![01]{2})[0-9]{2}\Z)[-(]?0[0-9][0-9./]*+\)?",  # a string of digits, but not one like AIME's 025
            r"[0-9]++/0[0-9]++",  # a date
            r"0[0-9]*+[A-Za-z][0-9A-Za-z]*+|[0-9]++[A-F]*?(?P<twice>[A-F])(?P=twice)[A-F]*+",  # a code: 0xFF or 2FF
            r"\([A-Za-z]{2,}+\)|[A-Z](?:-[A-Z]){2,}+",  # an item such as (ii), a cycle or a path
        )
    )
)
_FUNCTIONS = frozenset(r"F G H O f g \Omega \Phi \Psi \Theta \delta \phi \psi \sigma \zeta".split())  # noqa: SIM905
_FUNCTIONS_OF_TIME_OR_PLACE = frozenset({"h", "u"})
_MAY_BE_MATRIX = re.compile(r"[A-Z]|\\sigma|\\tau|\\hat[^ijk]")  # or a permutation, or an operator
_DIFFERENTIALS = frozenset({"d", r"\Delta"})


def literal(tokens: Sequence[Token], expr: Expr) -> str:
    """The figures of a quantity that may stand for something other than its value, else the empty string."""
    figures = "".join(CROSS if token.mark == CROSS else token.text for token in tokens)
    if expr.op == "binomial" and not expr.variables and not 0 <= expr.args[1].value <= expr.args[0].value:
        return figures  # a column vector
    return figures if _LITERAL.fullmatch(figures) or _has_commutator(expr) else ""


def product_tags(factors: Sequence[tuple[bool, Expr]], bold: Collection[str], crosses: bool) -> list[Expr]:
    """A tag if the factors may not commute. Each factor comes with whether a times sign stands before it."""
    named = [at for at, (_, factor) in enumerate(factors) if _names(factor)]
    vectors = [at for at in named if _is_vector(factors[at][1], bold)]
    capitals = {at: names for at in named if (names := set(filter(_MAY_BE_MATRIX.match, _names(factors[at][1]))))}
    matrices = list(capitals) if vectors or len(set().union(*capitals.values())) > 1 else []
    plain = [factor for _, factor in factors]
    if any(map(_is_transposed_or_inverted, plain)) or _letter_returns(plain):
        matrices = named
    has_cross = crosses and named and any(crossed for crossed, _ in factors[named[0] + 1 : named[-1] + 1])
    order = named if has_cross else sorted({*vectors, *matrices})
    if len(order) < 2:
        return []
    signs = [any(crossed for crossed, _ in factors[left + 1 : right + 1]) for left, right in pairwise(order)]
    forms = [_form(factors[at][1]) for at in order]
    is_dot_product = signs == [False] and not matrices
    return [_tag(sorted(forms) if is_dot_product else forms, signs)]


def tagged_argument(name: Expr, argument: Expr) -> Expr:
    """A letter before parentheses may be a function, as in F(b) - F(a). The tag is added, or y(0) would be 0."""
    base = _base(name)
    if base.op != "variable" or base.variables <= argument.variables:
        return argument
    letter = min(base.variables).partition("_")[0]
    if name is base:
        of_time_or_place = letter in _FUNCTIONS_OF_TIME_OR_PLACE and argument.variables <= {"t", "x"}
        is_signal = letter in ("x", "y") and argument.variables == {"t"}
        is_call = letter in _FUNCTIONS or of_time_or_place or is_signal or argument.op in ("variable", "number")
    else:
        is_call = letter in _FUNCTIONS or name.args[1] == number(-1)
    return apply("sum", argument, _tag(_form(name), _form(argument))) if is_call else argument


def tagged_fraction(fraction: Expr) -> Expr:
    r"""The letter d does not cancel in \frac{dy}{dx}."""
    top, bottom = fraction.args
    is_derivative = bottom.op == "product" and bottom.args[0].variables & top.variables & _DIFFERENTIALS
    return apply("product", fraction, _tag(_form(fraction))) if is_derivative else fraction


def tagged_enclosure(opener: str, expr: Expr, alone: bool) -> Expr:
    """Square brackets that group nothing may be a floor, as in [n/2], and |z| or |A| may be of no real number."""
    groups_nothing = expr.op in ("variable", "quotient", "power") or (alone and expr.op != "number")
    is_floor = opener == "[" and (groups_nothing or expr.value.denominator > 1)
    is_modulus = expr.op == "abs" and expr.variables and all(re.match("[wzA-Z]", name) for name in expr.variables)
    return apply("product", expr, _tag(_form(expr))) if is_floor or is_modulus else expr


def _is_transposed_or_inverted(factor: Expr) -> bool:
    if factor.op != "power" or factor.args[0].op != "variable":
        return False
    return factor.args[1] == variable("T") or (factor.args[1] == number(-1) and min(factor.variables)[0].isupper())


def _base(factor: Expr) -> Expr:
    return factor.args[0] if factor.op == "power" else factor


def _letters(factors: Sequence[Expr]) -> list[Expr]:
    return [factor for factor in factors if _base(factor).op in ("variable", "i")]


def _letter_returns(factors: Sequence[Expr]) -> bool:
    """Nobody writes ghg^{-1} where the letters commute."""
    runs = [letter for letter, _ in groupby(map(_base, _letters(factors)))]
    return len(set(runs)) < len(runs)


def _has_commutator(expr: Expr) -> bool:
    """Whether two of its terms have the same letters in different orders, as in xy - yx."""
    terms = (term.args[0] if term.op == "negative" else term for term in expr.args if expr.op == "sum")
    orders = {tuple(_letters(term.args)) for term in terms if term.op == "product"}
    return len(set(map(frozenset, orders))) < len(orders)


def _names(factor: Expr) -> frozenset[str]:
    """The letters that may make a factor a vector or a matrix. A length or a determinant is a number."""
    if factor.op == "abs":
        return frozenset()
    if factor.op == "power":
        return _names(factor.args[0])
    return frozenset("i") if factor.op == "i" else factor.variables


def _is_vector(factor: Expr, bold: Collection[str]) -> bool:
    return any(name.startswith((r"\vec", r"\hat")) or name.partition("_")[0] in bold for name in _names(factor))


def _form(expr: Expr) -> str:
    """How it is written, apart from the order of terms."""
    if not expr.args:
        return f"{expr.op} {min(expr.variables, default='')} {expr.value.numerator:x} {expr.value.denominator:x}"
    parts = [_form(arg) for arg in expr.args]
    return f"{expr.op}({','.join(sorted(parts) if expr.op == 'sum' else parts)})"


def _tag(*parts: object) -> Expr:
    return variable("#" + hashlib.blake2b(repr(parts).encode(errors="replace"), digest_size=8).hexdigest())
