"""Text that was damaged on its way into a file."""

import re

from rlvr.data.rows import MAX_CELL_CHARACTERS, BadCell

_SURROGATE = re.compile("[\ud800-\udfff]")

# LaTeX commands whose backslash and first letter were read as an escape.
_ESCAPES = str.maketrans({"\b": r"\b", "\f": r"\f", "\t": r"\t", "\r": r"\r", "\n": r"\n"})
_EATEN = re.compile(
    r"\x08[a-z]+|\f(?:rac|orall|box|lat)"
    r"|(?:\t(?:imes|ext(?:bf|it|rm|style)?|heta|[fb]rac|binom|riangle|ilde|herefore|an(?= ?[(^{\d]| [xA-D]\b))"
    r"|\r(?:ight(?:arrow)?|ho|angle|floor|ceil|brace|vert)"
    r"|\n(?:eq(?!\d* ?[=(.:])|abla|otin|mid|leq|geq))(?![A-Za-z])"
)
# A line may well start with "u = ", so these count only inside one line's $...$, in a text with no backslash.
_EATEN_IN_MATHS = re.compile(r"\$[^$\n]{0,200}?(\n(?:e|u|ot|eg)|\t(?:o|an|au|op))(?=[ \d{_^=$])[^$\n]{0,200}\$")


def check_text(text: str) -> None:
    if len(text) > MAX_CELL_CHARACTERS:
        raise BadCell(f"it is too long: a cell has over {MAX_CELL_CHARACTERS:,} characters")
    if _SURROGATE.search(text):
        raise BadCell("it holds half of a Unicode surrogate pair")
    if eaten := _EATEN.search(text) or (None if "\\" in text else _EATEN_IN_MATHS.search(text)):
        command = eaten[eaten.lastindex or 0][:12].translate(_ESCAPES)
        raise BadCell(
            f"{command} was written with one backslash, and so became a control character; in JSON write \\{command}"
        )


def with_backslashes(text: str) -> str:
    """The text as its author meant it, where escapes ate the start of LaTeX commands."""
    return _EATEN.sub(lambda match: match[0].translate(_ESCAPES), text)
