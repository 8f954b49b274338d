"""Times sampling and the update as a run does them, on a stand-in with random weights."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TypeVar

import torch

from rlvr.config import Config
from rlvr.config.inputs import DataConfig, LoraConfig, ModelConfig, PromptConfig
from rlvr.config.rewards import RewardConfig
from rlvr.config.training import RolloutConfig, TrainConfig
from rlvr.distributed import Ranks
from rlvr.doctor.limits import Floor, Limits, clock
from rlvr.doctor.stand_in import sized_like, write_random
from rlvr.engine.footprint import footprint_of
from rlvr.hardware import free_bytes
from rlvr.models.folder import ModelFolder
from rlvr.models.spec import decoder_spec
from rlvr.plan import plan_run
from rlvr.runs.folder import RunFolder
from rlvr.runtime import open_runtime
from rlvr.types import OBJECT, Objects, TrainSample

_GROUP_SIZE = 8
_WORK = {"cpu": (8, 32, 16), "cuda": (32, 128, 128)}  # groups, and the tokens of a prompt and of a response
# The stand-in has at most so many parameters, and as many as the device's rate gets through in so many seconds.
_PARAMETERS, _SECONDS = 8e8, 5e-4

T = TypeVar("T")


@dataclass(frozen=True)
class Timed:
    work: str
    tokens: int
    seconds: float
    floor: float
    logprob_gap: float | None = None  # of the update, between sampler and trainer


def affordable_layers(folder: ModelFolder, limits: Limits, device: torch.device, dtype: torch.dtype) -> int:
    """How many of the model's layers fit in half of the free memory, and are timed in seconds if any are."""
    footprint, layers = footprint_of(folder, device, dtype), folder.spec.layers
    held = max(footprint.state, 6 * footprint.parameters)  # the stand-in is made in float32, and saved in 16 bits
    quick = layers * min(_PARAMETERS, _SECONDS * limits.flops) / footprint.parameters
    return int(min(layers, max(1, quick), layers * free_bytes(device) / 2 / held))


def time_work(
    config: Config, folder: ModelFolder, layers: int, limits: Limits, device: torch.device, scratch: Path
) -> Iterator[Timed]:
    """The vocabulary is cut in the same proportion as the layers, so that the head keeps its share of the work."""
    spec, (groups, prompt_tokens, new_tokens) = folder.spec, _WORK[device.type]
    vocab = spec.vocab if layers == spec.layers else 128 * -(-spec.vocab * layers // spec.layers // 128)
    stand_in = sized_like(replace(spec, layers=layers, vocab=vocab))
    write_random(scratch / "model", stand_in, device)
    rows = [{"problem": " ".join(map(str, ids))} for ids in torch.randint(vocab, (groups, prompt_tokens)).tolist()]
    objects = Objects(data={OBJECT + "rows": rows}, code={OBJECT + "reward": _no_reward})
    settings = _settings(config, folder, scratch / "model", groups, new_tokens)
    plan = plan_run("train", settings, objects, RunFolder(scratch / "run"), Ranks())
    floor = Floor(limits, decoder_spec(stand_in), plan.dtype, _GROUP_SIZE, new_tokens)

    with open_runtime(plan) as runtime:
        for count in (1, groups):
            seconds, (sampled, _) = _best(device, partial(runtime.rollouts.roll_out, plan.data.train[:count], (0,)))
            rollouts, least = count * _GROUP_SIZE, floor.sampling([prompt_tokens] * count)
            yield Timed(f"Sampling {rollouts} rows", rollouts * new_tokens, seconds, least)
        samples = [TrainSample.of_group(group, [(1.0,)] * _GROUP_SIZE, False) for group in sampled[: groups // 4]]
        runtime.lend_pool()
        seconds, update = _best(device, partial(runtime.learner.step, samples, 0.0))  # at this rate no weight moves
        least = floor.update([prompt_tokens] * len(samples), frozen=bool(folder.lora))
        name = f"Updating on {len(samples) * _GROUP_SIZE} rollouts"
        gap = math.nan if update.logprob_gap is None else update.logprob_gap
        yield Timed(name, update.trained_tokens, seconds, least, gap)


def _settings(config: Config, folder: ModelFolder, model: Path, groups: int, new_tokens: int) -> Config:
    """Of the user's settings, those that choose the code that runs."""
    rollout = config.rollout
    return Config(
        device=config.device,
        deterministic=config.deterministic,
        model=ModelConfig(
            name=str(model),
            revision=None,
            dtype=config.model.dtype,
            backend="transformers" if folder.objection else "native",
            quantize="nf4" if folder.general.quantize else None,
        ),
        lora=LoraConfig(rank=folder.lora.rank if folder.lora else None),
        data=DataConfig(path=OBJECT + "rows"),
        prompt=PromptConfig("{problem}", chat=False),
        reward=RewardConfig(function=OBJECT + "reward"),
        rollout=RolloutConfig(
            group_size=_GROUP_SIZE,
            temperature=rollout.temperature,
            top_p=rollout.top_p,
            top_k=rollout.top_k,
            max_new_tokens=new_tokens,
            speculate=0,
            cuda_graphs=rollout.cuda_graphs,
            kernels=rollout.kernels,
        ),
        train=TrainConfig(prompts_per_step=groups, recompute=config.train.recompute),
        optim=config.optim,
    )


def _no_reward(response: str, task: object) -> float:
    return 0.0


def _best(device: torch.device, work: Callable[[], T]) -> tuple[float, T]:
    """The first try also allocates, compiles and captures."""
    seconds = []
    for _ in range(2 if device.type == "cpu" else 3):
        began, result = clock(device), work()
        seconds.append(clock(device) - began)
    return min(seconds), result
