"""Cuts an answer into tokens, dropping what only changes its looks."""

import re
from string import ascii_lowercase
from typing import NamedTuple

from rlvr.errors import excerpt
from rlvr.rewards.math.limits import MAX_CHARACTERS, Unsupported
from rlvr.rewards.math.notation import rewritten
from rlvr.rewards.math.vocabulary import BARE_UNITS, FUNCTIONS, GREEK, PLAIN_NAMES, SHORT_WORDS, SYMBOLS


class Token(NamedTuple):
    kind: str  # number, letter (a variable), word, or symbol
    text: str  # a number has no separators, and its repeating digits follow an "r"
    spaced: bool = False
    mark: str = ""  # CROSS or BOLD, which may be mere looks, or may show a vector


CROSS, BOLD = "\u00d7", "bold"
CHOICES = frozenset("ABCDEFGHIJabcdefghij")


_DECIMALS = r"""
    (?:\.(?=[0-9]|\\(?:overline|bar|dot)) (?P<places>[0-9]*)
        (?: \s*\\(?:overline|bar)\s* (?P<bar>\{\s*[0-9]+\s*\}|[0-9])
          | (?P<dots>\\dot\s*(?:\{[0-9]\}|[0-9]) (?:[0-9]*\\dot\s*(?:\{[0-9]\}|[0-9]))?) )?
    )?
    (?P<exponent>[eE][+-]?[0-9]+(?![0-9.]))?
"""
_GROUPS = r"[1-9][0-9]{0,2}(?:(?:,\\!\s*|\{,\}|\\[,;: ]\s*|[ ~\u00a0\u2009\u202f])[0-9]{3})+(?![0-9]|(?<=\s...)/)"
_COMMA_GROUPS = r"(?<![0-9],)[1-9][0-9]{0,2}(?:,[0-9]{3})+(?![0-9]|,[0-9])"
_DIGITS = r"[0-9]+|(?=\.(?:[0-9]|\\(?:overline|bar|dot)))"
_PLAIN_NUMBER, _NUMBER, _COMMA_NUMBER = (
    re.compile(rf"(?P<whole>{whole}){_DECIMALS}", re.VERBOSE)
    for whole in (_DIGITS, f"{_GROUPS}|{_DIGITS}", f"{_GROUPS}|{_COMMA_GROUPS}|{_DIGITS}")
)
_PIECE = re.compile(
    r"""
      (?P<space> (?:\s|~|\\[,;:\s]|\\\Z|\\(?:thin|en)space(?![A-Za-z]))+ )
    | (?P<ignored> \$ | \\[!()\[\]] | \\(?:left|right)\s*\.
        | \\(?:left|right|middle|[Bb]igg?[lr]?|(?:display|text)style|rm|bf|[Ll]arge|LARGE|[Hh]uge|small)(?![A-Za-z])
        | \\math(?:bf|it|rm)(?=\s+[A-Za-z0-9\\]) | \\color\{[a-z]+\} | \\phantom\{-\} )
    | (?P<prose> \\(?:text(?:bf|it|rm|normal|sf|tt)?|mbox|emph|mathrm|operatorname)\s*\{ )
    | (?P<style> \\(?:math(?:bf|it|sf)|boldsymbol|bm|underline|textcolor\{[a-z]+\})\s*\{ )
    | \\(?P<edge>begin|end)\s*\{(?:[pb]?matrix|smallmatrix|array)\}
    | (?P<number> (?=[0-9]|\.(?:[0-9]|\\(?:overline|bar|dot))) )
    | (?P<letters> [A-Za-zÀ-ÖØ-öø-ž]+ )
    | (?P<symbol> \\[A-Za-z]+ | \\. | \*\* | [<>]= | \+/- | . )
    """,
    re.VERBOSE | re.DOTALL,
)
# The e is Euler's number in 3e-1, and not in 1e-5, 2.5e-3, 3e5 or 3e-05.
_EULER_SUM = re.compile(r"(?!1e)[0-9]+e[+-][0-9]")
_TAKES_AN_ARGUMENT = frozenset({"^", "_", r"\sqrt", r"\frac", r"\binom"})
_BRACKETS = {"(": 1, "[": 1, r"\{": 1, r"\langle": 1, ")": -1, "]": -1, r"\}": -1, r"\rangle": -1}
_SEPARATORS = frozenset({"", ",", ";", "or", "and", "="})
_NEEDS_MORE = frozenset("+-*/(")
_BOLD_FONT = re.compile(r"\\(?:mathbf|textbf|boldsymbol|bm|bf)\s*\{?\s*\Z")


def tokenize(text: str, commas_group_digits: bool) -> list[Token]:
    if len(text) > MAX_CHARACTERS:
        raise Unsupported(f"it has over {MAX_CHARACTERS:,} characters")
    tokens = _Scanner(rewritten(text), commas_group_digits).scan()
    if tokens and tokens[-1].text == ".":
        tokens.pop()
    # A wide space is harmless beside a comma or after a sign. Elsewhere it may part two answers, so it is refused.
    texts = ["", *(token.text for token in tokens), ""]
    return [
        token
        for token, before, after in zip(tokens, texts, texts[2:], strict=False)
        if token.text != r"\quad" or not (_SEPARATORS & {before, after} or before in _NEEDS_MORE)
    ]


