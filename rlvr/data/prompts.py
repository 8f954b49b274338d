"""Problems as the model reads them."""

from dataclasses import replace

from rlvr.config import Config
from rlvr.config.inputs import PromptConfig
from rlvr.data.dataset import Dataset
from rlvr.data.leaks import check_prompt
from rlvr.data.problems import BadRow, identity
from rlvr.errors import UserError
from rlvr.models.folder import ModelFolder
from rlvr.types import Problem, Prompt


def training_prompts(config: Config, problems: Dataset[Problem], folder: ModelFolder) -> Dataset[Prompt]:
    data = encode_dataset(problems, config.prompt, folder, config.rollout.max_new_tokens)
    return replace(data, dev=data.dev[: config.eval.limit])


def encode_dataset(
    data: Dataset[Problem], prompt: PromptConfig, folder: ModelFolder, max_new_tokens: int
) -> Dataset[Prompt]:
    """Every problem's prompt. One that the model cannot take is a bad row."""
    check_prompt(prompt, data)
    examples = {identity(each.problem) for each in prompt.examples}

    def unanswered(problem: Problem) -> Problem | BadRow:
        shown = identity(problem.text) in examples
        return BadRow(problem.origin, "prompt.examples shows its answer") if shown else problem

    def encode(problem: Problem) -> Prompt | BadRow:
        encoded = encode_prompt(problem, prompt, folder, max_new_tokens)
        return BadRow(problem.origin, encoded) if isinstance(encoded, str) else encoded

    if examples:  # they are usually taken from the training set, which is no fault of the data
        data = replace(replace(data, drops=True).screened(unanswered), drops=data.drops)
    return data.screened(encode)


def encode_prompt(problem: Problem, config: PromptConfig, folder: ModelFolder, max_new_tokens: int) -> Prompt | str:
    """The problem's prompt, or the reason why the model cannot take it."""
    if max_new_tokens >= folder.spec.context:
        raise UserError(
            f"rollout.max_new_tokens={max_new_tokens} leaves no room for a prompt in the model's context of "
            f"{folder.spec.context} tokens. Lower it."
        )
    ids = folder.tokenizer.encode(problem.text, config, problem.messages)
    if not ids:
        return "the model's tokenizer finds no token in the prompt"
    if max(ids) >= folder.spec.vocab:
        return f"the prompt has token id {max(ids)}, for which the model has no embedding"
    if len(ids) + max_new_tokens > folder.spec.context:
        return (
            f"the prompt is too long: {len(ids)} tokens plus rollout.max_new_tokens={max_new_tokens} "
            f"exceed the model's context of {folder.spec.context}"
        )
    return Prompt(problem, ids)
