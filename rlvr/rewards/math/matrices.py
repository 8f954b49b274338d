r"""The grammar of vectors and matrices. They may be scaled and added, but not multiplied together.

sum  := sign? term (sign term)*
term := (product "*"?)? (matrix | "(" sum ")") transpose? ("*"? product)?
"""

from rlvr.rewards.math.cursor import Cursor
from rlvr.rewards.math.expressions import SIGNS, ExpressionParser
from rlvr.rewards.math.limits import Unsupported
from rlvr.rewards.math.tree import Expr, Matrix, apply, number

_CLOSERS = {"(": ")", "[": "]"}


class MatrixParser:
    def __init__(self, cursor: Cursor, expressions: ExpressionParser) -> None:
        self._cursor = cursor
        self._expressions = expressions

    def sum(self) -> Matrix:
        terms = [self._term()]
        while self._cursor.peek().text in SIGNS:
            terms.append(self._term())
        if len({(len(term.rows), len(term.rows[0])) for term in terms}) > 1:
            raise Unsupported("matrices of different shapes cannot be added")
        if len(terms) == 1:
            return terms[0]
        rows = zip(*(term.rows for term in terms), strict=True)
        return Matrix(tuple(tuple(apply("sum", *entries) for entries in zip(*row, strict=True)) for row in rows))

    def transposed(self) -> bool:
        cursor = self._cursor
        if not cursor.take("^"):
            return False
        braced = cursor.take("{")
        cursor.expect("T", r"\top")
        if braced:
            cursor.expect("}")
        return True

    def _term(self) -> Matrix:
        cursor, expressions = self._cursor, self._expressions
        factors = [number(-1)] if expressions.sign() else []
        if not cursor.matrix_at(0):
            factors.append(expressions.product())
            cursor.take("*")
        if opener := cursor.take(*_CLOSERS):
            with cursor.nested():
                rows = self.sum().rows
            cursor.expect(_CLOSERS[opener])
        else:
            rows = self._rows()
        if self.transposed():
            rows = tuple(zip(*rows, strict=True))
        if cursor.take("*") or expressions.factor_follows():
            factors.append(expressions.product())
        cursor.budget.spend(6 * len(rows) * len(rows[0]))
        if factors:
            rows = tuple(tuple(apply("product", *factors, entry) for entry in row) for row in rows)
        return Matrix(rows)

    def _rows(self) -> tuple[tuple[Expr, ...], ...]:
        cursor = self._cursor
        cursor.expect(r"\begin")
        rows = [self._row()]
        while cursor.take("\\\\") and cursor.peek().text != r"\end":
            rows.append(self._row())
        cursor.expect(r"\end")
        if len({len(row) for row in rows}) > 1:
            raise Unsupported("the rows of the matrix differ in length")
        return tuple(rows)

    def _row(self) -> tuple[Expr, ...]:
        entries = [self._expressions.sum()]
        while self._cursor.take("&"):
            entries.append(self._expressions.sum())
        return tuple(entries)
