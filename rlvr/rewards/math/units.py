"""Reads the unit after a quantity. Units are compared, never converted."""

from collections import Counter

from rlvr.rewards.math.cursor import Cursor
from rlvr.rewards.math.limits import Unsupported
from rlvr.rewards.math.tokens import Token
from rlvr.rewards.math.tree import Expr, Unit
from rlvr.rewards.math.vocabulary import UNITS

_POWERS_BEFORE = {"square": 2, "sq": 2, "cubic": 3, "cu": 3}
_POWERS_AFTER = {"squared": 2, "cubed": 3}
_SCALES = {"c": "celsius", "celsius": "celsius", "f": "fahrenheit", "fahrenheit": "fahrenheit"}
_FRACTION = frozenset({"number", "quotient", "negative"})
_ARITHMETIC = _FRACTION | {"sum", "product", "power", "variable", "pi"}
_COMPOUNDS = {"mph": {"mi": 1, "h": -1}, "kph": {"km": 1, "h": -1}}


def unit_name(token: Token) -> str | None:
    if token.kind == "letter":
        return None
    return UNITS.get(token.text.lower() if len(token.text) > 3 else token.text)


def read_unit(cursor: Cursor, currency: str | None) -> Unit:
    """unit := factor (("/" | "per" | "*" | "-")? factor)*, where a currency sign before the number is the first."""
    powers: Counter[str] = Counter()
    if currency:
        powers[currency] = 1
        if unit_name(cursor.peek()) == currency:
            cursor.advance()
    elif _starts_factor(cursor.peek()):
        powers.update(_factor(cursor))
    while powers and cursor.peek().text in ("/", "per", "*", "-") and _starts_factor(cursor.peek(1)):
        (powers.subtract if cursor.advance().text in ("/", "per") else powers.update)(_factor(cursor))
    return tuple(sorted(powers.items()))


def check_scope(expr: Expr, unit: Unit) -> None:
    r"""In `1 + 35%` and `\sin 30 degrees`, the sign may belong to the last number, and change its value."""
    names, ops = dict(unit), {node.op for node in expr.walk()}
    if "%" in names and not ops <= _FRACTION:
        raise Unsupported("it is unclear how much the percent sign covers")
    if "°" in names and (expr.op == "sum" or not ops <= _ARITHMETIC):
        raise Unsupported("it is unclear how much the degree sign covers")


def _starts_factor(token: Token) -> bool:
    return bool(unit_name(token)) or token.text.lower() in _POWERS_BEFORE


def _factor(cursor: Cursor) -> dict[str, int]:
    power = _POWERS_BEFORE.get(cursor.peek().text.lower(), 1)
    if power > 1:
        cursor.advance()
        cursor.take(".")
    name = unit_name(cursor.peek())
    if not name:
        raise cursor.unexpected()
    if cursor.advance().kind == "word":
        cursor.take(".")
    if name == "°" and cursor.peek().text.lower() in _SCALES:
        name = _SCALES[cursor.advance().text.lower()]
    elif name in ("°", "%"):
        return {name: power}  # 3°^2 may be 9°
    if cursor.peek().text.lower() in _POWERS_AFTER:
        power *= _POWERS_AFTER[cursor.advance().text.lower()]
    elif cursor.take("^"):
        braced = cursor.take("{")
        power *= (-1 if cursor.take("-") else 1) * int(cursor.expect("1", "2", "3", "4"))
        if braced:
            cursor.expect("}")
    return {part: exponent * power for part, exponent in _COMPOUNDS.get(name, {name: 1}).items()}
