"""Each way of saving a data set gives the same problems as the clean file."""

import datetime
import gzip
import json
import random
import zipfile
from pathlib import Path

import datasets
import numpy
import openpyxl
import pandas
import pyarrow.parquet
import pytest

from rlvr.data import arrow, files, rows, workbooks
from rlvr.data.problems import identity
from rlvr.data.rows import look_up
from rlvr.errors import UserError
from rlvr.rewards.cells import structured
from tests.data.loading import load, pairs, write

EXPECTED = [("Half of one, Zoé?", "1/2"), ('Bond\'s "number"\nis?', "007"), ("90° × 2", "0.12345678901234567891")]  # noqa: RUF001
ROWS = [{"problem": text, "answer": answer} for text, answer in EXPECTED]
FRAME = pandas.DataFrame(ROWS)


def shards(folder, names=("train-2.parquet", "train-9.parquet", "train-10.parquet")):
    Path(folder, ".cache").mkdir(parents=True)
    Path(folder, ".cache", "a.json").write_text("{}")
    Path(folder, "README.md").write_text("Sums")
    for name, row in zip(names, ROWS, strict=False):
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist([row]), f"{folder}/{name}")


def packed(name):
    with pyarrow.output_stream(name) as stream:
        stream.write(FRAME.to_json(orient="records", lines=True).encode())


def document(value, **options):
    return lambda name: Path(name).write_text(json.dumps(value, **options))


def workbook(*sheets, number_format=None):
    book = openpyxl.Workbook()
    for records in sheets:
        sheet = book.create_sheet()
        for record in records:
            sheet.append(record)
    if number_format:
        sheet["B2"].number_format = number_format
    book.save("a.xlsx")
    return "a.xlsx"


SAVED = {
    "cp1252.csv": lambda name: FRAME.to_csv(name, index=False, encoding="cp1252", lineterminator="\r\n"),
    "utf-16.csv": lambda name: FRAME.to_csv(name, index=False, encoding="utf-16", sep=";"),
    "unicode.txt": lambda name: FRAME.to_csv(name, index=False, encoding="utf-16", sep="\t"),
    "a.xlsx": FRAME.to_excel,
    "titled.xlsx": lambda name: FRAME.rename(columns=str.upper).to_excel(name, startrow=3, startcol=2),
    **{f"a.jsonl.{end}": lambda name: FRAME.to_json(name, orient="records", lines=True) for end in ("gz", "bz2", "xz")},
    "a.csv.zip": FRAME.to_csv,
    "A.CSV.GZ": FRAME.to_csv,
    "a.jsonl.zst": packed,
    "a.jsonl.lz4": packed,
    "shards": shards,
    "saved": lambda name: datasets.Dataset.from_list(ROWS).save_to_disk(name, num_shards=2),
    "one-split": lambda name: datasets.DatasetDict(train=datasets.Dataset.from_list(ROWS)).save_to_disk(name),
    "pandas.json": FRAME.to_json,
    "shuffled.json": FRAME.set_axis([9, 2, 5]).to_json,
    **{f"{way}.json": lambda name, way=way: FRAME.to_json(name, orient=way) for way in ("split", "index", "table")},
    "data.json": document({"version": 1, "authors": [{"name": "a"}], "data": ROWS}),
    "examples.json": document({"examples": ROWS}, indent=2),
    "lists.json": document(FRAME.to_dict("list")),
    "jq.json": lambda name: Path(name).write_text("\n".join(json.dumps(row, indent=2) for row in ROWS)),
    "blank-row.jsonl": lambda name: write(name, [*ROWS, {"problem": None, "answer": ""}, {}]),
}


@pytest.mark.parametrize("name", SAVED)
def test_every_way_of_saving_gives_the_same_problems_and_seals_them(name):
    SAVED[name](name)
    assert pairs(load(name)) == EXPECTED
    assert load(write("other.jsonl", ["b"]), sealed=(name,)).sealed == {identity(text) for text, _ in EXPECTED}


