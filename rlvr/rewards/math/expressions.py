r"""The grammar of numbers and formulas. Wherever people disagree on a reading, as with `1/2x`, it gives up.

sum     := sign? product (sign product)*
product := term (("*" | "/") sign? term)*
term    := factor+
factor  := atom ("!" | "!!")? ("^" exponent)?
"""

from decimal import Decimal
from fractions import Fraction

from rlvr.rewards.math import readings
from rlvr.rewards.math.cursor import Cursor, spell
from rlvr.rewards.math.limits import Unsupported
from rlvr.rewards.math.tokens import CROSS, Token
from rlvr.rewards.math.tree import LOG_FACTOR, Expr, apply, negative, number, variable
from rlvr.rewards.math.units import unit_name
from rlvr.rewards.math.vocabulary import FUNCTIONS, LOGARITHMS, TRIGONOMETRY

SIGNS = ("+", "-", r"\pm", r"\mp")
_ENCLOSURES = {
    "(": (")", None),
    "[": ("]", None),
    "|": ("|", "abs"),
    r"\lvert": (r"\rvert", "abs"),
    r"\lfloor": (r"\rfloor", "floor"),
    r"\lceil": (r"\rceil", "ceiling"),
}
_ROOTS = {"√": 2, "∛": 3, "∜": 4}
_ACCENTS = frozenset({r"\bar", r"\hat", r"\vec"})
_STARTS_FACTOR = FUNCTIONS | _ACCENTS | {*_ENCLOSURES, *_ROOTS, "{", r"\frac", r"\binom", r"\sqrt", r"\pi"}
_DEGREE = apply("quotient", Expr("pi"), number(180))


