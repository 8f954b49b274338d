"""Rewrites other ways to type a thing into the one that `tokens` knows."""

import re
import unicodedata

from rlvr.rewards.math.vocabulary import UNITS

_TEXT = r"\\(?:text|mathrm|mbox)\s*\{[\s~]*"
_UNIT = rf"{_TEXT}(?:{'|'.join(name for name in UNITS if name.isalpha())})\s*\}}(?:\^(?:[23]|\{{[23]\}}))?"


def _plain(found: re.Match[str]) -> str:
    return unicodedata.normalize("NFKC", found[0])


# Each has a cue, which is cheaper to look for than its pattern.
_REWRITES = tuple(
    (cue, re.compile(pattern), replacement)
    for cue, pattern, replacement in (
        ("", "[⁰¹²³⁴⁵⁶⁷⁸⁹⁺⁻ⁿ]+", lambda found: f"^{{{_plain(found)}}}"),
        ("", "[₀-₉]+", lambda found: f"_{{{_plain(found)}}}"),
        ("", "[¼-¾⅐-⅞]", lambda found: r"\frac{{{}}}{{{}}}".format(*re.findall(r"\d+", _plain(found)))),
        ("", "[％（）＋－．／０-９：＜＝＞℃℉″]", _plain),  # noqa: RUF001
        (":", r"(?i)^\s*(?:the )?(?:solution|answer)(?: is)? ?:", ""),
        # As in TeX, an argument without braces is one digit.
        ("\\", r"(\\[dtc]?(?:frac|binom))\s*([0-9])\s*([0-9])", r"\1{\2}{\3}"),
        ("log", r"(\\log\s*_)\s*(10|[0-9])", r"\1{\2}"),
        ("circ", r"(?:\{\})?\^\s*(?:\\circ(?![A-Za-z])|\{\s*\\circ\s*\})", "°"),
        ("prime", r"\^\\prime(?![A-Za-z])|\^\{(?:\s*\\prime)+\s*\}", lambda found: "'" * found[0].count("prime")),
        ("°", r"(\\[dt]?frac\{[0-9.]+)°(\}\{[0-9]+\})", r"\1\2°"),
        (
            "°",
            r"""(?<![0-9./^_])([0-9]+)°\s*([0-5]?[0-9])['′](?!['′])(?:\s*([0-5]?[0-9](?:\.[0-9]+)?)(?:['′]{2}|"))?""",  # noqa: RUF001
            lambda found: f"({found[1]}+{found[2]}/60+{found[3] or 0}/3600)°",
        ),
        ("{", rf"(?<=[0-9])(?:\^\s*(\{{))?(?(1)|\^?){_TEXT}(?:st|nd|rd|th)\s*\}}(?(1)\}})", r"\\text{ ordinal}"),
        ("frac", rf"\\[dt]?frac\{{({_UNIT})\}}\{{({_UNIT})\}}", r"\1/\2"),
        ("R", r"\\math(?:bb|bf)\s*(?:\{\s*R\s*\}|R)", "ℝ"),  # noqa: RUF001
        ("\\", r"\\(?:left|[Bb]igg?l)\s*(?:\||\\l?vert(?![A-Za-z]))", r"\\lvert "),
        ("\\", r"\\(?:right|[Bb]igg?r)\s*(?:\||\\r?vert(?![A-Za-z]))", r"\\rvert "),
        ("<", r"^\s*(?:\\left)?<([^<>]*)>\s*$", r"\\langle \1\\rangle"),
        ("=", r"\\not\s*=|\s!=", r"\\ne "),
        ("{:}", r"\{:\}", ":"),
        ("x", r"(?<=[0-9]) x (?=10\^)", "*"),
        ("sqrt", r"(?<![\\A-Za-z])([a-z])(?=sqrt\()", r"\1 "),
        ("x", r"(?<![\\A-Za-z])(sin|cos|tan|ln|log)(?=x(?![A-Za-z]))", r"\1 "),
        ("array", r"\\begin\s*\{array\}\s*\{[lcr| ]*\}", r"\\begin{matrix}"),
        ("\\\\", r"\\\\\s*\[[0-9.]+(?:pt|ex|em|mm)\]", r"\\\\"),
        ("$", r"(?<=[^\\$])\$\s+\$(?=[^$])", r"\\quad "),  # two formulas side by side
        ("$", r"^\s*(-?)\$(?=[0-9.][^$]*$)", r"\1\\$"),  # a lone dollar sign is money
    )
)


def rewritten(text: str) -> str:
    for cue, pattern, replacement in _REWRITES:
        if cue in text:
            text = pattern.sub(replacement, text)
    return text
