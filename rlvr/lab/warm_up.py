"""`model.name=tiny`: a new model imitates the data's demonstrations, and becomes the run's start."""

from collections.abc import Iterator, Sequence
from functools import cache
from itertools import chain, islice

from rlvr.config import Config
from rlvr.config.training import CROSS_ENTROPY, OptimConfig
from rlvr.console import say
from rlvr.errors import UserError
from rlvr.kernels.random import stream_key
from rlvr.lab.demonstrations import OPENINGS, Demonstration, Script, demonstrations, script_of
from rlvr.lab.tiny import random_decoder, tiny_folder
from rlvr.learner.learner import Learner
from rlvr.learner.optimizer import Optimizer
from rlvr.learner.schedule import learning_rate
from rlvr.models.folder import ModelFolder
from rlvr.runs.claim import START, writing_start
from rlvr.runs.folder import RunFolder
from rlvr.types import Completion, Group, Problem, Prompt, Rollout, Verdict

_MICRO_BATCH_TOKENS = 4096
_OPENING_SHARE = 0.25  # of the steps, if the preset has an opening
_VOCABULARY_SAMPLE = 2000  # demonstrations


def blank_start(config: Config, script: Script, problems: Sequence[Problem], run: RunFolder) -> ModelFolder:
    """Enough to plan the run with, so that a refusal comes before the warm-up."""
    shown = islice(demonstrations(script, problems, config.seed), _VOCABULARY_SAMPLE)
    texts = {text for each in shown for turn in each.turns for text in turn if text}
    texts |= {config.prompt.template, *(each.text for each in problems)}
    return tiny_folder(config.tiny, texts, run.path / START)


def warm_up(config: Config, prompts: Sequence[Prompt], folder: ModelFolder, run: RunFolder) -> None:
    """Writes the weights of `blank_start`. On the CPU in float32, so that the run's device plays no part."""
    tiny, model = config.tiny, random_decoder(folder.spec, stream_key(config.seed, "tiny"))
    size = sum(each.numel() for each in model.parameters())
    say(f"Warming up {size:,} parameters on {tiny.steps * tiny.batch:,} demonstrations")
    optim = OptimConfig(tiny.lr, 0.0, 1.0, master_weights=False, warmup_steps=tiny.steps // 10, decay="linear")
    optimizer = Optimizer(model, optim)
    learner = Learner(model, optimizer, CROSS_ENTROPY, config.rollout, _MICRO_BATCH_TOKENS)
    groups = _groups(config, prompts, folder)
    for step in range(1, tiny.steps + 1):
        optimizer.set_rate(learning_rate(step, tiny.steps, optim))
        if learner.step(list(islice(groups, tiny.batch)), [[(1.0,)]] * tiny.batch).gradient_norm is None:
            raise UserError(f"The warm-up diverged at step {step}. Lower tiny.lr.")
    with writing_start(run) as path:
        folder.export(path, optimizer.masters)


def _groups(config: Config, prompts: Sequence[Prompt], folder: ModelFolder) -> Iterator[Group]:
    """Each demonstration with the ids that it would have if the model had played it."""
    by_text = {each.problem.text: each for each in prompts}
    act, observe = cache(folder.tokenizer.encode_response), cache(folder.tokenizer.encode_observation)

    def completion(shown: Demonstration) -> Completion:
        ids: list[int] = []
        spans = []
        for text, observation in shown.turns:
            action = act(text, False)
            spans.append((len(ids), len(ids) + len(action)))
            ids += [*action, *observe(observation or "", action, False)]
        logprobs = (0.0,) * sum(end - start for start, end in spans)
        return Completion(tuple(ids[: spans[-1][1]]), logprobs, (), False, tuple(spans))

    problems, script = [each.problem for each in prompts], script_of(config.data)
    opening = OPENINGS.get(config.data.name)
    count = int(_OPENING_SHARE * config.tiny.steps) * config.tiny.batch
    first = islice(demonstrations(opening, problems, config.seed), count) if opening else ()
    for shown in chain(first, demonstrations(script, problems, config.seed)):
        yield Group(by_text[shown.problem.text], (Rollout(completion(shown), "", Verdict(1.0, "shown")),))
