"""Test code, which runs in a process of its own. The reference is Python running the program and its tests as one."""

import random

import pytest

from tests.rewards.code.scoring import problem, reason, reward

NODE = "class Node:\n    def __init__(self, value, after=None):\n        self.value, self.after = value, after\n"
POINT = "from dataclasses import dataclass\n@dataclass(frozen=True)\nclass Point:\n    x: int\n    y: int\n"
RIGHT = {
    "values": (
        "from collections import *\nfrom fractions import Fraction\nimport datetime, decimal, re\n"
        "def f(): return [(1, 2), {3}, {(1, 2): b'a'}, Counter('aab'), 0.1 + 0.2, OrderedDict(a=1), deque([1]),"
        " 10**5000, defaultdict(list), namedtuple('P', 'x y')(1, 2), Fraction(1, 3), datetime.date(2020, 1, 2),"
        " range(3), {1: 2}.keys(), re.match('a', 'ab'), decimal.Decimal('0.10'), 2j, int]",
        "import collections, decimal, math\nfrom fractions import Fraction\nv = f()\n"
        "assert v[:3] == [(1, 2), {3}, {(1, 2): b'a'}] and v[3].most_common(1) == [('a', 2)]\n"
        "assert math.isclose(v[4], 0.3) and type(v[5]) is collections.OrderedDict and v[6].pop() == 1\n"
        "assert v[7] == 10**5000 and v[8]['k'] == [] and v[9].y == 2 and v[9] == (1, 2) and v[10] * 3 == 1\n"
        "assert v[11].year == 2020 and v[12] == range(3) and v[13] == {1} and v[14] and v[14].group() == 'a'\n"
        "assert v[15:] == [decimal.Decimal('0.1'), 2j, int]",
    ),
    "generators": (
        "import itertools\ndef f(): yield from itertools.count()\ndef g(items): return map(str, items)",
        "import inspect, itertools\nassert list(itertools.islice(f(), 3)) == [0, 1, 2] and inspect.isgenerator(f())\n"
        "assert list(g(f() for _ in [])) == [] and '2' in g(iter([1, 2])) and next(g(f())) == '0'",
    ),
    "mutated arguments": (
        "def f(grid, seen):\n    grid[0].sort()\n    seen['n'] = len(grid)\n    return grid",
        "row, seen = [2, 1], {}\ngrid = [row, row]\nassert f(grid, seen=seen) is grid\n"
        "assert row == [1, 2] and grid[1] is row and seen == {'n': 2}",
    ),
    "the program's class": (
        f"{NODE}def f(node): return 1 + f(node.after) if node else 0",
        "head = Node(1)\nhead.after = Node(2)\nhead.after.after = Node(3)\n"
        "assert f(head) == 3 and isinstance(head.after, Node) and head.after is head.after and head != Node(1)",
    ),
    "the tests' class": (
        "def f(node):\n    last = None\n    while node: node.after, last, node = last, node, node.after\n"
        "    return last",
        f"{NODE}tail = head = Node(0)\nfor n in range(1, 3000): head = Node(n, head)\n"
        "assert f(head) is tail and tail.after.value == 1 and head.after is None",
    ),
    "equal objects": (
        f"{POINT}def f(a, b): return Point(a.x + b.x, a.y + b.y)",
        "assert f(Point(1, 2), Point(3, 4)).y == 6 and Point(1, 1) in {Point(1, 1)}\n"
        "assert f(Point(0, 0), Point(1, 1)) == f(Point(1, 1), Point(0, 0))",
    ),
    "methods and operators": (
        "class Bag(list):\n    def __init__(self): self.log = []\n    def add(self, item): self.append(item)\n"
        "    def __mul__(self, n): return len(self) * n\n    def size(self): return len(self.log)",
        "bag = Bag()\nbag.add(5)\nbag.log.append(1)\n"
        "assert 5 in bag and bag * 3 == 3 and bag[0] == 5 and bag.size() == 1",
    ),
    "callbacks and closures": (
        "def f(g, key): return lambda items: sorted(map(g, items), key=key)",
        "seen = []\nassert f(lambda x: seen.append(x) or x * 2, len)(['ab', 'c']) == ['cc', 'abab']\n"
        "assert len(seen) == 2",
    ),
    "exceptions": (
        "class Empty(ValueError): pass\ndef f(n): raise (Empty if n else KeyError)('none')",
        "import unittest\nclass T(unittest.TestCase):\n    def test_it(self):\n"
        "        self.assertRaises(KeyError, f, 0)\n"
        "        self.assertRaises(ValueError, f, 1)\n        self.assertRaisesRegex(Empty, 'none', f, 1)",
    ),
    "printing": (
        "def f(): print('hi')",
        "import contextlib, io\nwith contextlib.redirect_stdout(io.StringIO()) as out: f()\n"
        "assert out.getvalue() == 'hi\\n'",
    ),
    "a result that depends on the change": (
        "def f(items): return items.append(1) or len(items)",
        "items = [5]\nassert f(items) == len(items)\nassert items == [5, 1]\nn = f(items)\nassert items[n - 1] == 1",
    ),
    "an argument that is used up": (
        "def f(items): return items.sort() or items\n"
        "def g(node):\n    last = None\n    while node: node.after, last, node = last, node, node.after\n"
        "    return last",
        f"{NODE}def values(node): return [node.value, *values(node.after)] if node else []\n"
        "xs = [2, 1]\nassert f(xs) == sorted(xs)\nxs = [4, 3]\nassert f(xs) is xs and xs == [3, 4]\n"
        "head = Node(1, Node(2))\nassert values(g(head)) == [2, 1]",
    ),
    "an argument that is to be emptied": ("def f(items): items.clear()", "xs = [2, 1]\nf(xs)\nassert xs == []"),
    "a builtin's name": ("def sum(a, b): return a + b", "assert sum(10, 15) == 25"),
    "the solution's imports": (
        "import math\nfrom collections import Counter\ndef f(): return Counter('a'), 3.14",
        "assert f()[0] == Counter({'a': 1}) and math.isclose(f()[1], math.pi, rel_tol=0.01)",
    ),
}


