import datasets
import pytest

from rlvr.config.inputs import DataConfig
from rlvr.data.dataset import Past, load_dataset
from rlvr.data.problems import identity
from rlvr.errors import UserError
from rlvr.rewards.boxed import BoxedReward
from tests.data.loading import evaluation, preset, stand_in, texts, write

MATH, MATH_500 = "rasbt/math_full_minus_math500", "HuggingFaceH4/MATH-500"
POOL = [{"problem": f"Find {n}.", "solution": "...", "answer": f"${n}$"} for n in range(2000)]


@pytest.fixture
def math():
    stand_in(MATH, train=POOL)
    stand_in(MATH_500, test=[{"problem": "find  7.", "answer": "$7$"}])


@pytest.fixture
def gsm8k():
    rows = [{"question": f"How many is {n}?", "answer": f"Count.\n#### {n}"} for n in range(601)]
    stand_in("openai/gsm8k", "main", train=rows[:600], test=rows[600:])


def test_math_is_split_by_content_and_keeps_sealed_problems_out(math):
    first, sealed = preset("math"), evaluation("sealed", unseal=True).dev
    assert (len(first.train), len(first.dev), len(sealed)) == (2000 - 1 - 640 - 500, 640, 500)
    assert texts([*first.train, *first.dev, *sealed]) == {row["problem"] for row in POOL} - {"Find 7."}
    assert first.sealed == {identity(text) for text in {*texts(sealed), "Find 7."}}
    assert [row.origin.endswith("row 8") for row in first.dropped] == [True]
    assert evaluation().dev == first.dev

    # Neither the order of the rows nor an unreadable answer moves any other problem to another split.
    spoilt = {first.train[0].text, first.dev[0].text, sealed[0].text}
    stand_in(MATH, train=[row | {"answer": "N/A"} if row["problem"] in spoilt else row for row in reversed(POOL)])
    second = preset("math")
    assert (texts(second.train), texts(second.dev)) == (texts(first.train) - spoilt, texts(first.dev) - spoilt)
    assert (second.sealed, len(second.dropped)) == (first.sealed, 3)


def test_math_drops_what_the_user_seals(math):
    before = preset("math")
    gone = {before.train[0].text, before.dev[0].text}
    sealed = (write("sealed.jsonl", [{"problem": text} for text in gone]),)
    after = preset("math", sealed=sealed)
    assert (texts(after.train), texts(after.dev)) == (texts(before.train) - gone, texts(before.dev) - gone)
    assert evaluation(sealed=sealed).dev == after.dev


def test_math500_is_only_ever_scored_and_only_unsealed(math):
    with pytest.raises(UserError, match="data=math500 is sealed"):
        preset("math500")
    with pytest.raises(UserError, match=r"eval\.unseal=true"):
        evaluation(name="math500")
    with pytest.raises(UserError, match=r"dev split .* has no problems"):
        evaluation("dev", name="math500")
    data = evaluation(name="math500", unseal=True)
    assert (data.train, texts(data.dev), data.sealed) == ([], {"find  7."}, {identity("Find 7.")})
    assert data.sources[0]["revision"] == "6e4ed1a2a79af7d8630a6b768ec859cb5af4d3be"


def test_gsm8k_takes_the_answer_after_the_hashes_and_seals_its_test_split(gsm8k):
    data = preset("gsm8k")
    assert (len(data.train), len(data.dev)) == (100, 500)
    assert all(each.text == f"How many is {each.reference}?" for each in data.train)
    assert evaluation("train", name="gsm8k").dev == data.train
    assert texts(evaluation("sealed", name="gsm8k", unseal=True).dev) == {"How many is 600?"}


def test_an_unreachable_data_set_points_to_data_path():
    with pytest.raises(UserError, match=r"math_full_minus_math500 cannot be loaded.*data.path"):
        preset("math")


def test_arithmetic_holds_a_sum_out_in_both_orders():
    data = preset("arithmetic")
    train, dev = ({frozenset(each.text.split(" + ")) for each in split} for split in (data.train, data.dev))
    assert not train & dev
    assert {"3", "4"} not in train | dev
    assert len(data.train) + len(data.dev) == 19 * 19 - 2
    assert all(int(each.reference) == sum(map(int, each.text.split(" + "))) for each in [*data.train, *data.dev])


@pytest.mark.parametrize("source", [{"name": "math"}, {"hub": MATH}])
def test_a_stored_run_reads_the_commit_that_it_recorded(math, monkeypatch, source):
    asked, load = [], datasets.load_dataset_builder
    monkeypatch.setattr(
        datasets, "load_dataset_builder", lambda *a, **k: asked.append((a[0], k["revision"])) or load(*a, **k)
    )
    load_dataset(DataConfig(**source), BoxedReward(), {}, Past(sources=[{"id": MATH, "revision": "a" * 40}]))
    assert asked[0] == (MATH, "a" * 40)
