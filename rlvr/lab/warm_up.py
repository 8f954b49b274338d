"""`model.name=tiny`: a new model imitates the data's demonstrations, and becomes the run's start."""

from collections.abc import Iterator, Sequence
from functools import cache
from itertools import chain, islice
from pathlib import Path

from rlvr.config import Config
from rlvr.config.training import CROSS_ENTROPY, OptimConfig
from rlvr.console import say
from rlvr.data.dataset import load_dataset
from rlvr.data.prompts import training_prompts
from rlvr.errors import UserError
from rlvr.kernels.random import stream_key
from rlvr.lab.demonstrations import OPENINGS, Demonstration, demonstrations, script_of
from rlvr.lab.tiny import random_decoder, tiny_folder
from rlvr.learner.learner import Learner
from rlvr.learner.optimizer import Optimizer
from rlvr.learner.schedule import learning_rate
from rlvr.models.folder import ModelFolder
from rlvr.models.policies import NativePolicy
from rlvr.models.spec import decoder_spec
from rlvr.rewards.loading import open_reward
from rlvr.types import Completion, Objects, Prompt, TrainSample

_MICRO_BATCH_TOKENS = 4096
_OPENING_SHARE = 0.25  # of the steps, if the preset has an opening
_VOCABULARY_SAMPLE = 2000  # demonstrations


def write_tiny(config: Config, objects: Objects, path: Path) -> None:
    script = script_of(config.data)
    problems = load_dataset(config.data, open_reward(config, objects.code), objects.data)
    shown = islice(demonstrations(script, problems.train, config.seed), _VOCABULARY_SAMPLE)
    texts = {text for demonstration in shown for turn in demonstration.turns for text in turn if text}
    texts |= {*config.prompt.texts, *(problem.text for problem in problems.train)}
    folder = tiny_folder(config.tiny, texts, path)
    _warm_up(config, training_prompts(config, problems, folder).train, folder)


def _warm_up(config: Config, prompts: Sequence[Prompt], folder: ModelFolder) -> None:
    """On the CPU in float32, so that the run's device plays no part."""
    tiny, model = config.tiny, random_decoder(decoder_spec(folder.general.config), stream_key(config.seed, "tiny"))
    size = sum(parameter.numel() for parameter in model.parameters())
    say(f"Warming up {size:,} parameters on {tiny.steps * tiny.batch:,} demonstrations")
    optim = OptimConfig(tiny.lr, master_weights=False, warmup_steps=tiny.steps // 10, decay="linear")
    policy = NativePolicy(folder, model)
    learner = Learner(policy, Optimizer(policy.parameters(), optim), CROSS_ENTROPY, config.rollout, _MICRO_BATCH_TOKENS)
    samples = _samples(config, prompts, folder)
    for step in range(1, tiny.steps + 1):
        batch = [[sample] for sample in islice(samples, tiny.batch)]
        if learner.step(batch, learning_rate(step, tiny.steps, optim)).gradient_norm is None:
            raise UserError(f"The warm-up diverged at step {step}. Lower tiny.lr.")
    policy.save(folder.path, policy.parameters())


def _samples(config: Config, prompts: Sequence[Prompt], folder: ModelFolder) -> Iterator[TrainSample]:
    """Each demonstration with the ids that it would have if the model had played it."""
    by_text = {prompt.problem.text: prompt for prompt in prompts}
    act, observe = cache(folder.tokenizer.encode_response), cache(folder.tokenizer.encode_text)

    def completion(shown: Demonstration) -> Completion:
        ids: list[int] = []
        spans = []
        for text, observation in shown.turns:
            action = act(text, False)
            spans.append((len(ids), len(ids) + len(action)))
            ids += [*action, *observe(observation or "")]
        return Completion(tuple(ids[: spans[-1][1]]), (), (), False, tuple(spans))

    problems, script = [prompt.problem for prompt in prompts], script_of(config.data)
    opening = OPENINGS.get(config.data.name)
    count = int(_OPENING_SHARE * config.tiny.steps) * config.tiny.batch
    first = islice(demonstrations(opening, problems, config.seed), count) if opening else ()
    for shown in chain(first, demonstrations(script, problems, config.seed)):
        yield TrainSample.imitating(by_text[shown.problem.text].ids, completion(shown))
