"""What `rlvr sft` imitates: conversations as they are written, or responses that the reward would pay for."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from rlvr.config import Config
from rlvr.config.inputs import PLACEHOLDER, PromptConfig
from rlvr.data.dataset import Dataset
from rlvr.data.problems import BadRow, identity
from rlvr.data.solutions import answer_alone, numbered_steps, worked_solution
from rlvr.errors import UserError, excerpt
from rlvr.models.chat import NO_TOOLS
from rlvr.models.conversations import after_prefill, encode_conversation
from rlvr.models.folder import ModelFolder
from rlvr.rewards.composite import Composite
from rlvr.types import NOT_APPLICABLE, Completion, Group, Problem, Prompt, Rollout


@dataclass(frozen=True)
class Targets:
    """Each is a group of one."""

    train: Sequence[Group] = ()
    dev: Sequence[Group] = ()  # for the held-out loss
    unscored: str | None = None  # why the development set has no accuracy


def with_plain_template(config: Config, data: Dataset[Problem]) -> Config:
    """The default template asks for a box, which a conversation need not give. The model hands on what it was given."""
    prompt, written = config.prompt, {problem.source for problem in data.train if problem.conversation}
    if not written or config.sft.use_template or prompt.template != PromptConfig.template:
        return config
    if all(problem.conversation for problem in data.train):
        return replace(config, prompt=replace(prompt, template=PLACEHOLDER))
    written |= {problem.source for problem in data.dev if problem.conversation}
    return replace(
        config, prompt=replace(prompt, by_source=dict.fromkeys(sorted(written), PLACEHOLDER) | prompt.by_source)
    )


def unscorable(problem: Problem, reward: Composite) -> str | None:
    """Why the model's own response to a conversation's last question could not be scored."""
    offered = {schema["function"]["name"] for schema in reward.schemas}
    called = [call for turn in problem.conversation for call in turn.get("tool_calls", ())]
    if missing := [name for tool in (*problem.tools, *called) if (name := tool["function"]["name"]) not in offered]:
        return f"its tool {excerpt(missing[0])} is not in env.tools"
    return reward.fault(problem)


def build_targets(
    config: Config,
    data: Dataset[Prompt],
    folder: ModelFolder,
    reward: Composite,
    sampled: Mapping[str, Mapping[str, tuple[int, ...]]],
) -> tuple[Targets, Sequence[BadRow]]:
    """With all the rows that were left out. `sampled` holds the responses of `sft.rollouts`."""
    if config.env.name or config.train.curriculum or config.train.max_rounds > 1:
        raise UserError(
            "rlvr sft samples nothing. Leave env.name, train.curriculum and train.max_rounds to rlvr train."
        )
    if not folder.tokenizer.stop_ids:
        raise UserError(f"model.name={folder.name} names no end-of-text token, so it cannot be taught to stop.")

    if any(prompt.problem.tools for prompt in data.train) and not folder.tokenizer.template.lists_tools():
        raise UserError(f"The data has tools, and the chat template of {folder.name} leaves them out. {NO_TOOLS}")

    def target(prompt: Prompt, text: str, ids: tuple[int, ...] = ()) -> Group | BadRow:
        tokenizer, origin = folder.tokenizer, prompt.problem.origin
        prefill = prompt.problem.prefill
        try:
            text = after_prefill(text, prefill, prompt.problem.in_reasoning) if prefill else text
        except UserError as error:
            return _bad_row(origin, error)
        if not (ids and max(ids) < folder.spec.vocab and tokenizer.decode(ids) == text):  # else they are this model's
            chat = tokenizer.is_chat(prompt.problem, config.prompt)
            apart = chat or prefill or tokenizer.decode(prompt.ids[-1:])[-1:].isspace() or text[:1].isspace()
            ids = tokenizer.encode_response(text if apart else f" {text}", chat)
        if len(prompt.ids) + len(ids) > folder.spec.context:
            return BadRow(origin, f"prompt and target exceed the model's context of {folder.spec.context} tokens")
        response = prefill + tokenizer.decode(ids)
        if not (verdict := reward.score(response, prompt.problem)).right:
            return BadRow(origin, f"the reward does not pay for its target ({verdict.reason})")
        return Group(prompt, (Rollout(Completion(ids, (), (), False), response, verdict),))

    def written(prompt: Prompt) -> Group | BadRow:
        problem = prompt.problem
        if problem.conversation:
            return _imitated(problem, config.prompt, folder)
        if config.sft.target == "answer":
            empty = BadRow(problem.origin, "the answer is empty")
            return target(prompt, answer_alone(problem)) if problem.reference else empty
        if (solution := worked_solution(problem, config.sft.solution_field)) is None:
            cause = "it has no worked solution; name the column with sft.solution_field, or choose another sft.target"
            return BadRow(problem.origin, cause)
        return target(prompt, numbered_steps(solution) if config.sft.target == "steps" else solution)

    if config.sft.target != "rollouts":
        # Other development problems need no solution, since they are there for the accuracy.
        screened = replace(data, dev=[prompt for prompt in data.dev if prompt.problem.conversation]).screened(written)
        solved = (written(prompt) for prompt in data.dev if not prompt.problem.conversation)
        dev = [*screened.dev, *(group for group in solved if isinstance(group, Group))]
        return Targets(screened.train, dev, _why_unscored(config, data.dev, folder, reward)), screened.dropped
    # Only this config's training problems are looked up, so the run's rollouts cannot bring in a held-out one.
    pairs = [
        (prompt, *found) for prompt in data.train for found in sampled.get(identity(prompt.problem.text), {}).items()
    ]
    if not (groups := [group for pair in pairs if isinstance(group := target(*pair), Group)]):
        raise UserError(
            f"sft.rollouts={config.sft.rollouts} has no right and finished rollout of these training problems. "
            "Give the data that it was trained on, or a run that solved some."
        )
    return Targets(groups), data.dropped


def _imitated(problem: Problem, prompt: PromptConfig, folder: ModelFolder) -> Group | BadRow:
    try:
        encoded, completion = encode_conversation(folder.tokenizer, problem, prompt)
    except UserError as error:
        return _bad_row(problem.origin, error)
    if (length := len(encoded.ids) + len(completion.ids)) > folder.spec.context:
        return BadRow(problem.origin, f"its {length} tokens exceed the model's context of {folder.spec.context}")
    if max(completion.ids) >= folder.spec.vocab:
        return BadRow(problem.origin, f"it has token id {max(completion.ids)}, for which the model has no embedding")
    response = encoded.prefill + folder.tokenizer.decode(completion.ids)
    return Group(Prompt(problem, encoded.ids), (Rollout(completion, response, NOT_APPLICABLE),))


def _bad_row(origin: str, error: UserError) -> BadRow:
    return BadRow(origin, f"{str(error)[0].lower()}{str(error)[1:]}".removesuffix("."))


def _why_unscored(config: Config, dev: Sequence[Prompt], folder: ModelFolder, reward: Composite) -> str | None:
    for prompt in (prompt for prompt in dev if prompt.problem.conversation):
        too_long = len(prompt.ids) + config.rollout.max_new_tokens > folder.spec.context
        if cause := unscorable(prompt.problem, reward) or too_long * "it leaves no room for rollout.max_new_tokens":
            return f"{prompt.problem.origin}: {cause}"
    return None
