"""A position in the tokens, shared by the parts of the parser."""

from bisect import bisect_left
from collections.abc import Container, Iterator
from contextlib import contextmanager

from rlvr.errors import excerpt
from rlvr.rewards.math.limits import MAX_DEPTH, Budget, Unsupported
from rlvr.rewards.math.rules import Rules
from rlvr.rewards.math.tokens import BOLD, Token

_END = Token("end", "")
_OPENERS = frozenset({"(", "[", "{", r"\{", r"\langle", r"\begin"})
_CLOSERS = frozenset({")", "]", "}", r"\}", r"\rangle", r"\end"})


class Cursor:
    def __init__(self, tokens: list[Token], budget: Budget, rules: Rules) -> None:
        self.tokens = tokens
        self.at = 0
        self.budget = budget
        self.rules = rules
        self.bold = {token.text for token in tokens if token.mark == BOLD}
        self._depth = 0
        self._partners = _pair_brackets(tokens)
        self._matrices = [at for at, token in enumerate(tokens) if token.text == r"\begin"]

    def peek(self, ahead: int = 0) -> Token:
        at = self.at + ahead
        return self.tokens[at] if 0 <= at < len(self.tokens) else _END

    def advance(self) -> Token:
        self.budget.spend(12)
        token = self.peek()
        self.at += 1
        return token

    def take(self, *texts: str) -> str | None:
        return self.advance().text if self.peek().text in texts else None

    def expect(self, *texts: str) -> str:
        if self.peek().text not in texts:
            raise self.unexpected()
        return self.advance().text

    def unexpected(self) -> Unsupported:
        text = self.peek().text
        return Unsupported(f"{excerpt(text, 20)} is not understood there" if text else "it ends too soon")

    def group_length(self, ahead: int = 0) -> int:
        """How many tokens the bracket at this place spans, with its partner; 1 for any other token."""
        at = self.at + ahead
        return self._partners.get(at, at) - at + 1

    def matrix_at(self, ahead: int) -> bool:
        """Whether a matrix starts at this place, or a bracket that holds one."""
        at = self.at + ahead
        return bisect_left(self._matrices, at) < bisect_left(self._matrices, at + self.group_length(ahead))

    def until(self, stops: Container[str], ahead: int = 0) -> list[Token]:
        """The tokens up to a stop or the end of the enclosing brackets. Stops inside other brackets do not count."""
        end = ahead
        while (text := self.peek(end).text) and text not in stops and text not in _CLOSERS:
            end += self.group_length(end)
        self.budget.spend(4 + end - ahead)
        return self.tokens[self.at + ahead : self.at + end]

    @contextmanager
    def nested(self) -> Iterator[None]:
        self.budget.spend(4)
        self._depth += 1
        if self._depth > MAX_DEPTH:
            raise Unsupported(f"it is nested over {MAX_DEPTH} deep")
        yield
        self._depth -= 1


def spell(tokens: list[Token]) -> str:
    return "".join(token.text for token in tokens)


def _pair_brackets(tokens: list[Token]) -> dict[int, int]:
    """Any closer pairs with any opener, as in (1, 4]. The grammar checks their kinds."""
    partners, opened = {}, []
    for at, token in enumerate(tokens):
        if token.text in _OPENERS:
            opened.append(at)
        elif token.text in _CLOSERS and opened:
            partners[opened.pop()] = at
    if opened:
        raise Unsupported("a bracket is not closed")
    return partners
