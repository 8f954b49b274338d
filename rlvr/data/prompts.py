"""Problems as the model reads them. No prompt may show a reference."""

import re
from collections.abc import Collection, Sequence
from dataclasses import replace
from difflib import get_close_matches
from functools import cache, partial

from rlvr.config import Config
from rlvr.config.inputs import PLACEHOLDER, PromptConfig
from rlvr.console import say
from rlvr.data.dataset import Dataset
from rlvr.data.problems import ANSWER_COLUMNS, BadRow, identity
from rlvr.data.rows import collector_paused, is_blank
from rlvr.errors import UserError, excerpt
from rlvr.models.folder import ModelFolder
from rlvr.models.tokenizer import Encoded
from rlvr.rewards.cells import column_key
from rlvr.rewards.code.cases import COLUMNS
from rlvr.rewards.extraction import last_box
from rlvr.types import Problem, Prompt, Schema

# In \boxed{answer} the braces are LaTeX's, and the word is an instruction.
_LATEX_ARGUMENT = re.compile(r"\\(?:boxed|fbox|mbox|text[a-z]{0,2}|math[a-z]{2}|emph|underline|begin|end) ?\{[^{}$]*\}")


def training_prompts(
    config: Config, problems: Dataset[Problem], folder: ModelFolder, tools: Sequence[Schema] = ()
) -> Dataset[Prompt]:
    data = encode_dataset(problems, config.prompt, folder, config.rollout.max_new_tokens, tools)
    return replace(data, dev=data.dev[: config.eval.limit])


@collector_paused()
def encode_dataset(
    data: Dataset[Problem], prompt: PromptConfig, folder: ModelFolder, max_new_tokens: int, tools: Sequence[Schema] = ()
) -> Dataset[Prompt]:
    """Every problem's prompt, which offers `tools`. One that the model cannot take is a bad row."""
    if tools and folder.tokenizer.call_syntax:
        data = data.screened(partial(_offering, tuple(tools)))
    _check_no_reference(prompt, data)
    examples = {identity(example.problem) for example in prompt.examples}

    def unanswered(problem: Problem) -> Problem | BadRow:
        shown = identity(problem.text) in examples
        return BadRow(problem.origin, "prompt.examples shows its answer") if shown else problem

    present = {name for problem in (*data.train, *data.dev) if prompt.names_in_braces for name in problem.row}
    template_of = cache(prompt.of)
    columns_of = cache(lambda source: _template_columns(template_of(source), {*map(column_key, present)}))
    known: dict[object, Encoded | str] = {}  # data sets repeat their problems up to a hundred times

    def encode(problem: Problem) -> Prompt | BadRow:
        if columns := columns_of(problem.source):
            cells = {column_key(name): value for name, value in problem.row.items()}
            if empty := [name for name in columns if is_blank(cells.get(column_key(name)))]:
                return BadRow(problem.origin, f"its {empty[0]} is empty, and prompt.template needs it")
            problem = replace(problem, fields=tuple((name, _as_text(cells[column_key(name)])) for name in columns))
        extras = map(str, (*problem.message_extras, *(problem.conversation and problem.tools)))
        key = problem.text, problem.source, problem.messages, problem.fields, problem.note, *extras
        if key not in known:
            known[key] = _encoded(problem, prompt, folder, 0 if problem.conversation else max_new_tokens)
        return BadRow(problem.origin, encoded) if isinstance(encoded := known[key], str) else _prompt(problem, encoded)

    if examples:
        _check_examples(prompt, data)
        # They are usually taken from the training set, which is no fault of the data.
        data = replace(replace(data, drops=True).screened(unanswered), drops=data.drops)
    prompts = data.screened(encode)
    if count := sum(isinstance(encoded, Encoded) and encoded.verbatim for encoded in known.values()):
        say(f"Problems that are finished chat prompts, and are used as they are with no template: {count}")
    return prompts


def encode_prompt(problem: Problem, config: PromptConfig, folder: ModelFolder, max_new_tokens: int) -> Prompt | str:
    """The problem's prompt, or the reason why the model cannot take it."""
    encoded = _encoded(problem, config, folder, max_new_tokens)
    return encoded if isinstance(encoded, str) else _prompt(problem, encoded)


