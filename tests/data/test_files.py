import csv
import datetime
import json
import random
from decimal import Decimal
from pathlib import Path

import pyarrow.parquet
import pytest

from rlvr.data.problems import identity
from rlvr.errors import UserError
from tests.data.loading import load, pairs
from tests.rewards.examples import as_reward

EXPECTED = [("Half, é?", "1/2"), ("Bond", "007")]
ROWS = [{"problem": text, "answer": answer} for text, answer in EXPECTED]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", LINES),
        ("數學 [1].JSONL", "\ufeff\r\n" + LINES.replace("\n", "\r\n\r\n")),
        ("lines.json", LINES.replace("problem", "Question")),
        ("a.json", json.dumps(ROWS, indent=2)),
        ("a.csv", 'problem,answer\n"Half, é?",1/2\nBond,007'),
        ("a.csv", '\ufeffProblem\r\n,,\r\n PROBLEM , Final Answer ,\r\n"Half, é?",1/2,\r\n,,\r\nBond, 007 ,\r\n'),
        ("a.csv", 'problem, answer\n"Half, é?", 1/2\nBond, 007'),
        ("a.csv", "sep=;\nanswer;question\n1/2;Half, é?\n\n007;Bond\n"),
        ("a.tsv", "id\tprompt\tanswer\n1\tHalf, é?\t1/2\n2\tBond\t007\n"),
        ("a.tsv", 'A "title\tof sorts\n\nproblem\tanswer\n"Half, é?"\t1/2\nBond\t007\n'),
        ("pandas.csv", ',problem,answer,kind\n0,"Half, é?",1/2,question\n1,Bond,007,problem\n'),
        ("twice.csv", 'problem,answer\n"Half, é?",1/2\nProblem,Answer\nBond,007'),
    ],
)
def test_files_as_people_save_them_give_the_same_problems(name, content):
    assert pairs(load(name, content)) == EXPECTED


def test_parquet():
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(ROWS), "a.parquet")
    assert pairs(load("a.parquet")) == EXPECTED


