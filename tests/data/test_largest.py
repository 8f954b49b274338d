import re
from collections import Counter

from rlvr.config.presets import with_presets
from tests.data.loading import preset


def numbers_of(text):
    return [int(number) for number in re.findall(r"\d+", text)]


def test_no_numbers_come_twice_in_any_order_among_training_held_out_and_worked_problems():
    data, (example,) = preset("largest"), with_presets("train", {"experiment": "skill"})["prompt.examples"]
    texts = [example["problem"], *(problem.text for problem in (*data.train, *data.dev))]
    assert (len(data.train), len(data.dev)) == (1000, 200)
    assert len({frozenset(numbers_of(text)) for text in texts}) == len(texts)


def test_the_answer_is_the_largest_and_neither_one_place_nor_one_number_wins():
    data = preset("largest")
    assert all(int(problem.reference) == max(numbers_of(problem.text)) for problem in (*data.train, *data.dev))
    places = Counter(numbers_of(problem.text).index(int(problem.reference)) for problem in data.dev)
    assert places == dict.fromkeys(range(4), 50)
    assert max(Counter(problem.reference for problem in data.dev).values()) <= 20
