"""Refuses prompt settings that would show the model a reference."""

import re

from rlvr.config.inputs import PromptConfig
from rlvr.data.dataset import Dataset
from rlvr.data.problems import ANSWER_COLUMNS, identity
from rlvr.errors import UserError, excerpt
from rlvr.rewards.cells import column_key
from rlvr.rewards.code.cases import COLUMNS
from rlvr.types import Problem

# In \boxed{answer} the braces are LaTeX's, and the word is an instruction.
_LATEX_ARGUMENT = re.compile(r"\\(?:boxed|fbox|mbox|text[a-z]{0,2}|math[a-z]{2}|emph|underline|begin|end) ?\{[^{}$]*\}")


def check_prompt(prompt: PromptConfig, data: Dataset[Problem]) -> None:
    columns = [*ANSWER_COLUMNS, "reference", *COLUMNS["hidden"]]
    columns += map(column_key, data.answer_fields)
    name = "|".join("[ _-]".join(map(re.escape, column.split("_"))) for column in columns)
    placeholder = re.compile(
        rf"""\{{\s*(?:\w+(?:\.|\[["']?))?(?:{name})(?:["']?\])?\s*(?:[!:|.\[][^{{}}]*)?\}}"""  # str.format and Jinja
        rf"|\$(?:{name})(?![\w$])|%\((?:{name})\)",
        re.IGNORECASE,
    )
    if used := placeholder.search(_LATEX_ARGUMENT.sub(" ", "\0".join(prompt.texts))):
        raise UserError(
            f"The prompt template uses {excerpt(used[0])}, but the reference must never reach a prompt. Remove it."
        )
    evaluated = {identity(each.text): each.origin for each in data.dev} if prompt.examples else {}
    for example in prompt.examples:
        key = identity(example.problem)
        sealed = key in data.sealed or (data.seal | data.inherited).find_text(example.problem)
        if sealed or key in evaluated:
            what = "sealed" if sealed else f"also evaluated on ({evaluated[key]})"
            raise UserError(
                f"The problem {excerpt(example.problem)} of prompt.examples is {what}, and every prompt would show "
                "its answer. Choose another example."
            )
