import json
import random
from dataclasses import replace

import datasets
import pytest

from rlvr.config import DataConfig
from rlvr.errors import UserError
from rlvr.rewards.boxed import BoxedReward
from rlvr.tasks.dataset import batch_at, load_dataset
from rlvr.tasks.presets import HUB_PRESETS


def load(name):
    return load_dataset(DataConfig(name, None, None, None, (), None, None, True, "refuse", "refuse"), BoxedReward())


@pytest.fixture
def stand_in(tmp_path, monkeypatch):
    """Points a preset at local folders, which datasets loads the way it loads the hub's."""
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")

    def install(name, pool, test):
        preset, folder = HUB_PRESETS[name], tmp_path / str(len(list(tmp_path.iterdir())))
        folder.mkdir()
        for split, rows in (("train", pool), ("test", test)):
            (folder / f"{split}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        local = {key: replace(getattr(preset, key), id=str(folder), subset=None) for key in ("pool", "test")}
        monkeypatch.setitem(HUB_PRESETS, name, replace(preset, **local))

    return install


def texts(problems):
    return {each.text for each in problems}


def test_math_is_split_by_content_and_keeps_sealed_problems_out(stand_in):
    pool = [{"problem": f"Find {n}.", "solution": "...", "answer": f"${n}$"} for n in range(2000)]
    test = [{"problem": "find  7.", "answer": "$7$"}]
    stand_in("math", pool, test)
    first = load("math")
    assert (len(first.train), len(first.dev)) == (2000 - 1 - 640 - 500, 640)
    assert not texts(first.train) & texts(first.dev)
    assert "Find 7." not in texts(first.train) | texts(first.dev)
    assert [row.origin.endswith("row 8") for row in first.dropped] == [True]

    # Neither the order of the rows nor an unreadable answer moves any other problem to another split.
    spoilt = {first.train[0].text, first.dev[0].text}
    stand_in("math", [row | {"answer": ""} if row["problem"] in spoilt else row for row in reversed(pool)], test)
    second = load("math")
    assert (texts(second.train), texts(second.dev)) == (texts(first.train) - spoilt, texts(first.dev) - spoilt)
    assert len(second.dropped) == 3


def test_gsm8k_takes_the_answer_after_the_hashes(stand_in):
    rows = [{"question": f"How many is {n}?", "answer": f"Count.\n#### {n}"} for n in range(601)]
    stand_in("gsm8k", rows[:600], rows[600:])
    data = load("gsm8k")
    assert (len(data.train), len(data.dev)) == (100, 500)
    assert all(each.text == f"How many is {each.reference}?" for each in data.train)


def test_an_unreachable_data_set_points_to_data_path():
    with pytest.raises(UserError, match=r"math_full_minus_math500 cannot be loaded.*data.path"):
        load("math")


def test_arithmetic_holds_a_sum_out_in_both_orders():
    data = load("arithmetic")
    train, dev = ({frozenset(each.text.split(" + ")) for each in split} for split in (data.train, data.dev))
    assert not train & dev
    assert {"3", "4"} not in train | dev
    assert len(data.train) + len(data.dev) == 19 * 19 - 2
    assert all(int(each.reference) == sum(map(int, each.text.split(" + "))) for each in [*data.train, *data.dev])


def test_every_epoch_meets_each_problem_once():
    rng = random.Random(0)
    for seed in range(20):
        items, size = list(range(rng.randint(10, 30))), rng.randint(2, 40)
        met = [each for step in range(1, 31) for each in batch_at(items, step, size, seed)]
        first, second = met[: len(items)], met[len(items) : 2 * len(items)]
        assert sorted(first) == sorted(second) == items
        assert items != first != second


def test_without_shuffling_problems_come_in_file_order():
    assert [batch_at("abc", step, 2, None) for step in (1, 2, 3)] == [["a", "b"], ["c", "a"], ["b", "c"]]