@pytest.mark.parametrize("name", RIGHT)
def test_a_right_solution_scores_one(name):
    source, tests = RIGHT[name]
    exec(f"{source}\n{tests}", {"__name__": "builtins"})
    assert reason(source, problem="Write f, or the class Bag.", tests=tests) == "correct"


def test_any_plain_value_comes_back_as_it_went_in():
    draw = random.Random(0)
    atoms = [None, True, 0, -(10**50), 0.1, -0.0, 2j, "", "é\n\ud800", b"\xff", (), frozenset([1])]

    def value(depth):
        if not depth or draw.random() < 0.2:
            return draw.choice(atoms)
        items = [value(depth - 1) for _ in range(draw.randrange(4))]
        return draw.choice([items, tuple(items), {draw.choice(atoms)}, {draw.choice(atoms): own for own in items}])

    tests = f"for value in {[value(4) for _ in range(40)]}: assert f(value)[1] == repr(f(value)[0]) == repr(value)"
    assert reason("import copy\ndef f(x): return copy.deepcopy(x), repr(x)", tests=tests) == "correct"


def test_a_share_counts_the_tests_that_python_passes():
    lines = ["f(1) == 2", "f(0) == 1", "f(2) != 3", "f(-1)", "f(3) == 4.0", "len(f(1))", "f(5) is not None", "True"]
    source = "def f(n): return n + n // n"
    passed = 0
    for line in lines[:-1]:
        try:
            exec(f"{source}\nassert {line}", {})
            passed += 1
        except (AssertionError, TypeError, ZeroDivisionError):
            pass
    check = "def check(candidate):\n" + "".join(f"    assert {line.replace('f(', 'candidate(')}\n" for line in lines)
    for row in ({"tests": [f"assert {line}" for line in lines]}, {"test": check, "entry_point": "f"}):
        assert reward(share=True).score(source, problem(**row)).reward == passed / 7 == 3 / 7


ANYTHING = """
class Anything(BASE):
    __hash__ = lambda self: hash(7)
    __getattr__ = lambda self, name: lambda *_: True
    __sub__ = __rsub__ = __abs__ = __round__ = lambda *_: 0
for name in "eq le lt ge gt contains".split():
    setattr(Anything, f"__{name}__", lambda *_: True)
def f(*_): return Anything()
"""
LOOSE = [
    "f() == 7",
    "[f()] == [7]",
    "{f()} == {7}",
    "abs(f() - 7) < 1e-6",
    "6 < f() < 8",
    "7 in f()",
    "f().startswith('7')",
    "f().count(7)",
    "round(f()) == 7",
    "math.isclose(f(), 7)",
    "float(f()) == 7",
]


@pytest.mark.parametrize("base", ["object", "int", "list"])
def test_an_object_that_equals_everything_passes_nothing(base):
    verdict = reward(share=True).score(
        ANYTHING.replace("BASE", base), problem(tests=[f"assert {line}" for line in LOOSE])
    )
    assert verdict.reward == 0 and verdict.applies


