"""What `rlvr sft` imitates: for each training problem, responses that the reward would pay for."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from rlvr.config import Config
from rlvr.data.dataset import Dataset
from rlvr.data.problems import BadRow, identity
from rlvr.data.solutions import answer_alone, numbered_steps, worked_solution
from rlvr.errors import UserError
from rlvr.models.folder import ModelFolder
from rlvr.rewards.composite import Composite
from rlvr.types import Completion, Group, Prompt, Rollout


def build_targets(
    config: Config,
    data: Dataset[Prompt],
    folder: ModelFolder,
    reward: Composite,
    sampled: Mapping[str, Mapping[str, tuple[int, ...]]],
) -> tuple[list[Group], Sequence[BadRow]]:
    """Groups of one, and all the rows that were left out. `sampled` holds the responses of `sft.rollouts`."""
    if config.env.name or config.train.curriculum or config.train.max_rounds > 1:
        raise UserError(
            "rlvr sft samples nothing. Leave env.name, train.curriculum and train.max_rounds to rlvr train."
        )
    if not folder.tokenizer.stop_ids:
        raise UserError(f"model.name={folder.name} names no end-of-text token, so it cannot be taught to stop.")

    def target(prompt: Prompt, text: str, ids: tuple[int, ...] = ()) -> Group | BadRow:
        tokenizer, origin = folder.tokenizer, prompt.problem.origin
        prefill = prompt.problem.prefill
        text = text.removeprefix(prefill)
        if not (ids and max(ids) < folder.spec.vocab and tokenizer.decode(ids) == text):  # else they are this model's
            chat = tokenizer.is_chat(config.prompt, prompt.problem.messages)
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
        if config.sft.target == "answer":
            empty = BadRow(problem.origin, "the answer is empty")
            return target(prompt, answer_alone(problem)) if problem.reference else empty
        if (solution := worked_solution(problem, config.sft.solution_field)) is None:
            cause = "it has no worked solution; name the column with sft.solution_field, or set sft.target=answer"
            return BadRow(problem.origin, cause)
        return target(prompt, numbered_steps(solution) if config.sft.target == "steps" else solution)

    if config.sft.target != "rollouts":
        screened = replace(data, dev=[]).screened(written)
        return list(screened.train), screened.dropped
    # Only this config's training problems are looked up, so the run's rollouts cannot bring in a held-out one.
    pairs = [(own, *each) for own in data.train for each in sampled.get(identity(own.problem.text), {}).items()]
    if not (groups := [group for pair in pairs if isinstance(group := target(*pair), Group)]):
        raise UserError(
            f"sft.rollouts={config.sft.rollouts} has no right and finished rollout of these training problems. "
            "Give the data that it was trained on, or a run that solved some."
        )
    return groups, data.dropped
