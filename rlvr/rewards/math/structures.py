r"""The grammar above formulas. It consumes all of the text or gives up.

list      := statement (("," | ";" | "and" | "or") statement)*
statement := (label ("=" | "\in"))? union (relation union)*
union     := term (("\cup" | "\cap" | "\setminus") term)*
term      := set | tuple | interval | matrix | numeral | clock | word | ratio | quantity
"""

import re
from dataclasses import replace

from rlvr.rewards.math import readings, statements
from rlvr.rewards.math.cursor import Cursor, spell
from rlvr.rewards.math.expressions import ExpressionParser
from rlvr.rewards.math.limits import Budget, Unsupported
from rlvr.rewards.math.matrices import MatrixParser
from rlvr.rewards.math.rules import Rules
from rlvr.rewards.math.spelled import read_label, read_spelled
from rlvr.rewards.math.statements import REAL_LINE, as_region, as_scalar
from rlvr.rewards.math.tokens import Token, tokenize, with_plain_choices
from rlvr.rewards.math.tree import (
    INFINITY,
    MINUS_INFINITY,
    Answer,
    Chain,
    Collection,
    Combination,
    Expr,
    Interval,
    Labelled,
    Matrix,
    Ratio,
    Scalar,
    Tuple,
    Word,
    negative,
)
from rlvr.rewards.math.units import check_scope, read_unit
from rlvr.rewards.math.vocabulary import CURRENCIES

_SEPARATORS = (",", ";", "or", "and")
_RELATIONS = ("=", "<", ">", r"\le", r"\ge", r"\ne")
_SET_OPERATIONS = (r"\cup", r"\cap", r"\setminus")
_INFIXES = (r"\over", r"\choose")
_ENDS_TERM = frozenset({*_SEPARATORS, *_RELATIONS, *_SET_OPERATIONS, r"\in"})
_STATES_NO_ORDER = frozenset({"or", r"\pm", r"\mp", r"\{"})
_MAY_BE_ABOUT = re.compile(r"(?:\A|=|\\text\{)\s*+~[\s}]*+-?[0-9.]|~=")  # a tilde is a space only to TeX
_MAY_BE_TIME = re.compile(r"[0-9:]*[0-9]-[0-9:]+|(?:[0-9]+:)*0[0-9][0-9:]*")
_EMPTY_SET = Collection((), braced=True)
_PHRASES: dict[str, Answer] = {
    **dict.fromkeys(("no solution", "no solutions", "empty set", "the empty set"), _EMPTY_SET),
    **dict.fromkeys(("all real numbers", "all reals"), REAL_LINE),
}


def parse(text: str, budget: Budget, rules: Rules, commas_group_digits: bool = True) -> Answer:
    tokens = tokenize(text, commas_group_digits)
    if rules.both_readings and "~" in text and _MAY_BE_ABOUT.search(text):
        raise Unsupported("its tilde may mean approximately")
    cursor = Cursor(with_plain_choices(tokens) if rules.loose_choices else tokens, budget, rules)
    if cursor.peek(len(cursor.until(_INFIXES))).text in _INFIXES:  # the box is the group of 3 \over 4
        cursor = Cursor([Token("symbol", "{"), *cursor.tokens, Token("symbol", "}")], budget, rules)
    answer = _Parser(cursor).listing()
    cursor.expect("")
    return answer


