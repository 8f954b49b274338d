import random

import pytest

from rlvr.cli.compose import compose_jobs
from rlvr.data.dataset import load_dataset
from rlvr.data.overlap import SHORTEST_PASSAGE, ProblemSet
from rlvr.errors import UserError
from rlvr.rewards.boxed import BoxedReward
from tests.data.loading import load, preset, stand_in, texts, write

LONG = ["Find the remainder when 2^100 is divided by 7", "How many positive divisors does 196 have?"]
DAPO = "Solve the following math problem step by step.\n\n{}\n\nRemember to put your answer on its own line."


@pytest.mark.parametrize(
    "row",
    [
        DAPO.format(LONG[0]),
        f"Question:{LONG[1].upper()}Answer:",
        f"请回答{LONG[0].replace(' ', '  ')}。",
        {"messages": [{"role": "user", "content": DAPO.format(LONG[1])}], "answer": 9},
    ],
)
@pytest.mark.parametrize("role", ["sealed", "dev_path"])
def test_a_held_out_problem_is_found_inside_a_wrapper(row, role):
    held_out = write("held.jsonl", LONG)
    with pytest.raises(UserError, match=r"a.jsonl, row 1: the problem is .* \(held.jsonl, row"):
        load(write("a.jsonl", [row]), **{role: (held_out,) if role == "sealed" else held_out})


def test_a_bare_problem_is_found_in_a_sealed_file_of_wrapped_ones():
    sealed = (write("sealed.jsonl", map(DAPO.format, LONG)),)
    data = load(write("a.jsonl", [LONG[0], DAPO.format("Another problem")]), sealed=sealed, on_overlap="drop")
    assert texts(data.train) == {DAPO.format("Another problem")}


def test_a_short_problem_or_a_cut_number_is_no_match():
    rows = [DAPO.format("What is 2 + 3?"), f"{LONG[0]}7", f"{LONG[0]}.5"]
    assert texts(load(write("a.jsonl", rows), sealed=(write("s.jsonl", ["What is 2 + 3?", *LONG]),)).train) == {*rows}


def test_hashes_find_what_a_search_of_the_words_finds():
    draw = random.Random(0)
    words = [f"{letter}{letter}x" for letter in "ab"]
    known = {" ".join(draw.choices(words, k=draw.randint(5, 10))): "there" for _ in range(60)}
    problems, found = ProblemSet.of(known), 0
    for text in (" ".join(draw.choices(words, k=draw.randint(5, 16))) for _ in range(300)):
        inside = any(own == text or (own in text and len(own.replace(" ", "")) >= SHORTEST_PASSAGE) for own in known)
        assert bool(problems.find_text(text)) == inside
        found += inside
    assert 50 < found < 250


def test_a_preset_drops_its_own_problems_that_quote_a_sealed_one():
    rows = [{"question": f"How many is {n}?", "answer": f"#### {n}"} for n in range(600)]
    quoting = [{"question": f"{LONG[1]} Add {n}.", "answer": "#### 1"} for n in range(20)]
    stand_in("openai/gsm8k", "main", train=rows + quoting, test=[{"question": LONG[1], "answer": "#### 9"}])
    data = preset("gsm8k")
    assert (len(data.train) + len(data.dev), len(data.dropped)) == (600, 20)


@pytest.mark.parametrize("name", ["math", "math500"])
def test_a_named_preset_keeps_its_seal_beside_a_file(name):
    stand_in("rasbt/math_full_minus_math500", train=["a"])
    stand_in("HuggingFaceH4/MATH-500", test=["sealed one"])
    path = f"data.path={write('mine.jsonl', ['sealed one', 'b'])}"
    assert len(load_dataset(compose_jobs([path])[0].data, BoxedReward(), {}).train) == 2
    with pytest.raises(UserError, match="row 1: the problem is sealed"):
        load_dataset(compose_jobs([f"data={name}", path])[0].data, BoxedReward(), {})