@pytest.mark.parametrize(
    ("cells", "reference"),
    [
        ('"answer": 27.0', "27.0"),
        ('"answer": 0', "0"),
        ('"answer": 0.12345678901234567890123', "0.12345678901234567890123"),
        ('"answer": ["4"]', "4"),
        ('"answer": "[\'4\']"', "4"),
        ('"answer": "$4$"', "$4$"),
        ('"answer": NaN, "final_answer": 4', "4"),
        ('"reward_model": {"style": "rule", "ground_truth": "4"}, "solution": "5"', "4"),
        (r'"completion": [{"role": "assistant", "content": "So \\boxed{\\frac12}"}]', r"\frac12"),
        (r'"solution": "First \\boxed{3}, and so in all \\boxed{4}"', "4"),
        (r'"solution": "\\boxed{1/2} = \\boxed{0.5}"', "0.5"),
        (r'"solution": "\\boxed{4} or \\boxed{ 4 }"', "4"),
        ('"answer": "2 + 2\\n#### 1,000"', "1,000"),
        (r'"answer": "\\boxed{3}, or rather\n#### 4"', "4"),
        (r'"solution": "#### Step 1\nso \\boxed{5}."', "5"),
        (r'"solution": "\\boxed{5}", "answer": "6"', "6"),
    ],
)
def test_the_reference_is_the_final_answer_with_every_digit(cells, reference):
    assert pairs(load("a.jsonl", f'{{"problem": "p", {cells}}}')) == [("p", reference)]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("gone.jsonl", None, "gone.jsonl cannot be read: No such file"),
        ("a.pdf", "", "Use one of .jsonl"),
        ("a.jsonl", "\n", "has no rows"),
        ("a.jsonl", LINES + "{oops}\n", "a.jsonl, row 3: it is not valid JSON"),
        ("a.jsonl", LINES + "7\n", "row 3: it is not a JSON object"),
        ("a.json", "[" * 100_000, "nested more than 100 deep"),
        ("a.jsonl", LINES + '{"problem": "p", "answer": " "}', "row 3: the answer is empty"),
        ("a.jsonl", LINES + '{"answer": 1}', "row 3: the problem is empty"),
        ("a.jsonl", LINES + '{"problem": ["p"], "answer": 1}', "row 3: the problem is not text"),
        ("a.jsonl", LINES + r'{"problem": "\ud83d", "answer": 1}', "row 3: .* surrogate"),
        ("a.jsonl", LINES + '{"problem": "p", "answer": true}', "row 3: the answer 'True' is not a number"),
        ("a.jsonl", '{"text": "p", "answer": 1}', "it has 'text, answer'.*data.prompt_field"),
        ("a.jsonl", '{"problem": "p", "result": 1}', "data.answer_field"),
        ("a.jsonl", '{"problem": "1", "question": "p", "answer": 1}', "problem and question differ"),
        ("a.csv", "problem,answer\np,1\nq,1,000\n", "row 3: it has more cells than the header"),
        ("a.csv", "problem;answer\np;1\nq;1,500\n", "row 3: .* decimal mark or a thousands"),
        ("a.csv", 'problem,answer\n"p,1\nq,2\n', "row 2: .* quotation marks"),
        ("a.csv", "problem,answer,Answer\np,1,2\n", "two columns are called 'answer'"),
        ("a.csv", "p,1\n", "has no header"),
        ("a.csv", "problem,answer\nфлэш,1\n".encode("cp1251"), "line 2 would have"),
        ("a.parquet", "text", "not valid Parquet"),
        ("a.jsonl", r'{"problem": "p", "answer": "\frac{1}{2}"}', r"row 1: \\frac was written with one backslash"),
        ("a.jsonl", r'{"problem": "2 \times 3", "answer": 6}', r"row 1: \\times .* write \\\\times"),
        ("a.json", r'[{"problem": "p", "solution": "so \boxed{6}"}]', r"row 1: \\boxed was written"),
        ("a.jsonl", r'{"problem": "If x \neq 0", "answer": 6}', r"\\neq was written"),
        ("a.jsonl", r'{"problem": "If $x \ne 0$", "answer": 6}', r"\\ne was written"),
        ("a.jsonl", r'{"problem": "\sqrt{4}", "answer": 2}', "row 1: .* each backslash twice"),
        ("a.json", '[\n{"problem": "p", "answer": 2},\n]', "line [23]: it is not valid JSON"),
        ("a.jsonl", r'{"problem": "p", "solution": "\\boxed{1} or \\boxed{2}"}', "the boxes '1' and '2'"),
        ("a.jsonl", r'{"problem": "p", "solution": "$x=\\boxed{1}$, and $x = \\boxed{2}$."}', "whole answer in one"),
        ("a.jsonl", '{"problem": "p", "answer": [1, 2]}', "not a number, a text or a list of one"),
        ("a.csv", "problem,answer\np,['1' '2']", "not a number, a text or a list of one"),
        ("a.csv", "problem,answer,note\np,1,easy\nq,1,500\n", "row 3: .* the start of '1,500'"),
        ("a.csv", "problem,answer,level\np,1,2\nq,1,000\n", "row 3: .* the start of '1,000'"),
        ("a.csv", "problem,answer,note\nq,1,000\n", "row 2: .* the start of '1,000'"),
        ("a.csv", "problem,answer,note\np,1,\nDouble 1,500,3000,\n", "row 3: it has more cells"),
        ("a.csv", "problem,answer\np,1.23457E+11\n", "row 2: .* rounded by a spreadsheet"),
        ("a.csv", "problem,answer\np,2-Jan\n", "row 2: .* is a date"),
        ("a.csv", "problem,answer\np,1/2/2024\n", "row 2: .* is a date"),
        ("a.csv", "problem;answer\np;01. Feb\n", "row 2: .* is a date"),
        ("a.jsonl", '{"problem": "p", "answer": "2024-01-02T00:00:00.000"}', "row 1: .* is a date"),
        ("a.csv", "problem;answer\np;0,5\n", "row 2: .* decimal mark"),
        ("a.csv", 'problem,answer\np,"2,5"\n', "row 2: .* a decimal or a list"),
        ("a.csv", "```csv\nproblem,answer\np,1\n```\n", "row 4: .* Markdown code block"),
        ("a.csv", "problem,answer\np,N/A\n", "row 2: .* marks a missing value"),
        ("a.csv", "problem,answer\np,1\nTotal,1\n", "row 3: .* row of totals"),
        ("a.csv", "problem,answer\n" + "p" * 1_000_001 + ",1\n", "row 2: it is too long"),
        ("a.tsv", 'problem\tanswer\n"two\nlines"\t1\n"cut\noff', "row 3: .* quotation marks"),
    ],
    ids=lambda value: str(value)[-24:],
)
def test_a_faulty_file_is_refused_with_its_row_and_cause(name, content, message):
    with pytest.raises(UserError, match=message):
        load(name, content)