def with_plain_choices(tokens: list[Token]) -> list[Token]:
    """`B)`, `B:`, `[B]` and `Option B` become `(B)`."""
    letters = tokens[1:] if len(tokens) > 1 and tokens[0].text.lower() in ("option", "choice") else tokens
    match [token.text for token in letters]:
        case [letter, ")" | ":"] | [letter, ".", ")"] | ["(", letter, ")"] if letter in CHOICES:
            pass
        case ["[", letter, "]"] if letter in CHOICES and letter.isupper():
            pass
        case [letter] if letter in CHOICES and letters is not tokens:
            pass
        case _:
            return tokens
    return [Token("symbol", "("), next(token for token in letters if token.text == letter), Token("symbol", ")")]


class _Scanner:
    def __init__(self, text: str, commas_group_digits: bool) -> None:
        self._text = text
        self._commas_group_digits = commas_group_digits
        self._at = 0
        self._tokens: list[Token] = []
        self._spaced = False
        self._brackets = 0
        self._braces: list[tuple[bool, bool]] = []  # for each open one: is it a token, and is its content prose

    def scan(self) -> list[Token]:
        while piece := _PIECE.match(self._text, self._at):
            self._at = piece.end()
            match piece.lastgroup:
                case "space":
                    self._spaced = True
                case "prose" | "style":
                    self._open(self._previous() in _TAKES_AN_ARGUMENT, piece.lastgroup == "prose")
                case "edge":
                    self._emit("symbol", "\\" + piece["edge"])
                case "number":
                    self._number()
                case "letters":
                    self._letters(piece[0])
                case "symbol":
                    self._symbol(SYMBOLS.get(piece[0], piece[0]))
            if mark := self._mark(piece):
                self._tokens[-1] = self._tokens[-1]._replace(mark=mark)
        if self._braces:
            raise Unsupported("a brace is not closed")
        return self._tokens

    def _mark(self, piece: re.Match[str]) -> str:
        if piece[0] in (r"\times", CROSS):
            return CROSS
        is_letter = (piece["letters"] and len(piece[0]) == 1) or piece[0] in GREEK
        return BOLD if is_letter and _BOLD_FONT.search(self._text, max(0, piece.start() - 20), piece.start()) else ""

    def _emit(self, kind: str, text: str) -> None:
        self._tokens.append(Token(kind, text, self._spaced))
        self._spaced = False

    def _previous(self) -> str:
        return self._tokens[-1].text if self._tokens else ""

    def _in_prose(self) -> bool:
        return bool(self._braces) and self._braces[-1][1]

    def _open(self, visible: bool, prose: bool) -> None:
        self._braces.append((visible, prose))
        if visible:
            self._emit("symbol", "{")

    def _symbol(self, text: str) -> None:
        self._brackets += _BRACKETS.get(text, 0)
        if text == "(" and self._in_prose() and self._spaced and self._previous()[-1:].isdigit():
            raise Unsupported("a remark in parentheses follows a number")
        if text == "{":
            self._open(True, self._in_prose())
        elif text == "}" and not self._braces:
            raise Unsupported("a brace is not opened")
        elif text == r"\boxed":
            if self._previous() != "=" and any(token.text != "{" for token in self._tokens):
                raise Unsupported("a box inside it holds only a part of the answer")
        elif text != "}" or self._braces.pop()[0]:
            self._emit("letter" if text in GREEK else "symbol", text)

    def _number(self) -> None:
        found = (_PLAIN_NUMBER if self._previous() in _TAKES_AN_ARGUMENT else _NUMBER).match(self._text, self._at)
        assert found
        if self._commas_group_digits and self._previous() not in _TAKES_AN_ARGUMENT:
            grouped = _COMMA_NUMBER.match(self._text, self._at)
            if grouped and (not self._brackets or ",0" in grouped["whole"]):  # (3,125) is a point
                found = grouped
        if self._previous() == "," and re.match("0[0-9]", found["whole"]):
            raise Unsupported(f"{excerpt(found['whole'])} after a comma is neither a number nor a group of digits")
        text = _digits(found["whole"])
        if found["places"] is not None:
            text += "." + found["places"]
        if period := found["bar"] or found["dots"]:
            text += "r" + _digits(period)
        self._at = found.end()
        if _EULER_SUM.fullmatch(found[0]):
            self._at = found.start("exponent")
        elif found["exponent"]:
            text += found["exponent"]
        self._emit("number", text)

    def _letters(self, run: str) -> None:
        prose, name = self._in_prose(), PLAIN_NAMES.get(run)
        # In prose, sec is a unit and tan a colour, unless an argument follows.
        if name and (not prose or name not in FUNCTIONS or re.match(r"\}?\s*[(\\^_\w]", self._text[self._at :])):
            is_unit = run == "sec" and prose and bool(self._tokens) and self._text.startswith("}^", self._at)
            self._emit(*(("word", run) if is_unit else ("letter" if name in GREEK else "symbol", name)))
        elif run.lower() in ("or", "and"):
            self._emit("symbol", run.lower())
        elif self._is_word(run, prose):
            self._emit("word", run)
        else:
            for letter in run:
                self._emit("letter", letter)

    def _is_word(self, run: str, prose: bool) -> bool:
        if prose:
            return len(run) > 1 or not self._text[: self._at - 1][-1:].isdigit()  # \text{7m} is as doubtful as 7m
        if run in BARE_UNITS and self._tokens and (self._spaced or run == "cm"):
            return self._tokens[-1].kind != "letter" and self._previous() not in "+-*/=(,{"
        pronounceable = len(run) > 3 and run not in ascii_lowercase and bool(re.search("[aeiou]", run, re.IGNORECASE))
        return pronounceable or run.lower() in SHORT_WORDS or not run.isascii()


def _digits(text: str) -> str:
    return re.sub("[^0-9]", "", text)
