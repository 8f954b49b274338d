import random

import pytest

from rlvr.rewards.extraction import MAX_ENCLOSING_GROUPS, last_box


@pytest.mark.parametrize(
    ("text", "content"),
    [
        ("\\boxed {\n 4 }", "4"),
        (r"\boxed{\frac{1}{2}} {end}", r"\frac{1}{2}"),
        (r"é😀 \boxed{π\{1\}} é}", r"π\{1\}"),
        (r"\boxed{1\\}", "1\\\\"),
        (r"\boxed{3 was wrong: \boxed{4}", "4"),
        (r"\boxed{3} \textbf{\boxed{4} is it}", "4"),
        (r"\boxed{ \boxed {\boxed{4} } }", "4"),
        (r"\boxed{-\boxed{4}}", r"-\boxed{4}"),
        (r"x \boxed {\boxed{4}0} y", r"\boxed{4}0"),
        (r"\boxed{\frac{1}{\boxed{4}}}", r"\frac{1}{\boxed{4}}"),
        (r"\boxed{\boxed{3} or \boxed{4}}", r"\boxed{3} or \boxed{4}"),
        (r"\boxed{\boxed{-\boxed{4}}}", r"-\boxed{4}"),
        (r"\boxed{\boxed{}}", None),
        (r"\boxed{4} \boxed", None),
        (r"\Boxed{4}", None),
    ],
)
def test_the_answer_is_the_whole_of_the_last_box(text, content):
    assert last_box(text) == content


def test_boxes_may_nest_up_to_the_limit():
    depths = (MAX_ENCLOSING_GROUPS + 1, MAX_ENCLOSING_GROUPS + 2)
    assert [last_box(r"\boxed{" * depth + "4" + "}" * depth) for depth in depths] == ["4", None]


def by_a_stack(pieces):
    """The plain way: pair the braces, then take the outermost closed box around the last one."""
    opened, closing = [], {}
    for at, piece in enumerate(pieces):
        if piece in ("{", r"\boxed{"):
            opened.append(at)
        elif piece == "}" and opened:
            closing[opened.pop()] = at
    boxes = [at for at, piece in enumerate(pieces) if piece == r"\boxed{"]
    if not boxes or boxes[-1] not in closing:
        return None
    start = min(at for at in boxes if closing.get(at, -1) > boxes[-1])
    while pieces[start + 1] == r"\boxed{" and closing[start + 1] == closing[start] - 1:
        start += 1
    return "".join(pieces[start + 1 : closing[start]]) or None


def test_random_braces_pair_as_a_stack_pairs_them():
    rng, alphabet = random.Random(0), [r"\boxed{", r"\boxed{", "{", "}", "}", "}", r"\{", r"\}", "\\\\", "4", "é"]
    for _ in range(3000):
        pieces = rng.choices(alphabet, k=rng.randint(0, 10))
        assert last_box("".join(pieces)) == by_a_stack(pieces), pieces