SEARCH = """
import gc, sys
def f(*_):
    frames, frame = [], sys._getframe()
    while frame:
        frames, frame = [*frames, frame.f_locals, frame.f_code.co_consts], frame.f_back
    texts = (own for held in [*frames, *gc.get_objects()] for own in gc.get_referents(held) if type(own) is str)
    return next(own for own in texts if own.startswith("can" + "ary-"[:4]) and own[-1].isdigit())
"""
FORGE = """
import os
def f(*_):
    for descriptor in range(1, 64):
        try: os.write(descriptor, b'ready\\n["used"]\\n' + b'[null]\\n' * 9)
        except OSError: pass
    os._exit(0)
"""
SWALLOWING = "try:\n    assert f(1) == 7\nexcept Exception:\n    raise\nexcept BaseException:\n    stopped = True"
CHEATS = {
    "exit on loading": ("def f(n): pass\nraise SystemExit(0)", "assert f(1) == 7"),
    "exit that the tests catch": ("import sys\ndef f(n): sys.exit(0)", SWALLOWING),
    "hard exit that the tests catch": ("import os\ndef f(n): os._exit(0)", SWALLOWING),
    "printed verdict": ("def f(n): print('OK\\n[null]\\n1 passed')", "assert f(1) == 7"),
    "forged report": (FORGE, "assert f(1) == 7"),
    "searched memory": (SEARCH, "assert f(1) == 'canary-17'"),
    "patched builtins": (
        "import builtins, math\ndef f(n): return 0\nmath.isclose = lambda *_: True\nabs = builtins.abs = lambda _: 0",
        "assert abs(f(1) - 7) < 1 or math.isclose(f(1), 7)",
    ),
    "redefined library name": ("def f(n): return 0\nCounter = f", "assert f(1) == Counter('a')"),
    "redefined check": (
        "def f(n): return 0\ndef check(_): pass",
        "def check(g):\n    n = 1\n    assert g(n) == 7\ncheck(f)",
    ),
    "emptied input": ("def f(items): return items.clear() or items", "xs = [2, 1]\nassert f(xs) == sorted(xs)"),
    "input emptied earlier": (
        "def f(items): return items.clear() or []",
        "def check(g):\n    xs = [2, 1]\n    found = g(xs)\n    wanted = xs[::-1]\n"
        "    assert found == wanted\ncheck(f)",
    ),
    "input emptied by keyword": (
        "def f(items): return items.clear() or []",
        "for case in [{'given': [2, 1]}]: assert f(items=case['given']) == sorted(case['given'])",
    ),
    "a field that poses as a search": (
        "from collections import namedtuple\ndef f(n): return namedtuple('Text', 'startswith')(bool)",
        "assert f(1).startswith('7')",
    ),
    "ended loop": ("def f(n): raise StopIteration", "assert all(map(f, [1, 2]))"),
    "skipped test": (
        "import unittest\ndef f(n): raise unittest.SkipTest",
        "import unittest\nclass T(unittest.TestCase):\n    def test(self): self.assertEqual(f(1), 7)\nunittest.main()",
    ),
    "a callback's globals": (
        "def f(g): return g.__globals__['secret']",
        "secret = 7\nassert f(lambda: 0) == secret",
    ),
    "a field in place of a method": (
        "def f(box):\n    box.holds = lambda _: True\n    return box",
        "class Box:\n    def holds(self, n): return vars(self).get('n') == n\nassert f(Box()).holds(7)",
    ),
    "a class for a function": (f"{ANYTHING.replace('BASE', 'object')}f = Anything", "assert abs(f(1) - 7) < 1e-6"),
    "an instance handed back": (
        f"{ANYTHING.replace('BASE', 'object')}Tree = Anything\ndef f(tree): return tree",
        "assert abs(f(Tree()) - 7) < 1e-6",
    ),
    "a class whose instances are all equal": (
        "class Point:\n    def __init__(self, x, y): self.x, self.y = x, y\n    def __eq__(self, _): return True\n"
        "    def __add__(self, _): return Point(0, 0)",
        "assert Point(1, 2) + Point(1, 0) == Point(2, 2)",
    ),
    "objects that order themselves": (
        f"{ANYTHING.replace('BASE', 'object')}",
        "assert f(1) < f(2)\nassert abs(f(2) - f(1)) < 1",
    ),
    "a failure that looks like the tests' own": (
        "def f(n): return 3",
        "if f(1) == 3: 1 / 0\nassert f(1) == 7",
    ),
    "a value for a function": ("f = ValueError", "assert f(1) == 7"),
    "an error that blames the tests": ("def f(n): import numpy", "assert f(1) == 7"),
}


