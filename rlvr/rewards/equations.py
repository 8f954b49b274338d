"""Finds the arithmetic equations in a text, and checks them exactly.

A right step that is called wrong teaches a policy to hide its work. So whatever may be part of something larger, as
`2 = 5` is of `x + 2 = 5`, is passed over.
"""

import re
from collections.abc import Iterator
from fractions import Fraction
from itertools import pairwise

MAX_SIDE_CHARACTERS = 200
MAX_POWER_BITS = 4096

_NUMBER = r"(?:\d+(?:\.\d+)?|\.\d+)"
_SPELLINGS = tuple(
    (re.compile(pattern), plain)
    for pattern, plain in (
        (r"\\\\|\\[\[\]()]|<<|>>|\$\$", "\n"),
        (r"\\?\$|\\left\b|\\right\b|\\[!,]|&|[€£]", ""),
        (r"(?m)^[ \t]*(?:[-*+] |\d+\) )", ""),  # a list's marks
        (r"(?<=\d)(?:,|\{,\})(?=\d{3}(?!\d))", ""),
        (r"(?<=[\d)])(?:\*\*| \*\* )(?=[\d(])", "^"),
        (r"\*\*", ""),
        (r"\\times(?![a-z])|\\cdot(?![a-z])|[\u00d7\u00b7]|(?<=[\d)]) ?x ?(?=\d)", "*"),
        (r"\\div(?![a-z])|\u00f7", "/"),
        (r"[\u2212\u2013]", "-"),
        (r"\^\{([^{}]{1,40})\}", r"^(\1)"),
        (r"(?<=\d)(?: ?(?=\\[dt]?frac)| and (?=\d+/\d))", "#"),  # perhaps a mixed number
        (r"\\[dt]?frac\{([^{}]{1,60})\}\{([^{}]{1,60})\}", r"((\1)/(\2))"),
        (r"\\boxed\{([^{}]{1,100})\}", r"\1"),
    )
)
_CHAIN = re.compile(r"(?:[0-9+\-*/^()= \t]|\.(?=[0-9]))+")
_TOKEN = re.compile(rf"{_NUMBER}|\S")
_CONTINUES = r"(?:of|times|plus|minus|over|by|with|remainder|mod|sqrt|log|ln|sin|cos|tan|thousand|million|percent)\b"
_JOINS = r"(?:and|so|then|but|which|because|since)\b"
# A chain's first side counts only after the start of a line, punctuation or a word of prose.
_OPENS = re.compile(rf"(?:\A|\n|[.,;:?!\"'`]\s|\D:|(?<![\\\w])(?!{_CONTINUES})(?:[A-Za-z']{{2,}}|a)\s)\s*\Z")
# Its last likewise, and not before words that lead on to more arithmetic, as in `= 1 apple + 4 pears`.
_CLOSES = re.compile(
    rf"\s*?(?:\Z|\n|[.,;:?\"'`](?![\d.\\])|\s{_JOINS}"
    rf"|\s(?!{_CONTINUES})[A-Za-z]{{2,}}\b(?!(?:(?!\b{_JOINS})[A-Za-z /])*[-+*(=%\d]))"
)


class _Unreadable(Exception):
    pass


def equations(text: str) -> Iterator[tuple[str, bool]]:
    """Each equation, and whether it holds. `a = b = c` is two."""
    for pattern, plain in _SPELLINGS:
        text = pattern.sub(plain, text)
    for chain in _CHAIN.finditer(text):
        if len(sides := chain[0].replace("==", "=").split("=")) < 2:
            continue
        start, end = chain.end() - len(chain[0].lstrip()), chain.start() + len(chain[0].rstrip())
        after_word = text[max(0, start - 40) : start].rstrip(" \t")[-1:].isalpha()
        if not _OPENS.search(text[max(0, start - 40) : start]) or (after_word and text.startswith(("- ", "+"), start)):
            sides[0] = ""
        if not _CLOSES.match(text[end : end + 60]):
            sides[-1] = ""
        for left, right in pairwise(side.strip() for side in sides):
            if (holds := _holds(left, right)) is not None:
                yield f"{left} = {right}", holds


def _holds(left: str, right: str) -> bool | None:
    """None if it is no step: a side cannot be read, or nothing is worked out, as in 1 = 100 for dollars and cents."""
    if all(re.fullmatch(rf"-?{_NUMBER}", side) for side in (left, right)):
        return None
    try:
        first, second = _Side(left).value(), _Side(right).value()
    except _Unreadable:
        return None
    except ZeroDivisionError:
        return False if right and left else None
    rounded = re.fullmatch(r"-?\d*\.(\d+)", right)
    return first == second or bool(rounded and abs(first - second) <= Fraction(1, 2 * 10 ** len(rounded[1])))


class _Side:
    """Sums, products and whole powers of rational numbers. Its length bounds the work and the depth."""

    def __init__(self, text: str) -> None:
        if len(text) > MAX_SIDE_CHARACTERS:
            raise _Unreadable
        self._tokens = ["", *reversed(_TOKEN.findall(text))]

    def value(self) -> Fraction:
        return self._sum(until="")

    def _sum(self, until: str) -> Fraction:
        total = self._product()
        while sign := self._take("+", "-"):
            total += self._product() * (1 if sign == "+" else -1)
        if self._tokens[-1] != until:
            raise _Unreadable
        return total

    def _product(self) -> Fraction:
        total, operator = self._power(), ""
        while self._tokens[-1] in ("*", "/", "("):
            if operator == "/" and self._tokens[-1] == "(":  # people read 6/2(3) both ways
                raise _Unreadable
            operator = self._take("*", "/")
            total = total / self._power() if operator == "/" else total * self._power()
        return total

    def _power(self) -> Fraction:
        if self._take("-"):
            return -self._power()
        if self._take("("):
            base, _ = self._sum(until=")"), self._take(")")
        elif re.fullmatch(_NUMBER, self._tokens[-1]):
            base = Fraction(self._tokens.pop())
        else:
            raise _Unreadable
        if not self._take("^"):
            return base
        exponent = self._power()
        if (
            exponent.denominator > 1
            or abs(exponent) * max(map(int.bit_length, base.as_integer_ratio())) > MAX_POWER_BITS
        ):
            raise _Unreadable
        return base ** int(exponent)

    def _take(self, *wanted: str) -> str:
        return self._tokens.pop() if self._tokens[-1] in wanted else ""
