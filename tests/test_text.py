import random
from pathlib import Path

import pytest

from rlvr.errors import UserError
from rlvr.rewards.rubric_file import read_rubric
from rlvr.text import decode_text, read_text

WESTERN = ["é", "Zoé", "5 × 3 ÷ 2", "90°", "x²+y³", "£5 €3", "½ ¼", "“a” – b’s", "Größe", "¿qué?", "ação", "créée"]  # noqa: RUF001


@pytest.mark.parametrize("encoding", ["cp1252", "utf-8", "utf-8-sig", "utf-16", "utf-32"])
def test_short_texts_with_accents_are_read_as_they_were_written(encoding):
    for text in WESTERN:
        for form in ("{}", "problem,answer\n{},1\n", "a" * 5000 + " {}"):
            Path("a.txt").write_bytes(form.format(text).encode(encoding))
            assert read_text(Path("a.txt")) == form.format(text)


def test_valid_utf8_is_never_taken_for_another_encoding():
    rng = random.Random(0)
    for _ in range(500):
        text = "".join(rng.choices("a 1€£\u200b\xa0é∑√數😀\x08Ã©", k=rng.randint(0, 12))) + rng.choice(
            ["", "# coding: cp1252"]
        )
        assert decode_text(text.encode(), "a") == text


def test_every_kind_of_line_ending_becomes_one_character():
    assert decode_text(b"a\r\nb\rc\n", "a") == "a\nb\nc\n"


@pytest.mark.parametrize(
    "data",
    [
        "Сколько будет".encode("cp1251"),
        "二加二等于几".encode("gbk"),
        "Πόσο κάνει".encode("cp1253"),
        "Ile będzie jabłek".encode("cp1250"),
        "Zoé has 3".encode("mac_roman"),
        "problem,answer".encode("utf-16-le"),
        "Zoé\n".encode() + "Zoé".encode("cp1252"),
        "Zoé\n".encode("utf-8-sig") + b"\xe9",
        b"\x89PNG\r\n\x1a\n\0\0",
    ],
)
def test_bytes_that_would_be_read_as_other_letters_are_refused(data):
    with pytest.raises(UserError, match=r"a\.csv is not .* Save it as UTF-8"):
        decode_text(data, "a.csv")


@pytest.mark.parametrize(("word", "encoding"), [("café", "cp1252"), ("café", "utf-16"), ("cafe\u0301", "utf-8")])
def test_a_rubric_is_read_as_an_editor_saves_it(word, encoding):
    Path("rubric.yaml").write_bytes(f"- name: polite\r\n  contains: {word}\r\n".encode(encoding))
    assert [item.contains for item in read_rubric("rubric.yaml")] == ["café"]
