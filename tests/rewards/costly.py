"""Responses that cost a verifier time or memory, each with a reference that it does not match."""

MEGABYTE = 2**20


def _nested(opening, core, closing, depth):
    return opening * depth + core + closing * depth


def _sum(term, count):
    return "+".join(term.replace("#", str(n)) for n in range(2, count + 2))


_ANSWERS = {
    "tower": ("5^{5^{5^{5^5}}}", "2"),
    "tower of e": (r"\lfloor e^{e^{e^{e^e}}}\rfloor", "2"),
    "factorial": ("99999999!", "2"),
    "nested factorials": ("((9!)!)!", "2"),
    "many factorials": (_sum(r"\frac{4000!}{(4000-#)!}", 60), "2"),
    "factorial of a variable": ("0(n+1000)!+0(n+999)!+n", "2n"),
    "binomial": (r"\binom{10^{18}}{10^{17}}", "2"),
    "binomial of a variable": (r"\binom{x}{10^6}", "x"),
    "exponent": ("1e999999999999", "2"),
    "long fractions": (_sum(r"\frac{3^{20000}}{7^{11000}+#}", 60), "2"),
    "polynomial power": ("(x+1)^{50000}", "x"),
    "sine of a huge number": (r"\sin(10^{4000})", "2"),
    "precision": (_sum(r"\ln(#+10^{-900})", 100), "2"),
    "many roots": (_sum(r"\sqrt[#]{#}", 130), "2"),
    "many corners": ("x+0(" + _sum("|x^4-#x+1|", 100) + ")+e^{-x^2}0+2^{-999}", "x"),
    "many variables": ("0(" + _sum("|x_{#}|", 200) + ")+1", "2"),
    "many steps": (_sum(r"\lfloor x+\frac1#\rfloor", 8), r"\lfloor x\rfloor"),
    "many cells": ("0(" + _sum("|x_{#}^2-#|", 4) + ")+|y-10^{-40}|", r"\sqrt{(y-10^{-40})^2}+0^{|y|}+2^{-999}"),
    "nested tangents": ("|" + _nested(r"\tan(", "x", ")", 12) + "|", "x"),
    "nested tags": (_nested("AB(", "C", ")", 30), "C"),
    "long list": (",".join(rf"\sqrt{{{n}}}" for n in range(2, 102)), ",".join(map(str, range(100)))),
    "long union": (r"\cup".join(rf"[{n}\pi,{n}e^2]" for n in range(1, 100)), "[0,1]"),
    "nested plus-minus": (_nested(r"\{\pm1,\pm2,(\pm3,", "1", r")\}", 15), "2"),
    "nested functions": (_nested(r"\sin(", "x", ")", 15), "x"),
    "nested roots": (_nested(r"\sqrt{1+", "x", "}", 30), "x"),
    "nested matrices": (_nested("2(", r"\begin{matrix}" + "1&" * 800 + r"1\end{matrix}", ")", 30), "2"),
    "deep parentheses": (_nested("(", "1", ")", 990), "2"),
    "deep braces": (_nested("{", "1", "}", MEGABYTE // 2), "2"),
    "2,000 digits": ("0." + "142857" * 333, r"\frac17"),
    "2,000 slashes and stars": ("x/2*" * 499 + "x", "x"),
    "2,000 letters": ("x y " * 500, "2"),
    "2,000 spaces": ("1" + " " * 1998 + "1", "2"),
    "a megabyte of digits": ("9" * MEGABYTE, "2"),
}
COSTLY = {name: (rf"\boxed{{{answer}}}", reference) for name, (answer, reference) in _ANSWERS.items()} | {
    "a megabyte without a box": ("Let me think. " * (MEGABYTE // 14), "2"),
    "a megabyte of reasoning marks": ("<think></thought>" * (MEGABYTE // 17), "2"),
    "a megabyte after the box": (r"\boxed{0} \boxed{1}" + "{}" * (MEGABYTE // 2), "2"),
    "a megabyte before the box": (r"\boxed{0}" + "{}" * (MEGABYTE // 2) + r"\boxed{1}}", "2"),
    "a megabyte of open boxes": (r"\boxed{" * (MEGABYTE // 7), "2"),
    "a megabyte of nested boxes": (_nested(r"\boxed{", "2", "}", MEGABYTE // 8), "2"),
    "a megabyte of backslashes": (r"\boxed{2" + "\\" * MEGABYTE, "2"),
}
