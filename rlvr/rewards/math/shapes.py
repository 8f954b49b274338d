"""What a formula's form says about where it must be tested."""

from rlvr.rewards.math.tree import Expr

STEPS = frozenset({"floor", "ceiling"})
PERIODIC = frozenset({"sin", "cos", "tan", "cot", "sec", "csc"})
_COUNTING = frozenset({"factorial", "double factorial", "binomial"})
_RATIONAL = frozenset({"number", "variable", "sum", "product", "negative", "quotient"})
_SMOOTH = _RATIONAL | _COUNTING | PERIODIC | {"exp", "sinh", "cosh", "tanh", "coth", "sech", "csch"}
_BENT_AT_ZERO = frozenset({"power", "abs", "ln"})


def has_pieces(node: Expr) -> bool:
    """Whether this operation may have a corner, a jump or an edge to its domain."""
    if not node.variables or node.op in _SMOOTH:
        return False
    if node.op == "power" and node.args[1].op == "number" and node.args[1].value.denominator == 1:
        return False
    return not (node.op in _BENT_AT_ZERO and is_positive(node.args[0]))


def bends_only_at_zero(piece: Expr) -> bool:
    """As the root of a product of variables does, whatever constants it holds."""
    return piece.op in _BENT_AT_ZERO and _is_monomial(piece.args[0])


def grows_fast(node: Expr) -> bool:
    """Whether this operation needs too many digits far from 0."""
    exponential = node.op == "power" and bool(node.args[1].variables)
    return exponential or node.op in _SMOOTH - _RATIONAL - PERIODIC


def _is_monomial(expr: Expr) -> bool:
    if not expr.variables or expr.op == "variable":
        return True
    if expr.op == "power":
        return not expr.args[1].variables and _is_monomial(expr.args[0])
    return expr.op in ("product", "quotient", "negative", "abs") and all(map(_is_monomial, expr.args))


def is_positive(expr: Expr) -> bool:
    match expr.op:
        case "product" | "quotient":
            return all(map(is_positive, expr.args))
        case "sum":
            others = [term for term in expr.args if not _is_square(term)]
            return bool(others) and all(map(is_positive, others))
        case "power":
            return is_positive(expr.args[0]) and all(node.op in _RATIONAL for node in expr.args[1].walk())
    return expr.op in ("e", "pi") or expr.value > 0


def _is_square(expr: Expr) -> bool:
    return expr.op == "power" and expr.args[0].op == "variable" and expr.args[1].value in (2, 4)
