import os
import random
import subprocess
import sys
from pathlib import Path

import pytest

from rlvr.data.dataset import content_hash
from rlvr.data.problems import identity
from rlvr.errors import UserError
from tests.data.loading import evaluation, load, preset, texts, write


def chat(*turns):
    return {"prompt": [{"role": role, "content": content} for role, content in turns], "answer": 1}


def test_identity_ignores_case_spacing_and_the_encoding_of_accents_but_nothing_else():
    assert identity("Zoé has\n2 + 2") == identity(" ZOE\u0301\xa0has 2+2\u200b")
    assert len({identity(text) for text in ("2²", "22", "2.2", "2-2", "Zoe", "Zoé")}) == 6


@pytest.mark.parametrize(
    "row",
    [
        "the  SECRET",
        chat(("system", "Be brief."), ("user", "The secret")),
        chat(("user", "The secret"), ("assistant", "1"), ("user", "Another")),
    ],
)
@pytest.mark.parametrize("sealed", [{"question": "The secret"}, chat(("system", "Other."), ("user", "The secret"))])
def test_a_sealed_problem_in_training_is_refused_with_both_rows(row, sealed):
    options = {"sealed": (write("sealed.jsonl", [sealed]),), "on_bad_row": "drop"}
    with pytest.raises(UserError, match=r"(?s)a.jsonl, row 2: .* sealed \(sealed.jsonl, row 1\).*on_overlap=drop"):
        load(write("a.jsonl", ["a", row]), **options)


def test_overlap_with_or_of_the_development_set_is_refused():
    train, dev = write("a.jsonl", ["a", "b"]), write("dev.jsonl", ["c", " B"])
    with pytest.raises(UserError, match=r"a.jsonl, row 2: .* development set \(dev.jsonl, row 2\)"):
        load(train, dev_path=dev)
    with pytest.raises(UserError, match=r"dev.jsonl, row 1: the problem is sealed"):
        load(train, dev_path=dev, sealed=(write("sealed.jsonl", ["c"]),))


def test_dropping_leaves_the_differences_of_the_sets_and_lists_the_rest():
    rng = random.Random(0)
    for _ in range(30):
        train, dev, sealed = ({first, *rng.sample("abcdefghij", 4)} for first in "xyz")
        path, dev_path, held = (write(f"{n}.jsonl", sorted(each)) for n, each in enumerate((train, dev, sealed)))
        options = {"dev_path": dev_path, "sealed": (held,), "on_overlap": "drop"}
        data = load(path, **options)
        assert (texts(data.train), texts(data.dev)) == (train - dev - sealed, dev - sealed)
        assert len(data.dropped) == len(train & (dev | sealed)) + len(dev & sealed)
        assert data.screened(str).sealed == {identity(each) for each in sealed}
        assert [evaluation(split, path=path, **options).dev for split in ("train", "dev")] == [data.train, data.dev]


def test_dropping_a_whole_split_is_refused():
    train, other = write("a.jsonl", ["a"]), write("b.jsonl", ["b"])
    with pytest.raises(UserError, match="No problem is left to train on"):
        load(train, dev_path=train, on_overlap="drop")
    with pytest.raises(UserError, match="No problem is left to evaluate on"):
        load(train, dev_path=other, sealed=(other,), on_overlap="drop")


def test_a_preset_other_than_math_follows_the_setting_for_the_users_sealed_problems():
    before = preset("arithmetic")
    sealed = (write("sealed.jsonl", [before.train[0].text]),)
    with pytest.raises(UserError, match="is sealed"):
        preset("arithmetic", sealed=sealed)
    assert preset("arithmetic", sealed=sealed, on_overlap="drop").train == before.train[1:]


def test_other_sources_need_not_have_the_named_columns_and_sealed_ones_need_no_answers():
    Path("sealed.csv").write_text("Problem\n\n,question,kind\n0,c,prompt\n")
    options = {"dev_path": write("dev.jsonl", ["b"]), "sealed": ("sealed.csv",)}
    data = load("a.csv", "text,gold\na,1\n", prompt_field="text", answer_field="gold", **options)
    assert (texts(data.train), texts(data.dev), data.sealed) == ({"a"}, {"b"}, {identity("c")})


def test_a_sealed_row_that_cannot_be_read_is_never_dropped():
    Path("sealed.jsonl").write_text('{"problem": "b"}\n{"problem": "cut')
    with pytest.raises(UserError, match=r"sealed.jsonl, row 2: .* cannot be sealed"):
        load(write("a.jsonl", ["a"]), sealed=("sealed.jsonl",), on_bad_row="drop", on_overlap="drop")


def test_a_sealed_problem_typed_with_single_backslashes_is_still_recognised():
    Path("sealed.jsonl").write_text(r'{"problem": "2 \times 3"}')
    with pytest.raises(UserError, match="is sealed"):
        load(write("a.jsonl", ["a", r"2 \times 3"]), sealed=("sealed.jsonl",))


@pytest.mark.parametrize(
    ("split", "scored"), [("all", {"a", "s"}), ("auto", {"b", "s"}), ("dev", {"b", "s"}), ("sealed", {"s", "t"})]
)
def test_sealed_problems_are_scored_only_when_unsealed(split, scored):
    files = {"path": write("a.jsonl", "as"), "dev_path": write("b.jsonl", "bs"), "sealed": (write("s.jsonl", "st"),)}
    with pytest.raises(UserError, match=r"eval\.unseal=true"):
        evaluation(split, **files)
    data = evaluation(split, unseal=True, **files)
    assert (data.train, texts(data.dev), data.sealed) == ([], scored, {identity("s"), identity("t")})


def test_a_whole_file_is_never_scored_in_part_because_of_the_drop_setting():
    with pytest.raises(UserError, match=r"eval\.unseal=true"):
        evaluation(path=write("a.jsonl", "as"), sealed=(write("s.jsonl", "s"),), on_overlap="drop")


@pytest.mark.parametrize(("split", "key"), [("dev", "data.dev_path"), ("sealed", "data.sealed")])
def test_a_split_that_was_never_named_says_how_to_name_it(split, key):
    with pytest.raises(UserError, match=key):
        evaluation(split, unseal=True, path=write("a.jsonl", "a"))


def test_the_content_hash_covers_messages_and_on_request_every_column():
    def hashes(row):
        problems = load(write("a.jsonl", [row])).train
        return content_hash(problems), content_hash(problems, whole_rows=True)

    row = chat(("system", "s"), ("user", "a")) | {"tests": {"x": 1, "y": 0.5}}
    plain, whole = hashes(row)
    assert hashes(row | {"tests": {"y": 0.5, "x": 1}}) == (plain, whole)
    changed = hashes(row | {"tests": {"x": 2, "y": 0.5}})
    assert (changed[0] == plain, changed[1] == whole) == (True, False)
    assert hashes(row | chat(("system", "t"), ("user", "a")))[0] != plain

    write("a.jsonl", [row])
    code = "from tests.data.loading import load; from rlvr.data.dataset import content_hash as h; "
    environment = os.environ | {"PYTHONHASHSEED": "1", "PYTHONPATH": str(Path(__file__).parents[2])}
    command = [sys.executable, "-c", code + "print(h(load('a.jsonl').train, True))"]
    assert subprocess.check_output(command, env=environment, text=True).strip() == whole
