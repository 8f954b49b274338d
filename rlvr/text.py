"""A user's file: where it is, and its text, however their editor or spreadsheet saved it."""

import os
import re
from pathlib import Path

import charset_normalizer

from rlvr.errors import UserError, excerpt

_ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252"]
# Almost any bytes are valid Windows-1252. No Western language writes these, so they are refused rather than trained on.
_GARBLED = re.compile(r"\0|[ÃÂ][\xa0-¿]|â[€ˆ‰]|[À-ÖØ-öø-ÿ]{4}|[^\0-\x7f\xa0…–—]{6}|[a-z][ŽÕ]|[a-z]{2}[³¹¿][a-z]")  # noqa: RUF001


def user_path(path: str | os.PathLike[str]) -> Path:
    """As in a shell, `~` is the home folder, and `~name` stands for itself if there is no such user."""
    return Path(os.path.expanduser(path))  # noqa: PTH111 (Path.expanduser raises for such a name)


def read_text(path: Path) -> str:
    """Raises `OSError` as `Path.read_text` does, and `UserError` if the file is not text."""
    return decode_text(path.read_bytes(), str(path))


def decode_text(data: bytes, source: str) -> str:
    """With no byte order mark, and with `\\n` at the end of every line."""
    # With no sample to score, the first encoding that fits wins. By their scores, some UTF-8 texts pass for cp1252.
    match = charset_normalizer.from_bytes(
        data, steps=1, chunk_size=0, cp_isolation=_ENCODINGS, preemptive_behaviour=False
    ).best()
    if match is None or "\0" in (text := str(match))[:4]:  # as in UTF-16 with no byte order mark
        raise UserError(f"{source} is not text in UTF-8, UTF-16 or Windows-1252. Save it as UTF-8.")
    text = text.replace("\r\n", "\n").replace("\r", "\n")
    if match.encoding == "cp1252" and (garbled := _GARBLED.search(text)):
        line = text.count("\n", 0, garbled.start()) + 1
        raise UserError(
            f"{source} is not UTF-8 throughout, and in Windows-1252 its line {line} would have {excerpt(garbled[0])}. "
            "Save it as UTF-8."
        )
    return text
