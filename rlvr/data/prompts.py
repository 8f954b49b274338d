"""Problems as the model reads them."""

from dataclasses import replace

from rlvr.config import Config
from rlvr.config.inputs import PromptConfig
from rlvr.console import say
from rlvr.data.dataset import Dataset
from rlvr.data.leaks import check_prompt
from rlvr.data.problems import BadRow, identity
from rlvr.data.rows import collector_paused, column_key, is_blank
from rlvr.errors import UserError
from rlvr.models.folder import ModelFolder
from rlvr.models.tokenizer import Encoded
from rlvr.types import Problem, Prompt


def training_prompts(config: Config, problems: Dataset[Problem], folder: ModelFolder) -> Dataset[Prompt]:
    data = encode_dataset(problems, config.prompt, folder, config.rollout.max_new_tokens)
    return replace(data, dev=data.dev[: config.eval.limit])


@collector_paused()
def encode_dataset(
    data: Dataset[Problem], prompt: PromptConfig, folder: ModelFolder, max_new_tokens: int
) -> Dataset[Prompt]:
    """Every problem's prompt. One that the model cannot take is a bad row."""
    check_prompt(prompt, data)
    examples = {identity(each.problem) for each in prompt.examples}

    def unanswered(problem: Problem) -> Problem | BadRow:
        shown = identity(problem.text) in examples
        return BadRow(problem.origin, "prompt.examples shows its answer") if shown else problem

    columns = _template_columns(prompt, data)
    known: dict[object, Encoded | str] = {}  # data sets repeat their problems up to a hundred times

    def encode(problem: Problem) -> Prompt | BadRow:
        if columns:
            cells = {column_key(name): value for name, value in problem.row.items()}
            if empty := [name for name in columns if is_blank(cells.get(column_key(name)))]:
                return BadRow(problem.origin, f"its {empty[0]} is empty, and prompt.template needs it")
            problem = replace(problem, fields=tuple((name, _as_text(cells[column_key(name)])) for name in columns))
        if (key := (problem.text, problem.messages, problem.fields, str(problem.message_extras))) not in known:
            known[key] = _encoded(problem, prompt, folder, max_new_tokens)
        return BadRow(problem.origin, encoded) if isinstance(encoded := known[key], str) else _prompt(problem, encoded)

    if examples:  # they are usually taken from the training set, which is no fault of the data
        data = replace(replace(data, drops=True).screened(unanswered), drops=data.drops)
    prompts = data.screened(encode)
    if count := sum(isinstance(encoded, Encoded) and encoded.verbatim for encoded in known.values()):
        say(f"Problems that are finished chat prompts, and are used as they are with no template: {count}")
    return prompts


def encode_prompt(problem: Problem, config: PromptConfig, folder: ModelFolder, max_new_tokens: int) -> Prompt | str:
    """The problem's prompt, or the reason why the model cannot take it."""
    encoded = _encoded(problem, config, folder, max_new_tokens)
    return encoded if isinstance(encoded, str) else _prompt(problem, encoded)


def _prompt(problem: Problem, encoded: Encoded) -> Prompt:
    return Prompt(replace(problem, in_reasoning=True) if encoded.in_reasoning else problem, encoded.ids)


def _template_columns(prompt: PromptConfig, data: Dataset[Problem]) -> list[str]:
    if not (names := list(dict.fromkeys(prompt.names_in_braces))):
        return []
    present = set(map(column_key, {name for problem in (*data.train, *data.dev) for name in problem.row}))
    if (columns := [name for name in names if column_key(name) in present]) and prompt.examples:
        raise UserError(
            f"prompt.template has {{{columns[0]}}}, and prompt.examples have no such column. "
            "Write the examples into the template, or leave the column out."
        )
    return columns


def _as_text(value: object) -> str:
    """A list, such as a question's options, has a line for each item."""
    return "\n".join(map(_as_text, value)) if isinstance(value, list | tuple) else str(value)


def _encoded(problem: Problem, config: PromptConfig, folder: ModelFolder, max_new_tokens: int) -> Encoded | str:
    if max_new_tokens >= folder.spec.context:
        raise UserError(
            f"rollout.max_new_tokens={max_new_tokens} leaves no room for a prompt in the model's context of "
            f"{folder.spec.context} tokens. Lower it."
        )
    encoded = folder.tokenizer.encode(problem, config)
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