def test_bad_rows_can_be_dropped_and_are_then_listed():
    dataset = load("a.jsonl", '{"problem": "p", "answer": "x+"}\n' + LINES, on_bad_row="drop")
    assert pairs(dataset) == EXPECTED
    assert [row.origin for row in dataset.dropped] == ["a.jsonl, row 1"]


def test_columns_can_be_named():
    assert pairs(load("a.csv", "Text,Gold,answer\np,1,2\n", prompt_field="text", answer_field="GOLD")) == [("p", "1")]


def test_a_users_reward_needs_no_reference_and_sees_the_rows_own_types():
    (problem,) = load("a.jsonl", '{"prompt": "p", "n": 3, "x": 0.5}', as_reward("operator.eq")).train
    assert (problem.reference, problem.row) == (None, {"prompt": "p", "n": 3, "x": 0.5})


@pytest.mark.parametrize("text", ["Let\nu = 3", "a) $5\ne) $9", "eq\neq = 2", "a\ttime\tto go", "$x$\nnot $y$"])
def test_real_line_breaks_and_tabs_are_not_taken_for_latex(text):
    assert pairs(load("a.jsonl", json.dumps({"problem": text, "answer": 1}))) == [(text, "1")]


@pytest.mark.parametrize("ids", [(99, 100, 101), (100, 101, 102), ("000", "001", "002")])
def test_a_column_of_numbers_after_the_answer_is_no_split_thousand(ids):
    content = "problem,answer,id\n" + "".join(f"p{each},5,{each}\n" for each in ids)
    assert pairs(load("a.csv", content)) == [(f"p{each}", "5") for each in ids]


@pytest.mark.parametrize("texts", [['"Ten" is how many?', "b"], ['"Unclosed', "b"], ['"Open', 'A rod of 5"']])
def test_quotation_marks_in_an_unquoted_tsv_are_text(texts):
    assert pairs(load("a.tsv", "problem\tanswer\n" + "".join(f"{text}\t1\n" for text in texts))) == [
        (text, "1") for text in texts
    ]


@pytest.mark.parametrize(("name", "delimiter"), [("a.csv", ","), ("a.csv", ";"), ("a.tsv", "\t")])
def test_whatever_a_csv_writer_saves_is_read_back(name, delimiter):
    rng = random.Random(0)
    for _ in range(100):
        texts = [rng.choice('"a') + "".join(rng.choices('a1 ",;|\t\n', k=rng.randint(0, 6))) for _ in range(3)]
        texts = list({identity(text): text for text in texts}.values())  # copies must not differ in their answers
        expected = [(text, str(rng.randint(0, 2000))) for text in texts]
        with Path(name).open("w", newline="") as file:
            csv.writer(file, delimiter=delimiter).writerows([("problem", "answer"), *expected])
        assert pairs(load(name)) == expected


