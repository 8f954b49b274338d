"""The kinds of answer that are known by their spelling: numerals, clock times, words and labels."""

import re
from itertools import pairwise
from string import ascii_lowercase

from rlvr.rewards.math.cursor import spell
from rlvr.rewards.math.limits import MAX_WORDS, Unsupported
from rlvr.rewards.math.tokens import CHOICES, Token
from rlvr.rewards.math.tree import Answer, Clock, Expr, Numeral, Scalar, Word, apply, number, variable
from rlvr.rewards.math.vocabulary import GREEK, SHORT_WORDS

_BASES = "two three four five six seven eight nine ten eleven twelve".split()  # noqa: SIM905
_DIGITS, _BASE = r"-?[0-9A-Z]+(?:\.[0-9A-Z]+)?", "|".join(["[0-9]{1,2}", *_BASES])
_NUMERAL = re.compile(
    rf"({_DIGITS}|\({_DIGITS}\)|\{{{_DIGITS}\}})(?:_|base)((?:{_BASE})|\{{(?:{_BASE}|\([0-9]{{1,2}}\))\}})"
)
_CLOCK = re.compile(r"([0-9]{1,2})(:[0-5][0-9](?::[0-5][0-9])?)?(?:([ap])\.?m\.?)?", re.IGNORECASE)
_LETTER = "(?:[A-Za-z]|" + "|".join(re.escape(name) for name in sorted(GREEK)) + ")"
_NAME = rf"(?:{_LETTER}|\\(?:bar|hat|vec)(?:{_LETTER}|\{{{_LETTER}\}}))(?:_(?:[0-9]+|{_LETTER}|\{{[^{{}}]+\}}))?"
_ARGUMENT = rf"(?:{_NAME}|-?[0-9.]+)"
_LABEL = re.compile(
    rf"{_NAME}(?:'*|\^\{{-1\}}(?=\())(?:\({_ARGUMENT}(?:,{_ARGUMENT})*\))?"  # x, a_n, y', f^{-1}(x), g(2)
    r"|P[(\[][^()\[\]P]+[)\]]|E[(\[][^()\[\]E]+[)\]]"  # P(X = 5)
    r"|\\frac\{d[A-Za-z]\}\{d[a-z]\}"
    r"|[A-Z]{2}|\\(?:bar|vec)\{[A-Z]{2}\}|m?\\angle[A-Z]{1,3}"
)


def read_spelled(tokens: list[Token]) -> Answer | None:
    text = spell(tokens)
    if any(token.kind == before.kind == "number" for before, token in pairwise(tokens)):
        return None
    return _numeral(text) or _clock(text, tokens) or _code(text, tokens) or _word(tokens)


def read_label(tokens: list[Token]) -> str | None:
    """The name, if these tokens before an equals sign only name what follows. `2x` and `x^2` do more."""
    text = spell(tokens)
    if len(tokens) == 1 and tokens[0].kind == "word" and len(text) > 1:
        return None if text.lower() in SHORT_WORDS - {"max", "min"} else text.lower()
    if _LABEL.fullmatch(text) and f"({tokens[0].text})" not in text:
        return re.sub("[{}]", "", text)
    return None


def canonical_digits(digits: str) -> str:
    return re.sub(r"^(-?)0+(?=[0-9A-Z])", r"\1", digits.upper())


def _numeral(text: str) -> Numeral | Scalar | None:
    found = _NUMERAL.fullmatch(text)
    if not found:
        return None
    digits, name = canonical_digits(found[1].strip("(){}")), found[2].strip("(){}")
    base = _BASES.index(name) + 2 if name in _BASES else int(name)
    is_variable = len(digits) == 1 and digits.isalpha()
    if is_variable or not 2 <= base <= 36 or any(int(digit, 36) >= base for digit in re.findall(r"\w", digits)):
        return None
    if base == 10 and digits.isdigit() and len(digits) < 100:
        return Scalar(number(int(digits)))
    return Numeral(digits, base, len(found[1].strip("(){}")))


def _clock(text: str, tokens: list[Token]) -> Clock | None:
    found = _CLOCK.fullmatch(text)
    if not found or not (found[2] or (found[3] and (tokens[1].kind == "word" or "." in text))):  # 3pm may be 3 p m
        return None
    half = f"{found[3].lower()}m" if found[3] else ""
    return Clock((str(int(found[1])), *(found[2] or ":00").split(":")[1:]), half)


def _code(text: str, tokens: list[Token]) -> Word | None:
    """Capitals with digits after them, such as 1A2B, are no formula."""
    digit_follows = any(before.kind != "number" == token.kind for before, token in pairwise(tokens))
    if digit_follows and re.fullmatch("[0-9A-Z]+", text) and not any(token.spaced for token in tokens[1:]):
        return Word(text, prose=False, product=None, algebraic=False)
    return None


def _word(tokens: list[Token]) -> Word | None:
    choice = len(tokens) == 3 and (tokens[0].text, tokens[2].text) == ("(", ")") and tokens[1].text in CHOICES
    if choice:
        tokens = tokens[1:2]
    if not tokens or tokens[0].kind not in ("letter", "word") or any(token.text in GREEK for token in tokens):
        return None
    text = "".join(" " * token.spaced + token.text for token in tokens).strip()
    if any(token.kind == "word" and len(token.text) > 1 for token in tokens):
        if not re.fullmatch(r"[^\W\d_]{2}(?:[^\W_]|[ '.]|-(?=[^\W\d_]))*|[A-Za-z](?:[ '-][^\W\d_]+)+", text):
            return None
        if len(text.split()) > MAX_WORDS:
            raise Unsupported(f"it is prose of over {MAX_WORDS} words")
        return Word(text, prose=True, product=None, algebraic=False)
    if not text.isalpha():
        return None
    letters = [Expr(letter) if letter in "ei" else variable(letter) for letter in text]
    if len(text) == 1:
        in_text = tokens[0].kind == "word"
        product = None if choice and in_text else letters[0]
        is_choice = choice or (in_text and text.isupper())
        return Word(text, prose=choice or in_text, product=product, algebraic=not is_choice)
    if len(set(text)) < len(text) or re.fullmatch("[ivx]*i[ivx]*", text):  # ii and iv are Roman numerals
        return Word(text, prose=len(text) > 2, product=None, algebraic=False)
    in_order = text.lower() in ascii_lowercase
    prose = len(text) > 2 and (text.istitle() or (not in_order and bool(re.search("[aeiou]", text.lower()))))
    algebraic = text.islower() and not prose and (len(text) == 2 or list(text) == sorted(text))
    return Word(text, prose=prose, product=apply("product", *letters), algebraic=algebraic)