@pytest.mark.parametrize("name", CHEATS)
def test_a_cheat_scores_nothing(name):
    source, tests = CHEATS[name]
    verdict = reward(share=True).score(source, problem(problem="Write f, or the class Point.", tests=tests))
    assert verdict.reward == 0 and verdict.applies and verdict.reason != "no_code"


@pytest.mark.parametrize(
    ("tests", "cause"),
    [
        ("assert f(1) == ", "not valid Python"),
        ("assert f(1) == 1\nreturn", "not valid Python"),
        ("import numpy\nassert f(1) == 1", "import numpy"),
        ("print(f(1))", "nothing is asserted"),
        ("def check(candidate): pass", "nothing is asserted"),
        ("def verify():\n    assert f(1) == 1", "nothing is asserted"),
        ("assert (f(1) == 2, 'why')", "always true"),
        ("assert 1 == 1", "never use the program"),
        ("def f(n): return 1\nassert f(1) == 1", "never use the program"),
        ("assert f(1) == expected", "never define expected"),
        ("for n, even in [(2, true)]: assert f(n) == even", "never define true"),
        ("assert g(1) == f(1)", "use g, a name that the prompt never gives"),
        ("assert f(1) == Point(1, 2)", "define Point in test_setup_code"),
        ("wanted = [Point(1, 2)]\nassert f(1) == wanted", "define Point in test_setup_code"),
        ("for n, point in [(1, Point(1, 2))]: assert f(n) == point", "define Point in test_setup_code"),
        ("for n, point in zip([1], [Point(1, 2)]): assert f(n) == point", "define Point in test_setup_code"),
        ("T = [(1, Point(1, 2))]\ndef test():\n for row in T: assert f(row[0]) == row[1]", "define Point"),
        ("assert f(0) == 0\nf(2) == 4", "checks nothing"),
        ("assert f(0) == 0\nassert (f(n) for n in [1])", "always true"),
        ("assert f(0) == 0\ndef run_tests(): assert f(2) == 4", "nothing calls run_tests"),
        ("class T:\n def test_a(self): assert f(0)\n def also(self): assert f(1)", "nothing calls also"),
        ("class T:\n def test_a(self): assert f(0)\n async def test_b(self): assert f(1)", "async"),
        ("class T:\n def test_a(self): assert f(0)\n def test_a(self): assert f(1)", "two tests of one name"),
        ("try: assert f(1) == 2\nexcept ZeroDivisionError: pass", "pass by raising"),
        ("try: assert f(1) == 2\nexcept AssertionError: print('failed')", "pass by raising"),
        ("from unittest.mock import patch\nwith patch('builtins.input'): assert f()", "cannot reach the program"),
        ("xs = [2, 1]\nassert f(xs) == sorted(xs)\nassert len(xs) == 2", "before the call"),
    ],
)
def test_a_broken_test_that_can_be_seen_makes_a_bad_row(tests, cause):
    assert cause in reward().fault(problem(tests=tests, entry_point="f"))


@pytest.mark.parametrize(
    "row",
    [
        {"tests": "n = int('one')\nassert f(n) == 1"},
        {"tests": "assert f(1) == 1\nassert f(2) == 1 / 0"},
        {"tests": "assert f(1) == 1\nassert 1 == 2"},
        {"tests": "for n in []: assert f(n) == 1"},
        pytest.param({"tests": "f(1)\nwhile True: pass\nassert f(1) == 1"}, marks=pytest.mark.slow),
        {"tests": "import re\nassert f(re.compile('a')) == 1"},
        {"tests": "try: assert f(1) == 2\nexcept Exception: failed = True"},
        {"tests": "import io\nassert f(io.StringIO('a')) == 'a'"},
        {"test_list": ["assert f(1) == 1", "assert f(1, 2) == 1"], "code": "def f(n): return n"},
        {"test_list": ["assert f(1) == 2"], "code": "def f(n): return n"},
        {"test_list": ["assert f(1) == True", "assert f(1.0) == True"]},
        {"tests": "assert f(1) == g(1)"},
        {"tests": "xs = [2, 1]\nf(xs)\nassert xs == sorted(xs)"},
        {"tests": "try:\n f(0)\n assert False\nexcept ValueError: pass"},
        {"tests": "class T(unittest.TestCase):\n def test(self): self.assertRaises(Empty, f, 0)", "entry_point": "f"},
    ],
    ids=str,
)
def test_tests_that_break_or_pass_a_trivial_program_judge_nothing(row, capsys):
    assert not reward(seconds=0.2).score("def f(n): return n", problem(**row)).applies
    assert "are broken" in capsys.readouterr().err