@pytest.mark.parametrize("delimiter", "\t,|")
@pytest.mark.parametrize(
    ("answers", "refused"),
    [
        (["1.500", "2,5", "12.003"], ["1.500", "2,5", "12.003"]),
        (["1,500", "0,25", "7"], ["1,500", "0,25"]),
        (["1.234,5", "2.000", "7"], ["1.234,5", "2.000"]),
        (["1.500", "3.142", "1,000"], []),
        (["1.500", "2,5", "0.25"], []),
    ],
)
def test_a_column_that_may_have_decimal_commas_is_refused_with_any_delimiter(delimiter, answers, refused):
    with Path("a.csv").open("w", newline="") as file:
        csv.writer(file, delimiter=delimiter).writerows([("problem", "answer"), *enumerate([*answers, "1"])])
    data = load("a.csv", on_bad_row="drop")
    assert [reference for _, reference in pairs(data)] == [text for text in [*answers, "1"] if text not in refused]
    assert all("ambiguous" in row.cause for row in data.dropped)


@pytest.mark.parametrize("quoted", [True, False])
def test_a_tsvs_quoting_is_found_however_late_its_first_quotation_mark(quoted):
    last = '"""Ten"" or ""two"""' if quoted else '"Ten" or "two"'
    content = "problem\tanswer\n" + f"{'p' * 1000}\t1\n" * 100 + f"{last}\t1\n"
    assert pairs(load("a.tsv", content))[-1] == ('"Ten" or "two"', "1")


def test_a_header_may_have_another_delimiter_in_a_name():
    assert pairs(load("a.csv", "problem;answer;Notes, if any\na, b;1;\nc;2;d\n")) == [("a, b", "1"), ("c", "2")]


def parquet(answers):
    pyarrow.parquet.write_table(pyarrow.table({"problem": ["p"], "answer": answers}), "a.parquet")
    return load("a.parquet").train[0]


@pytest.mark.parametrize(
    ("value", "kind", "reference"),
    [
        (0.1, pyarrow.float32(), "0.1"),
        ([0.1], pyarrow.list_(pyarrow.float32()), "0.1"),
        (Decimal("0.00000012"), pyarrow.decimal128(12, 8), "0.00000012"),
        (2**62 + 1, pyarrow.int64(), str(2**62 + 1)),
    ],
)
def test_a_parquet_number_is_the_one_that_was_stored(value, kind, reference):
    assert parquet(pyarrow.array([value], kind)).reference == reference


@pytest.mark.parametrize(
    ("value", "kind", "message"),
    [
        (123456789.0, pyarrow.float32(), "loses digits"),
        (1e17, pyarrow.float64(), "loses digits"),
        (float("nan"), pyarrow.float64(), "the answer is empty"),
        (datetime.date(2024, 1, 2), pyarrow.date32(), "is a date"),
    ],
)
def test_a_parquet_answer_that_its_type_has_spoilt_is_refused(value, kind, message):
    with pytest.raises(UserError, match=message):
        parquet(pyarrow.array([value], kind))


def test_a_users_reward_may_have_answers_that_the_verifier_would_misread():
    data = load("a.csv", "problem,answer,final_answer\np,2024-01-02,x\n", as_reward("operator.eq"))
    assert pairs(data) == [("p", "2024-01-02")]


@pytest.mark.parametrize(
    "fields", [{"prompt_field": "Answer"}, {"prompt_field": "solution"}, {"answer_field": "problem"}]
)
def test_the_references_column_cannot_be_the_prompt(fields):
    with pytest.raises(UserError, match="must never reach a prompt"):
        load("a.csv", "problem,solution,answer\n1,so 1,1\n", **fields)