class _Parser:
    def __init__(self, cursor: Cursor) -> None:
        self._cursor = cursor
        self._expressions = ExpressionParser(cursor)
        self._matrices = MatrixParser(cursor, self._expressions)

    def listing(self) -> Answer:
        start = self._cursor.at
        items, separators = self._items()
        listed = statements.listing(items, separators)
        if self._cursor.rules.ordered and isinstance(listed, Collection):
            texts = {token.text for token in self._cursor.tokens[start : self._cursor.at]}
            if separators and self._cursor.rules.both_readings:
                texts.discard(r"\{")  # a list of sets has an order
            return replace(listed, braced=True) if texts & _STATES_NO_ORDER else listed
        return listed

    def _items(self) -> tuple[list[Answer], set[str]]:
        items, separators = self._both_signs(), set()
        while separator := self._cursor.take(*_SEPARATORS):
            separators.add((separator == "," and self._cursor.take("or", "and")) or separator)
            items += self._both_signs()
        if self._cursor.rules.both_readings and "or" in separators and _bounds_several(items):
            raise Unsupported("`or` joins conditions on different unknowns")
        return items, separators

    def _both_signs(self) -> list[Answer]:
        """A statement with a plus-minus is read twice, and gives two."""
        parser, start = self._expressions, self._cursor.at
        outer = parser.upper_sign, parser.plus_minuses
        parser.upper_sign, parser.plus_minuses = True, []
        readings = [self._statement()]
        if parser.plus_minuses:
            if parser.plus_minuses.count(r"\pm") > 1 or parser.plus_minuses.count(r"\mp") > 1:
                raise Unsupported("two plus-minus signs may be linked or independent")
            self._cursor.at, parser.upper_sign = start, False
            readings.append(self._statement())
        parser.upper_sign, parser.plus_minuses = outer
        return readings

    def _statement(self) -> Answer:
        cursor = self._cursor
        head = cursor.until(_ENDS_TERM)
        if cursor.peek(len(head)).text not in ("=", r"\in") or not (name := read_label(head)):
            return self._relation()
        cursor.at += len(head)
        if cursor.advance().text == r"\in":
            members = self._union()
            return statements.labelled(name, members if isinstance(members, Collection) else as_region(members))
        sides, signs = self._sides()
        if set(signs) - {"="}:
            raise Unsupported("these relations cannot be chained")
        return statements.labelled(name, Chain(tuple(sides)) if signs else sides[0])

    def _relation(self) -> Answer:
        sides, signs = self._sides()
        if not signs:
            return sides[0]
        return statements.equality(sides) if set(signs) == {"="} else statements.inequality(sides, signs)

    def _sides(self) -> tuple[list[Answer], list[str]]:
        sides, signs = [self._union()], []
        while sign := self._cursor.take(*_RELATIONS):
            signs.append(sign)
            sides.append(self._union())
        return sides, signs

    def _union(self) -> Answer:
        cursor = self._cursor
        parts, ops = [self._term()], set()
        while op := cursor.take(*_SET_OPERATIONS, "-", "U"):
            ops.add({"-": r"\setminus", "U": r"\cup"}.get(op, op))
            parts.append(self._term())
        if len(ops) > 1:
            raise Unsupported("mixed operations on sets need parentheses")
        if not ops:
            return parts[0]
        return Combination(ops.pop(), tuple(map(as_region, parts)))

    def _term(self) -> Answer:
        cursor = self._cursor
        if name := cursor.take(r"\R", r"\emptyset"):
            return REAL_LINE if name == r"\R" else _EMPTY_SET
        opener, tokens = cursor.peek().text, cursor.until(_ENDS_TERM)
        has_parts = len(cursor.until(_ENDS_TERM, 1)) < cursor.group_length() - 2
        wrapped = opener == "{" and len(cursor.until(_INFIXES, 1)) == len(tokens) - 2
        if opener in (r"\{", r"\langle") or has_parts or wrapped:
            with cursor.nested():
                return self._set() if opener == r"\{" else self._bracketed()
        if spelled := read_spelled(tokens):
            cursor.at += len(tokens)
            return _PHRASES.get(spelled.text.lower(), spelled) if isinstance(spelled, Word) else spelled
        if any(token.text == r"\begin" for token in tokens):
            return self._matrices.sum()
        quantity = replace(self._quantity(), spelling=spell(tokens))
        parts = [quantity.expr]
        while not quantity.unit and cursor.take(":"):
            parts.append(self._expressions.sum())
        if len(parts) > 1 and cursor.rules.both_readings and _MAY_BE_TIME.fullmatch(quantity.spelling):
            raise Unsupported("it may be a ratio or a time")
        return Ratio(tuple(parts)) if len(parts) > 1 else quantity

    def _quantity(self) -> Scalar:
        cursor = self._cursor
        signed = cursor.peek().text in ("+", "-") and cursor.peek(1).text in (r"\infty", *CURRENCIES)
        minus = signed and cursor.advance().text == "-"
        if cursor.take(r"\infty"):
            return Scalar(MINUS_INFINITY if minus else INFINITY)
        currency = cursor.take(*CURRENCIES)
        first = int(cursor.peek().text == "-")
        group_end = cursor.at + first + cursor.group_length(first) if cursor.peek(first).text == "(" else None
        start = cursor.at
        expr = self._expressions.sum()
        literal = readings.literal(cursor.tokens[start : cursor.at], expr) if cursor.rules.both_readings else ""
        closed = cursor.at == group_end
        unit = read_unit(cursor, currency)
        # In 1 + 35% or -$3 + 2, a sign belongs to one term only.
        if minus and expr.op == "sum":
            raise Unsupported("it is unclear how much the minus covers")
        if unit and not closed:
            check_scope(expr, unit)
        return Scalar(negative(expr) if minus else expr, unit, literal=literal)

    def _set(self) -> Answer:
        cursor = self._cursor
        cursor.expect(r"\{")
        if cursor.take(r"\}"):
            return _EMPTY_SET
        head = spell(cursor.until(("|", ":", ",")))
        name = cursor.peek().text
        after = 1 if head == name else 3
        if cursor.peek().kind == "letter" and head in (name, rf"{name}\in\R") and cursor.peek(after).text in ("|", ":"):
            cursor.at += after + 1
            condition = self.listing()
            cursor.expect(r"\}")
            match condition:
                case Labelled(bound, Interval() | Combination() as region) if bound == name:
                    return region
            raise Unsupported("the condition of the set does not bound its variable")
        items, separators = self._items()
        cursor.expect(r"\}")
        if any(isinstance(item, Labelled) for item in items):
            return statements.listing(items, separators)
        if "or" in separators:
            raise Unsupported("`or` offers a choice")
        return Collection(tuple(items), braced=True)

    def _bracketed(self) -> Answer:
        cursor = self._cursor
        opener = cursor.expect("(", "[", "{", r"\langle")
        if opener == "{":
            inside = self.listing()
            cursor.expect("}")
            return inside
        items = [self._statement()]
        while cursor.take(","):
            items.append(self._statement())
        brackets = opener + cursor.expect(*((r"\rangle",) if opener == r"\langle" else (")", "]")))
        if brackets == "()" and len(items) == 1:
            return items[0]
        if self._matrices.transposed():
            if brackets not in ("()", "[]"):
                raise Unsupported("the brackets do not match")
            return Matrix(tuple((_entry(item),) for item in items))
        unbounded = any(isinstance(item, Scalar) and item.expr in (INFINITY, MINUS_INFINITY) for item in items)
        named = all(isinstance(item, Labelled) for item in items)
        if len(items) == 2 and opener != r"\langle" and not named and (brackets != "()" or unbounded):
            return statements.interval(items[0], items[1], (opener == "[", brackets[1] == "]"), bracketed=True)
        if brackets in ("(]", "[)"):
            raise Unsupported("the brackets do not match")
        return Tuple(tuple(items), round=brackets == "()")


def _bounds_several(items: list[Answer]) -> bool:
    """x_1 = 2 and x_2 = 3 may be the roots of one unknown, but x_1 > 2 and x_2 > 3 are about two."""
    named = [item for item in items if isinstance(item, Labelled)]
    has_region = any(isinstance(item.value, Interval | Combination) for item in named)
    return has_region and len({item.name for item in named}) > 1


def _entry(item: Answer) -> Expr:
    scalar = as_scalar(item)
    if scalar.unit:
        raise Unsupported("a vector's entries cannot have units")
    return scalar.expr