class ExpressionParser:
    def __init__(self, cursor: Cursor) -> None:
        self._cursor = cursor
        self._in_bars = False
        self._in_angle = False
        self.upper_sign = True  # which sign of a plus-minus this pass reads
        self.plus_minuses: list[str] = []

    def sum(self) -> Expr:
        terms = [self._signed(self.sign(), self.product())]
        while self._cursor.peek().text in SIGNS:
            minus = self.sign() != bool(self._cursor.take("-"))
            terms.append(self._signed(minus, self.product()))
        return _joined("sum", terms)

    def sign(self) -> bool:
        """Takes a sign if there is one, and says whether it is a minus."""
        sign = self._cursor.take(*SIGNS)
        if sign in (r"\pm", r"\mp"):
            self.plus_minuses.append(sign)
            return (sign == r"\mp") == self.upper_sign
        return sign == "-"

    @staticmethod
    def _signed(minus: bool, expr: Expr) -> Expr:
        return negative(expr) if minus else expr

    def product(self) -> Expr:
        cursor = self._cursor
        parts, factors, divided = [], self._term(), False
        in_order = [(False, factor) for factor in factors]
        while not cursor.matrix_at(1) and (op := cursor.take("*", "/")):
            crossed = cursor.peek(-1).mark == CROSS
            minus, term = self.sign(), self._term()
            if op == "*":  # a/b * c/d stays flat, however long it is
                in_order += [(crossed and not at, factor) for at, factor in enumerate(term)]
                parts += factors
                factors, divided = [self._signed(minus, _joined("product", term))], False
            elif divided or len(term) > 1:
                raise Unsupported("it is unclear how much stands under the slash")
            else:
                factors, divided = [apply("quotient", _joined("product", factors), self._signed(minus, term[0]))], True
        if cursor.rules.both_readings and len(in_order) > 1:
            factors += readings.product_tags(in_order, cursor.bold, cursor.rules.crosses)
        return _joined("product", parts + factors)

    def _term(self) -> list[Expr]:
        cursor = self._cursor
        starts, factors = [cursor.peek().text], [self._factor()]
        while self.factor_follows():
            if cursor.peek().text == "|" and "|" in starts and starts[-1] != "|":
                raise Unsupported("it is unclear which bars pair")
            starts.append(cursor.peek().text)
            factors.append(self._factor())
            if cursor.rules.both_readings and starts[-1] == "(" and starts[-2] != "(":
                factors[-1] = readings.tagged_argument(*factors[-2:])
        return factors

    def factor_follows(self) -> bool:
        before, token, after = (self._cursor.peek(ahead) for ahead in (-1, 0, 1))
        if token.kind == "number":  # n 2^n and 3! 4!, but not x2 or 4 7
            after_exponent = self._cursor.peek(-2).text == "^"
            return after.text in ("^", "!") and (before.kind != "number" or after_exponent)
        if token.text == "{":  # 2{3} is printed as 23
            return after.kind == "letter" or after.text in (r"\sqrt", r"\pi", "(")
        if self._cursor.matrix_at(0):
            return False
        return _is_letter(token) or (token.text in _STARTS_FACTOR and not (token.text == "|" and self._in_bars))

    def _factor(self) -> Expr:
        cursor = self._cursor
        base = self._atom()
        if cursor.take("!"):
            base = apply("double factorial" if cursor.take("!") else "factorial", base)
        if cursor.take("^"):
            base = apply("power", base, self._exponent())
            last, follower = cursor.peek(-1), cursor.peek()
            runs_on = follower.kind == "letter" and not follower.spaced and base.args[0].op == "e"
            if cursor.rules.both_readings and last.kind == "number" and (runs_on or last.text + follower.text == "1/"):
                raise Unsupported("it is unclear where the exponent ends")  # as in e^2x and x^1/2
        return apply("product", base, _DEGREE) if self._in_angle and cursor.take("°") else base

    def _exponent(self) -> Expr:
        cursor = self._cursor
        if cursor.peek().text == "{":
            return self._argument()
        minus = bool(cursor.take("-"))
        if cursor.peek().kind == "number" and "e" in cursor.peek().text.lower():
            raise Unsupported("it is unclear where the exponent ends")
        return self._signed(minus, _literal(cursor.advance().text) if cursor.peek().kind == "number" else self._atom())

    def _argument(self) -> Expr:
        """What TeX takes as an argument: a group, or one character."""
        cursor = self._cursor
        token = cursor.peek()
        if cursor.take("{"):
            return self._enclosed("}")
        if token.text == r"\frac":
            with cursor.nested():
                return self._atom()
        if token.kind == "number" and len(token.text) == 1:
            return _literal(cursor.advance().text)
        if token.kind == "letter" or token.text == r"\pi":
            return _constant_or_variable(cursor.advance().text)
        raise cursor.unexpected()

    def _enclosed(self, closer: str) -> Expr:
        cursor, in_bars = self._cursor, self._in_bars
        with cursor.nested():
            self._in_bars = closer == "|"
            inside = self.sum()
            if closer == "}" and (op := cursor.take(r"\over", r"\choose")):
                inside = apply("quotient" if op == r"\over" else "binomial", inside, self.sum())
            cursor.expect(closer)
            self._in_bars = in_bars
        return inside

    def _atom(self) -> Expr:
        cursor = self._cursor
        token = cursor.peek()
        if token.kind == "number":
            return self._number()
        if _is_letter(token, leading=True) or token.text in _ACCENTS:
            return self._name()
        if token.text not in _STARTS_FACTOR:
            raise cursor.unexpected()
        if token.text == "{":
            return self._braced()
        text = cursor.advance().text
        if text in _ENCLOSURES:
            closer, op = _ENCLOSURES[text]
            opens_answer = cursor.peek(-2).text in ("", "=")
            inside = self._enclosed(closer)
            enclosed, alone = apply(op, inside) if op else inside, opens_answer and not cursor.peek().text
            return readings.tagged_enclosure(text, enclosed, alone) if cursor.rules.both_readings else enclosed
        if text == r"\binom":
            return apply("binomial", self._argument(), self._argument())
        if text == r"\frac":
            fraction = apply("quotient", self._argument(), self._argument())
            return readings.tagged_fraction(fraction) if cursor.rules.both_readings else fraction
        if text == r"\pi":
            return Expr("pi")
        return self._function(text) if text in FUNCTIONS else self._root(text)

    def _braced(self) -> Expr:
        r"""Braces are not printed, so `2{x+1}`, `{2x}^2` and `{2}\frac12` show other than they group."""
        cursor = self._cursor
        length, follower = cursor.group_length() - 2, cursor.peek(cursor.group_length()).text
        visible = self._braces_show() or len(cursor.until((r"\over", r"\choose"), 1)) < length
        has_terms = len(cursor.until(SIGNS, 1)) < length
        has_slash = len(cursor.until(("/",), 1)) < length
        inside = self._argument()
        raised = follower in ("^", "!") and (has_slash or inside.op == "product")
        if not visible and (has_terms or raised or follower == r"\frac"):
            raise Unsupported("its braces are invisible, and change the reading")
        return inside

    def _braces_show(self) -> bool:
        """Whether the braces here hold just a pair of parentheses."""
        cursor = self._cursor
        return cursor.peek(1).text == "(" and cursor.group_length(1) == cursor.group_length() - 2

    def _root(self, sign: str) -> Expr:
        cursor = self._cursor
        degree = self._enclosed("]") if sign == r"\sqrt" and cursor.take("[") else number(_ROOTS.get(sign, 2))
        if cursor.peek().text == "{" or (sign == r"\sqrt" and cursor.peek().text != "("):
            radicand = self._argument()
        elif cursor.peek().kind == "number":
            radicand = _literal(cursor.advance().text)
        else:
            with cursor.nested():
                radicand = self._atom()
        if cursor.peek().text in ("^", "!") and cursor.peek(-1).text not in ("}", ")"):
            raise Unsupported("it is unclear how much stands under the root")
        return apply("power", radicand, apply("quotient", number(1), degree))

    def _number(self) -> Expr:
        cursor = self._cursor
        text = cursor.advance().text
        ahead = [cursor.peek(offset) for offset in range(7)]
        shape = "".join("0" if token.text.isdigit() and token.kind == "number" else token.text + " " for token in ahead)
        if "e" in text.lower() and cursor.peek().text in ("^", "!"):
            raise Unsupported("it is unclear where the exponent ends")
        if "." in text and shape.startswith("( 0)"):
            raise Unsupported("digits in parentheses may be a period or a factor")
        for mixed in ("0/ 0", r"\frac { 0} { 0} ", r"\frac { 0} 0", r"\frac 0{ 0} "):
            if shape.startswith(mixed):
                length = mixed.count("0") + mixed.count(" ")
                top, bottom = (_integer(token.text) for token in ahead[:length] if token.kind == "number")
                cursor.at += length
                if not text.isdigit() or not 0 < top < bottom or cursor.peek().text in ("^", "!", "/"):
                    raise Unsupported("a number before a fraction may be a whole part or a factor")
                return number(_integer(text) + Fraction(top, bottom))
        return _literal(text)

    def _name(self) -> Expr:
        cursor = self._cursor
        name = cursor.advance().text
        if name in _ACCENTS:
            braced = cursor.take("{")
            if cursor.peek().kind != "letter":
                raise cursor.unexpected()
            name += cursor.advance().text
            if braced:
                cursor.expect("}")
        if cursor.take("_"):
            if cursor.peek().kind == "symbol" and cursor.peek().text != "{":
                raise cursor.unexpected()
            name += "_" + spell([cursor.advance() for _ in range(cursor.group_length())]).strip("{}")
        if name in ("f", "g") and cursor.peek().text == "(":
            raise Unsupported(f"the function {name} is unknown")
        return _constant_or_variable(name)

    def _function(self, name: str) -> Expr:
        cursor = self._cursor
        base = self._argument() if name == r"\log" and cursor.take("_") else None
        power = self._argument() if cursor.take("^") else None
        if power == number(-1):
            if name not in TRIGONOMETRY:
                raise Unsupported(f"{name} to the power -1 may be an inverse or a reciprocal")
            name, power = r"\arc" + name[1:], None
        in_angle, self._in_angle = self._in_angle, name in TRIGONOMETRY
        with cursor.nested():
            argument = self._function_argument(name)
        self._in_angle = in_angle
        if name != r"\log":
            call = apply(name[1:], argument)
        elif base:
            call = apply("quotient", apply("ln", argument), apply("ln", base))
        else:
            call = apply("product", apply("ln", argument), apply("power", variable(LOG_FACTOR), number(2)))
        return apply("power", call, power) if power else call

    def _function_argument(self, name: str) -> Expr:
        cursor = self._cursor
        if cursor.peek().text in ("{", *_ENCLOSURES):
            unseen = cursor.peek().text == "{" and not self._braces_show()  # \sin{2}x is printed as sin 2x
            argument = self._argument() if cursor.peek().text == "{" else self._atom()
            after = cursor.peek()
            runs_on = unseen and (after.kind == "letter" or after.text in ("^", r"\pi"))
            if runs_on or after.text == "!" or (after.text == "^" and name in LOGARITHMS):
                raise Unsupported(f"it is unclear where the argument of {name} ends")
            return apply("product", argument, _DEGREE) if self._in_angle and cursor.take("°") else argument
        minus, factors = bool(cursor.take("-")), [self._factor()]
        while self.factor_follows() and cursor.peek().text not in FUNCTIONS:
            token, after_variable = cursor.peek(), bool(factors[-1].variables)
            if token.text == "(" and after_variable:  # \sin x (1 + x)
                break
            in_coefficient = token.text == r"\sqrt" and name in TRIGONOMETRY and not after_variable
            if not (in_coefficient or token.text == r"\pi" or (token.kind == "letter" and token.text not in "ei")):
                raise Unsupported(f"it is unclear where the argument of {name} ends")
            factors.append(self._factor())
        if name in TRIGONOMETRY and cursor.peek().text == "/" and cursor.peek(1).kind == "number":  # \sin \pi/6
            raise Unsupported(f"it is unclear where the argument of {name} ends")
        return self._signed(minus, _joined("product", factors))


def _is_letter(token: Token, leading: bool = False) -> bool:
    r"""A lone letter in \text is a variable too, unless it follows a quantity and is a unit."""
    lone = token.kind == "word" and len(token.text) == 1
    return token.kind == "letter" or (lone and token.text in "eixyz") or (lone and leading and not unit_name(token))


def _constant_or_variable(name: str) -> Expr:
    return Expr(name.lstrip("\\")) if name in ("e", "i", r"\pi") else variable(name)


def _joined(op: str, parts: list[Expr]) -> Expr:
    return parts[0] if len(parts) == 1 else apply(op, *parts)


def _integer(digits: str) -> int:
    return int(Decimal(digits or 0))  # int() alone obeys a limit that any library may lower


def _literal(text: str) -> Expr:
    mantissa, _, exponent = text.lower().partition("e")
    decimal, _, period = mantissa.partition("r")
    whole, _, places = decimal.partition(".")
    value = Fraction(_integer(whole + places))
    if period:
        value += Fraction(_integer(period), 10 ** len(period) - 1)
    literal = number(value / 10 ** len(places))
    return apply("product", literal, apply("power", number(10), number(_integer(exponent)))) if exponent else literal