def _check_no_reference(prompt: PromptConfig, data: Dataset[Problem]) -> None:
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


def _check_examples(prompt: PromptConfig, data: Dataset[Problem]) -> None:
    evaluated = {identity(problem.text): problem.origin for problem in data.dev}
    for example in prompt.examples:
        key = identity(example.problem)
        sealed = key in data.sealed or (data.seal | data.inherited).find_text(example.problem)
        if sealed or key in evaluated:
            what = "sealed" if sealed else f"also evaluated on ({evaluated[key]})"
            raise UserError(
                f"The problem {excerpt(example.problem)} of prompt.examples is {what}, and every prompt would show "
                "its answer. Choose another example."
            )


def _offering(tools: tuple[Schema, ...], problem: Problem) -> Problem:
    """A finished conversation's calls and results are part of its answer, and the model is to make its own."""
    if problem.ends_in_own_results:
        roles = [role for role, _ in problem.messages]
        asked = len(roles) - roles[::-1].index("user")
        problem = replace(problem, messages=problem.messages[:asked], message_extras=problem.message_extras[:asked])
    return replace(problem, tools=problem.tools or tools)


def _prompt(problem: Problem, encoded: Encoded) -> Prompt:
    if encoded.in_reasoning or encoded.prefill:
        problem = replace(problem, in_reasoning=encoded.in_reasoning, prefill=encoded.prefill)
    return Prompt(problem, encoded.ids)


def _template_columns(prompt: PromptConfig, present: Collection[str]) -> list[str]:
    columns = [name for name in prompt.names_in_braces if column_key(name) in present]
    # With no {problem}, a misspelt column would leave the model without a part of its problem.
    for name in (name for name in prompt.stating_columns if name not in columns):
        if get_close_matches(column_key(name), present, 1, 0.7) or not {*columns} & {*prompt.stating_columns}:
            raise UserError(
                f"prompt.template has no {PLACEHOLDER}, and its {excerpt(f'{{{name}}}')} is no column of the data. "
                f"Choose from {excerpt(', '.join(sorted(present)), 200)}."
            )
    if prompt.examples and (asked := [name for name in columns if f"{{{name}}}" in prompt.template]):
        raise UserError(
            f"prompt.template has {{{asked[0]}}}, and prompt.examples have no such column. "
            "Write the examples into the template, or leave the column out."
        )
    return columns


def _as_text(value: object) -> str:
    """A list of numbers stays on one line. Any other, such as a question's options, has a line for each item."""
    if not isinstance(value, list | tuple):
        return str(value)
    items = map(_as_text, value)
    return f"[{', '.join(items)}]" if all(isinstance(item, int | float) for item in value) else "\n".join(items)


def _encoded(problem: Problem, config: PromptConfig, folder: ModelFolder, max_new_tokens: int) -> Encoded | str:
    if max_new_tokens >= folder.spec.context:
        raise UserError(
            f"rollout.max_new_tokens={max_new_tokens} leaves no room for a prompt in the model's context of "
            f"{folder.spec.context} tokens. Lower it."
        )
    encoded = folder.tokenizer.encode(_noted(problem) if problem.note else problem, config)
    if encoded.verbatim and config.system:
        return "it is a finished chat prompt, in which prompt.system has no place"
    if last_box(encoded.prefill):
        return "prompt.prefill has a whole box, which would be scored as the model's answer"
    if not (ids := encoded.ids):
        return "the model's tokenizer finds no token in the prompt"
    if max(ids) >= folder.spec.vocab:
        return f"the prompt has token id {max(ids)}, for which the model has no embedding"
    if len(ids) + max_new_tokens > folder.spec.context:
        return (
            f"the prompt is too long: {len(ids)} tokens plus rollout.max_new_tokens={max_new_tokens} "
            f"exceed the model's context of {folder.spec.context}"
        )
    return encoded


def _noted(problem: Problem) -> Problem:
    """The note follows the problem, which in a chat is the last user turn."""
    asked = max((at for at, (role, _) in enumerate(problem.messages) if role == "user"), default=None)
    note = f"\n\n{problem.note}"
    turns = tuple((role, content + note * (at == asked)) for at, (role, content) in enumerate(problem.messages))
    return replace(problem, text=problem.text + note, messages=turns)