def test_a_single_row_is_not_taken_for_a_table_of_columns():
    row = {"prompt": [{"role": "user", "content": "p"}], "completion": [{"role": "assistant", "content": "4"}]}
    assert pairs(load("a.json", json.dumps(row, indent=2))) == [("p", "4")]


def test_a_number_that_pandas_has_cut_to_ten_decimals_is_refused():
    pandas.DataFrame({"problem": ["p", "q"], "answer": [0.5, 2 / 3]}).to_json("a.json")
    with pytest.raises(UserError, match=r"^a.json, row 2: .*0.6666666667.* ten decimals"):
        load("a.json")


def test_splits_that_are_saved_together_are_never_mixed():
    shards("shards", ["train-0.parquet", "test-0.parquet"])
    table = datasets.Dataset.from_list(ROWS)
    datasets.DatasetDict(train=table, test=table).save_to_disk("saved")
    document({"train": ROWS, "test": ROWS})("a.json")
    with zipfile.ZipFile("a.zip", "w") as archive:
        archive.writestr("train.csv", "problem,answer\np,1")
        archive.writestr("test.csv", "problem,answer\nq,1")
    for name in ("shards", "saved", "a.json", "a.zip", workbook(*2 * [[("problem", "answer"), ("p", 1)]])):
        with pytest.raises(UserError, match=r"different splits|in its own file|2 files"):
            load(name)


def test_a_bad_row_of_a_folder_is_named_with_its_shard():
    Path("shards").mkdir()
    write("shards/0.jsonl", ["a"])
    write("shards/1.jsonl", ["b", {"problem": "c"}])
    with pytest.raises(UserError, match=r"shards/1\.jsonl, row 2: the answer is empty"):
        load("shards")


@pytest.mark.parametrize(
    ("value", "number_format", "reference"),
    [(27, None, "27"), (27.0, "0.00", "27"), (0.1 + 0.2, None, "0.3"), (0.07, "0%", "7%"), (11, "0000", "0011")],
)
def test_a_workbooks_number_is_read_as_it_was_typed(value, number_format, reference):
    name = workbook([["Notes"]], [("problem", "answer"), ("p", value), ()], number_format=number_format)
    assert pairs(load(name)) == [("p", reference)]


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (datetime.date(2024, 1, 2), "a date or a time"),
        (datetime.time(3, 4), "a date or a time"),
        (1 / 3, "rounded to Excel's 15 digits"),
        (1.23456789012345e18, "lost digits"),
        ("#DIV/0!", "the answer is empty"),
        ("=1+1", "the answer is empty"),
    ],
)
def test_an_answer_that_excel_has_spoilt_is_refused(value, message):
    with pytest.raises(UserError, match=f"row 2: .*{message}"):
        load(workbook([("problem", "answer"), ("p", value)]))


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet", "a.csv", "flat.csv", "a.json"])
def test_dots_lead_through_any_number_of_mappings(name):
    nested = [{"task": {"Text": text}, "a": {"b": {"c": answer}}} for text, answer in EXPECTED]
    frame = pandas.json_normalize(nested) if name == "flat.csv" else pandas.DataFrame(nested)
    if name == "a.jsonl":
        write(name, nested)
    else:
        getattr(frame, f"to_{Path(name).suffix[1:]}")(name)
    data = load(name, prompt_field="task.text", answer_field="a.b.c")
    assert pairs(data) == EXPECTED
    assert [look_up(problem.row, "A.b.c") for problem in data.train] == [answer for _, answer in EXPECTED]
    assert look_up(data.train[0].row, "a.b.d") is None


def test_an_array_as_numpy_prints_it_into_a_table_keeps_its_items_apart():
    draw = random.Random(0)
    for _ in range(200):
        texts = ["".join(draw.choices("a '\"\\\n[]{}", k=draw.randint(0, 30))) for _ in range(draw.randint(1, 4))]
        for items in (texts, [{"role": "user", "content": text} for text in texts]):
            assert structured(str(numpy.array(items, dtype=object))) == items == structured(str(items))


