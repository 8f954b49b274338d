"""Reads an answer as an exact rational number, or gives up. No text is ever evaluated."""

import re
from fractions import Fraction

MAX_CHARACTERS = 1000
MAX_DEPTH = 32

_THIN_SPACE = r"\\[,;:! ]|~"
_SEPARATOR = r",\\!\s*|\{,\}|\\,|,"
_DECIMAL = re.compile(
    rf"(?P<whole>[1-9][0-9]{{0,2}}(?:(?:{_SEPARATOR})[0-9]{{3}})+(?![0-9])|[0-9]+|(?=\.))"
    r"(?:\.(?=[0-9]|\\overline)(?P<places>[0-9]*)(?:\\overline\{(?P<period>[0-9]+)\})?)?"
    r"(?:[eE](?P<exponent>[+-]?[0-9]{1,3}))?"
)
_SPACE = re.compile(rf"(?:\s|{_THIN_SPACE})*")
_FRAC = r"\\[dt]?frac(?![A-Za-z])"
_STYLE = r"\\(?:text|textbf|mathbf|mathrm)\s*(?=\{)"
_MIXED = re.compile(
    rf"(?P<whole>[0-9]+)(?:(?:\s|{_THIN_SPACE})*{_FRAC}\s*(?:\{{([0-9]+)\}}|([0-9]))\s*(?:\{{([0-9]+)\}}|([0-9]))"
    r"| +([0-9]+)/([0-9]+))"
)


class _Unsupported(Exception):
    pass


def parse_number(text: str) -> Fraction | None:
    """The value of an integer, decimal, fraction or mixed number; None for anything else."""
    if len(text) > MAX_CHARACTERS:
        return None
    text = text.strip().replace("\N{MINUS SIGN}", "-").removesuffix(".")
    if maths := re.fullmatch(r"(\$\$?)([^$]*)\1", text):
        text = maths[2].strip().removesuffix(".")
    if "(" in text and "," in text:  # (1,250) may as well be a point
        return None
    parser = _Parser(text)
    try:
        value = parser.number(depth=0)
        parser.expect(r"\Z")
    except (_Unsupported, ZeroDivisionError):
        return None
    return value


class _Parser:
    """number := sign? (mixed | atom ("/" sign? atom)?);  atom := decimal | frac | bracketed number"""

    def __init__(self, text: str) -> None:
        self._text = text
        self._at = 0

    def take(self, pattern: str | re.Pattern[str]) -> re.Match[str] | None:
        space = _SPACE.match(self._text, self._at)
        assert space is not None
        match = re.compile(pattern).match(self._text, space.end())
        if match:
            self._at = match.end()
        return match

    def expect(self, pattern: str | re.Pattern[str]) -> re.Match[str]:
        if match := self.take(pattern):
            return match
        raise _Unsupported

    def number(self, depth: int) -> Fraction:
        if depth > MAX_DEPTH:
            raise _Unsupported
        sign = self._sign()
        if mixed := self.take(_MIXED):
            whole, numerator, denominator = (int(part) for part in mixed.groups() if part)
            if not 0 < numerator < denominator:  # 2\frac{3}{2} may as well be a product
                raise _Unsupported
            return sign * (whole + Fraction(numerator, denominator))
        value = sign * self._atom(depth)
        return value / (self._sign() * self._atom(depth)) if self.take("/") else value

    def _sign(self) -> int:
        sign = self.take("[+-]")
        return -1 if sign and sign[0] == "-" else 1

    def _atom(self, depth: int) -> Fraction:
        if self.take(_FRAC):
            return self._argument(depth) / self._argument(depth)
        self.take(_STYLE)
        if opening := self.take(r"[{(]|\\left\("):
            value = self.number(depth + 1)
            self.expect({"{": r"\}", "(": r"\)"}.get(opening[0], r"\\right\)"))
            return value
        return _decimal(self.expect(_DECIMAL))

    def _argument(self, depth: int) -> Fraction:
        """As in TeX, an argument without braces is a single digit."""
        if digit := self.take("[0-9]"):
            return Fraction(digit[0])
        self.expect(r"\{")
        value = self.number(depth + 1)
        self.expect(r"\}")
        return value


def _decimal(match: re.Match[str]) -> Fraction:
    places, period = match["places"] or "", match["period"]
    digits = re.sub("[^0-9]", "", match["whole"]) + places
    if not digits and not period:
        raise _Unsupported
    value = Fraction(int(digits or 0))
    if period:
        value += Fraction(int(period), 10 ** len(period) - 1)
    return value * Fraction(10) ** (int(match["exponent"] or 0) - len(places))