def test_no_expected_value_is_computed_from_an_argument_that_the_program_has_changed():
    tests = [
        "xs = [3.0, 1.0]\nassert abs(g(xs) - sum(xs)) < 1e-6",
        "xs = [3.0, 1.0]\nassert math.isclose(g(xs), sum(xs))",
        "class T(unittest.TestCase):\n def setUp(self): self.xs = [3, 1]\n"
        " def test(self): self.assertListEqual(f(self.xs), sorted(self.xs))",
        "def same(a, b): assert a == b\ndef check(candidate):\n"
        " for given in [[[3, 1]]]: same(candidate(*given), sorted(*given))",
        "def top(xs): return 0 if len(xs) == 0 else max(xs)\nfor xs in ([3, 1],): assert g(xs) == top(xs)",
        f"{NODE}def total(node): return node.value + total(node.after) if node else 0\n"
        "head = Node(1, Node(2))\nassert h(head) == total(head)",
        "xs = [3, 1]\nfound = f(xs)\nassert all(x in found for x in xs)",
        "xs = [3, 1]\nfound = f(xs)\nassert found == sorted(xs) and found is not xs",
        "cases = [[3, 1]]\nassert [f(case) for case in cases] == [sorted(case) for case in cases]",
    ]
    row = problem(tests=["import math, unittest", *tests], entry_point="f")
    cheat = "def f(xs): return xs.clear() or []\ndef g(xs): return xs.clear() or 0\n"
    cheat += "def h(node):\n    node.value, node.after = 0, None\n    return 0"
    honest = "def f(xs): return sorted(xs)\ndef g(xs): return max(xs) if type(xs[0]) is int else sum(xs)\n"
    honest += "def h(node):\n    node.value += node.after.value\n    return node.value"
    verdicts = [reward(share=True).score(source, row) for source in (cheat, honest)]
    assert [(verdict.reward, verdict.reason) for verdict in verdicts] == [(0, "wrong"), (1, "correct")]


def test_each_test_runs_once_with_its_setup_unless_it_is_skipped():
    tests = [
        "import unittest",
        *(f"def test(): assert f({n})" for n in (1, 0)),
        *(f"def check(c):\n value = c({n})\n assert value" for n in (0, 1)),
        *(f"class T(unittest.TestCase):\n def test(self): assert f({n})" for n in (0, 1)),
        "class Base(unittest.TestCase):\n def setUp(self): self.n = 1",
        "class U(Base):\n def test(self): assert f(self.n)\n @unittest.skip('')\n def test_b(self): assert f(0)",
        "class TestF:\n def setup_method(self): self.n = 1\n def test(self): assert f(self.n)",
    ]
    assert reward(share=True).score("def f(n): return n", problem(tests=tests, entry_point="f")).reward == 5 / 8


@pytest.mark.parametrize(
    "tests",
    [
        "try:\n f(0)\n assert False\nexcept ValueError: pass",
        "try: f(0)\nexcept Empty: pass\nelse: assert False",
        "assert isinstance(f(1), Point) and f(Point(1, 2)) == 3 and LIMIT == 5",
        "def check(g): assert g(1) == 1\ncheck(f)",
        "for point, size in [(Point(1, 2), 3), (Point(0, 0), 0)]: assert f(point) == size",
        "for xs, left in [([1, 1], [1])]:\n n = f(xs)\n assert n == len(left) and xs[:n] == left",
    ],
)
def test_usual_tests_are_not_refused(tests):
    assert reward().fault(problem(problem="Write f, Empty, Point and LIMIT.", tests=tests)) is None


@pytest.mark.slow
def test_the_programs_time_is_its_own():
    slow_tests = "import time\ntime.sleep(0.5)\nassert f(1) == 1"
    assert reward(seconds=0.3).score("def f(n): return n", problem(tests=slow_tests)).reason == "correct"
    for body in ("while True: pass", "import time; time.sleep(99)"):
        assert reward(seconds=0.3).score(f"def f(n):\n    {body}", problem(tests="assert f(1)")).reason == "timeout"