def test_parquet_gives_the_values_that_pyarrow_gives():
    chat = [{"role": "user", "content": "p"}]
    nested = [None, [], [None], [{"a": None, "b": [1, None]}, None], [{"a": "x", "b": None}], [{"a": "x", "b": []}]]
    given = [
        {"prompt": chat, "answer": 1, "id": n, "more": nested[n % 6], "x": [0.25, None][n % 2]} for n in range(1500)
    ]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(given), "a.parquet", row_group_size=700)
    problems = load("a.parquet").train
    assert [problem.row for problem in problems] == given
    assert [problem.origin for problem in problems] == [f"a.parquet, row {n}" for n in range(1, 1501)]
    assert problems[0].row["prompt"] is problems[-1].row["prompt"]


def test_copies_of_a_problem_are_checked_once_and_keep_their_own_rows(monkeypatch):
    checked = []
    monkeypatch.setattr("rlvr.data.problems.check_text", checked.append)
    given = [{"problem": f"p{n % 3}", "answer": "1/2", "extra_info": {"index": n}} for n in range(30)]
    assert [problem.row for problem in load(write("a.jsonl", given)).train] == given
    assert checked == ["p0", "p1", "p2"]


def test_equal_numbers_that_are_written_differently_are_not_copies():
    lines = (f'{{"problem": "p", "answer": {answer}}}\n' for answer in ("1", "1.0", "1.00", "[1.0]", "[1.00]"))
    assert [reference for _, reference in pairs(load("a.jsonl", "".join(lines)))] == ["1", "1.0", "1.00", "1.0", "1.00"]


@pytest.mark.parametrize(
    ("module", "limit", "name"),
    [
        (files, "MAX_FILE_BYTES", "a.jsonl.gz"),
        (arrow, "MAX_TABLE_BYTES", "a.parquet"),
        (workbooks, "MAX_WORKBOOK_BYTES", "a.xlsx"),
    ],
)
def test_a_small_file_that_unpacks_past_the_limit_is_refused(module, limit, name, monkeypatch):
    frame = pandas.DataFrame({"problem": ["p" * 1000] * 600, "answer": "1", "note": [f"{n:01000}" for n in range(600)]})
    Path("a.jsonl.gz").write_bytes(gzip.compress(frame.to_json(orient="records", lines=True).encode()))
    frame[["problem", "answer"]].to_parquet("a.parquet")
    frame.to_excel("a.xlsx")
    monkeypatch.setattr(module, limit, 100_000)
    with pytest.raises(UserError, match="unpacks to more than"):
        load(name)


@pytest.mark.parametrize("name", ["cp1252.csv", "a.jsonl.gz", "shards", "saved", "data.json"])
def test_too_many_rows_are_refused(name, monkeypatch):
    SAVED[name](name)
    monkeypatch.setattr(rows, "MAX_ROWS", 2)
    with pytest.raises(UserError, match="has more than 2 rows"):
        load(name)


@pytest.mark.parametrize("depth", [101, 600, 100_000])
@pytest.mark.parametrize("form", ["{}", "{0}\n{0}", "[{}]"])
def test_a_row_that_is_nested_past_the_limit_is_refused(depth, form):
    with pytest.raises(UserError, match="nested more than 100 deep"):
        load("a.json", form.format('{"problem": "p", "answer": 1, "x": ' + "[" * depth + "]" * depth + "}"))


@pytest.mark.parametrize("name", ["a.jsonl.gz", "a.jsonl.bz2", "a.jsonl.xz", "a.jsonl.zst", "a.csv.zip", "a.xlsx"])
def test_a_download_that_broke_off_is_refused(name):
    SAVED[name](name)
    with pytest.raises(UserError, match=r"cannot be unpacked|not a valid workbook"):
        load(name, Path(name).read_bytes()[:-20])
