"""Random answers, with SymPy, mpmath and plain membership as the references."""

import random
from fractions import Fraction

import mpmath
import pytest
import sympy

from rlvr import verify

X, Y = sympy.symbols("x y", real=True)


def reason(answer, reference):
    return verify(rf"\boxed{{{answer}}}", reference).reason


def latex(expr):
    return sympy.latex(expr, ln_notation=True, inv_trig_style="full")


def plain(expr):
    return str(expr).replace("E", "e").replace("I", "i")


def rational(rng):
    return sympy.Rational(rng.choice([-1, 1]) * rng.randint(1, 12), rng.choice([1, 1, 2, 3, 7]))


def formula(rng, leaves, depth):
    if not depth:
        return rng.choice(leaves) * rational(rng) + rng.choice([0, rational(rng)])
    a, b = formula(rng, leaves, depth - 1), formula(rng, leaves, rng.randrange(depth))
    return rng.choice([a + b, a - b, a * b, a**2, a / b if sympy.expand(b) else a])


LEAVES = {
    "radicals": [sympy.sqrt(2), sympy.sqrt(3), sympy.sqrt(6), sympy.cbrt(5)],
    "pi and e": [sympy.pi, sympy.E],
    "complex": [sympy.I, sympy.sqrt(3) * sympy.I],
    "rational functions": [X, Y],
    "trigonometry": [sympy.sin(X), sympy.cos(2 * X), sympy.exp(X)],
}


@pytest.mark.parametrize("kind", LEAVES)
def test_a_random_expression_matches_its_respellings_and_never_a_perturbed_value(kind):
    rng = random.Random(kind)
    for _ in range(25):
        expr = formula(rng, LEAVES[kind], 2)
        reference = latex(expr)
        for text in (latex(sympy.expand(expr, trig=True)), latex(sympy.together(expr)), plain(sympy.expand(expr))):
            assert reason(f"{text}+0", reference) == "correct", (text, reference)
            nudge = f"10^{{-{rng.randint(0, 60)}}}" + rng.choice(["", r"\pi", "x", "i"])
            assert reason(f"{text}+{nudge}", reference) == "wrong", (text, nudge, reference)


FUNCTIONS = {
    name: getattr(mpmath, name.replace("arc", "a"))
    for name in "sin cos tan cot sec csc arcsin arccos arctan sinh cosh tanh coth sech csch exp ln sqrt".split()  # noqa: SIM905
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_function_has_mpmaths_first_sixty_digits_and_equals_no_decimal(name):
    rng = random.Random(name)
    for _ in range(4):
        top = rng.randint(1, 96) * (1 if name in ("ln", "sqrt") else rng.choice([1, -1]))
        bottom = 97 if name in ("arcsin", "arccos") else rng.choice([97, 101, 103]) * rng.choice([1, 1000])
        top *= 1 if name.startswith("arc") else rng.choice([1, 20])
        with mpmath.workdps(150):
            digits = int(mpmath.floor(FUNCTIONS[name](mpmath.mpf(top) / bottom) * 10**60))
        call = rf"\{name}{{\frac{{{top}}}{{{bottom}}}}}"
        assert reason(rf"\lfloor 10^{{60}}{call}\rfloor", str(digits)) == "correct"
        assert reason(call, f"{digits}/10^{{60}}") == "wrong"


def test_an_absolute_value_is_never_its_inside_however_briefly_that_is_negative():
    rng = random.Random(0)
    for _ in range(40):
        root, gap = rational(rng) * rng.choice([1, 10, 100]), sympy.Rational(1, 10 ** rng.randint(0, 3))
        inside = (X - root) * (X - root - gap) * rng.choice([1, X**2 + 1, 1 / (X**2 + 2)])
        text = latex(rng.choice([inside, sympy.expand(inside)]))
        assert reason(rf"\left|{text}\right|", text) == "wrong", text
        assert reason(rf"\sqrt{{\left({text}\right)^2}}", text) == "wrong", text


def test_unions_of_intervals_match_just_when_they_hold_the_same_points():
    rng, found = random.Random(0), set()

    def union():
        parts, points = [], set()
        for _ in range(rng.randint(2, 3)):
            (low, high), left, right = sorted(rng.sample(range(4), 2)), rng.choice("[("), rng.choice("])")
            parts.append(f"{left}{low},{high}{right}")
            points |= {Fraction(n, 2) for n in range(2 * low + (left == "("), 2 * high + (right == "]"))}
        return r"\cup".join(parts), points

    for _ in range(400):
        (answer, ours), (reference, theirs) = union(), union()
        found.add(ours == theirs)
        assert reason(answer, reference) == ("correct" if ours == theirs else "wrong"), (answer, reference)
    assert found == {True, False}


def test_order_counts_in_tuples_and_vectors_but_not_in_lists():
    rng = random.Random(0)
    for _ in range(100):
        values = [rng.choice([1, 2, sympy.sqrt(2), sympy.Rational(-1, 2)]) for _ in range(rng.randint(2, 4))]
        others = rng.sample(values, len(values))
        others[0] = rng.choice([others[0], others[1]])
        ours, theirs = [f"2({latex(each)})/2" for each in others], [latex(each) for each in values]
        for form, joint, same in (
            ("{}", ", ", sorted(others) == sorted(values)),
            ("({})", ", ", others == values),
            (r"\begin{{pmatrix}}{}\end{{pmatrix}}", r"\\", others == values),
        ):
            answer, reference = form.format(joint.join(ours)), form.format(joint.join(theirs))
            assert reason(answer, reference) == ("correct" if same else "wrong"), (answer, reference)


def test_a_plane_matches_its_multiples_and_no_other_plane():
    rng = random.Random(0)
    for _ in range(40):
        terms = [X, Y, sympy.Symbol("z"), 1]
        plane, moved = sum(rational(rng) * term for term in terms), rational(rng) * rng.choice(terms)
        scaled, reference = rational(rng) * plane, f"{latex(plane)} = 0"
        assert reason(f"{latex(scaled + moved)} = {latex(moved)}", reference) == "correct"
        assert reason(f"{latex(scaled)} = {latex(moved)}", reference) == "wrong"
