from pathlib import Path

import datasets
import pandas
import pytest

from rlvr.cli.main import main
from rlvr.data import hub
from rlvr.data.hub import HubSplit, names_hub, parse_hub
from rlvr.data.problems import identity
from rlvr.errors import UserError
from tests.data.loading import evaluation, load, pairs, stand_in, texts, write


@pytest.mark.parametrize(
    ("name", "parts"),
    [
        ("AI-MO/NuminaMath-1.5", ("AI-MO/NuminaMath-1.5", None, None, None)),
        ("me/sums:test", ("me/sums", None, "test", None)),
        ("me/sums@v1.0", ("me/sums", None, None, "v1.0")),
        ("me/sums:main:test@refs/pr/1", ("me/sums", "main", "test", "refs/pr/1")),
    ],
)
def test_a_name_gives_subset_split_and_revision(name, parts):
    assert names_hub(name)
    assert parse_hub(name) == HubSplit(*parts)


@pytest.mark.parametrize(
    "name", ["test", "tset.csv", "dta/test.jsonl", "dta/test.jsnol", "data/test", "./a/b", "a/b/c"]
)
def test_a_mistyped_file_name_is_not_sent_to_the_hub(name, monkeypatch):
    monkeypatch.setattr("datasets.load_dataset_builder", lambda *_, **__: pytest.fail("the hub was asked"))
    Path("data").mkdir()
    for options in ({"sealed": (name,)}, {"dev_path": name}):
        with pytest.raises(UserError, match="cannot be read: No such file"):
            load(write("a.jsonl", ["a"]), **options)


def test_a_file_given_as_data_hub_is_pointed_to_data_path():
    with pytest.raises(UserError, match=r"a file goes in data\.path"):
        load(None, hub="data/train.jsonl")


def test_a_hub_data_set_supplies_training_development_and_sealed_problems():
    stand_in("me/sums", "easy", train=["a", "b"], validation=["c"], test=["B"])
    options = {"hub": "me/sums", "dev_path": "me/sums:validation", "sealed": ("me/sums:easy:test@abc",)}
    with pytest.raises(UserError, match=r"me/sums:train, row 2: the problem is sealed \(me/sums:test, row 1\)"):
        load(None, **options)
    data = load(None, **options, on_overlap="drop")
    assert (texts(data.train), texts(data.dev), data.sealed) == ({"a"}, {"c"}, {identity("b")})
    assert data.sources[2] == {"id": "me/sums", "subset": "easy", "split": "test", "revision": "abc", "role": "sealed"}


def test_only_training_assumes_a_split():
    stand_in("me/sums", train=["a"], test=["b"])
    with pytest.raises(UserError, match="has the splits train, test"):
        evaluation(hub="me/sums")
    assert texts(evaluation(hub="me/sums:test").dev) == {"b"}


def test_columns_of_mixed_types_keep_their_values():
    chat = [{"role": "system", "content": "s", "name": "x"}, {"role": "user", "content": [{"text": "a"}]}]
    rows = [{"prompt": chat, "answer": "1/2"}, {"prompt": [{"role": "user", "content": "b"}], "answer": 3}]
    stand_in("me/sums", train=rows)
    assert pairs(load(None, hub="me/sums")) == [("a", "1/2"), ("b", "3")]


WRITTEN = [("a", "0011"), ("b", "0.12345678901234567891")]
HUB_FILES = {
    "train.csv": "problem,answer\na,0011\nb,0.12345678901234567891\n",
    "train.tsv": "problem\tanswer\na\t0011\nb\t0.12345678901234567891\n",
    "train.jsonl": '{"problem": "a", "answer": "0011"}\n{"problem": "b", "answer": 0.12345678901234567891}\n',
}


def hub_file(name):
    Path("me/sums").mkdir(parents=True)
    Path("me/sums", name).write_text(HUB_FILES[name])


@pytest.mark.parametrize("name", HUB_FILES)
def test_answers_in_a_text_file_on_the_hub_stay_as_written(name):
    hub_file(name)
    assert pairs(load(None, hub="me/sums")) == WRITTEN


def test_a_data_set_in_parquet_is_read_too():
    Path("me/sums").mkdir(parents=True)
    pandas.DataFrame(WRITTEN, columns=["problem", "answer"]).to_parquet("me/sums/train.parquet")
    assert pairs(load(None, hub="me/sums")) == WRITTEN


def test_a_data_set_that_was_loaded_once_needs_no_connection(monkeypatch):
    hub_file("train.csv")
    online = load(None, hub="me/sums")

    def unreachable(*_, **__):
        raise ConnectionError("no route")

    monkeypatch.setattr("datasets.load_dataset_builder", unreachable)
    offline = load(None, hub="me/sums")
    assert (pairs(offline), offline.sources) == (WRITTEN, online.sources)
    with pytest.raises(UserError, match="cannot be loaded: no route"):
        load(None, hub="me/sums@v2")


def test_a_table_that_datasets_retyped_and_cached_is_not_used(monkeypatch):
    hub_file("train.csv")
    assert datasets.load_dataset("me/sums")["train"][0]["answer"] == 11
    cache = datasets.config.HF_DATASETS_CACHE
    (cache / "sums").rename(cache / "me___other")  # where a download of me/other would be
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    with pytest.raises(UserError, match="may have retyped answers"):
        load(None, hub="me/other")


def test_a_resume_asks_for_the_commit_that_its_run_recorded(train, monkeypatch):
    stand_in("me/sums", train=["a", "b"])
    load_builder, asked = datasets.load_dataset_builder, []
    monkeypatch.setattr("rlvr.data.hub._fetch", lambda source, fetch=hub._fetch: ("a" * 40, fetch(source)[1]))
    run = train("data.path=null", "data.hub=me/sums", "train.steps=1")
    monkeypatch.setattr(
        datasets, "load_dataset_builder", lambda *a, **k: asked.append(k["revision"]) or load_builder(*a, **k)
    )
    assert main(["train", f"resume={run}", "train.steps=2"]) == 0
    assert set(asked) == {"a" * 40}
