import random

import numpy

from rlvr import verify

# Dense at every scale, and of both signs.
GRID = numpy.concatenate([sign * numpy.geomspace(1e-6, 1e8, 5001) for sign in (1, -1)])
FUNCTIONS = {r"\left|#\right|": numpy.abs, r"\sin(#)": numpy.sin, r"\cos(#)": numpy.cos, "(#)^2": numpy.square}


def formula(steps, bars):
    """Its text and its values, with an absolute value after each step in `bars`."""
    text, values = "x", GRID
    for at, step in enumerate(steps):
        if isinstance(step, tuple):
            text, values = rf"\frac{{{text}}}{{{step[0]}}}+{step[1]}", values / step[0] + step[1]
        else:
            text, values = step.replace("#", text), FUNCTIONS[step](values)
        if at in bars:
            text, values = rf"\left|{text}\right|", numpy.abs(values)
    return text, values


def test_formulas_that_differ_anywhere_on_a_dense_grid_are_never_accepted():
    rng, accepted, differing = random.Random(0), 0, 0
    for _ in range(200):
        lines = [(10 ** rng.randint(0, 5), rng.choice([0, 0, 0.999, -0.999, 2, -300])) for _ in range(4)]
        steps = rng.choices([*FUNCTIONS, *lines], k=3)
        (ours, values), (theirs, others) = (formula(steps, rng.sample(range(3), rng.randint(0, 2))) for _ in range(2))
        differs = not numpy.allclose(values, others, rtol=1e-9, atol=1e-9)
        paid = verify(rf"\boxed{{{ours}}}", theirs).reward == 1
        assert not (paid and differs), (ours, theirs)
        accepted, differing = accepted + (paid and ours != theirs), differing + differs
    assert min(accepted, differing) > 20
