"""What fits in memory, by the plan that sizes a run. No weight is loaded."""

from collections.abc import Mapping
from dataclasses import replace

import torch

from rlvr.config import Config
from rlvr.config.inputs import LoraConfig
from rlvr.config.training import OptimConfig
from rlvr.doctor.stand_in import QWEN3, qwen3
from rlvr.engine.cache import CacheShape, rollouts_held
from rlvr.engine.footprint import Footprint, NativeFootprint, TransformersFootprint, footprint_of
from rlvr.engine.memory import GIB, Sizes, choose_sizes, training_needs
from rlvr.errors import UserError
from rlvr.models.folder import ModelFolder
from rlvr.models.lora import new_lora
from rlvr.models.spec import TransformersSpec, decoder_spec, native_objection, transformers_spec
from rlvr.rollout import cache_shape
from rlvr.types import Problem, Prompt

PROMPT_TOKENS = 256
_GROUP = CacheShape(rows=8, prompts=1, prompt_span=PROMPT_TOKENS, suffix_span=512)

Needs = Mapping[str, int]  # bytes, by way of training


def least_needs(general: TransformersSpec, device: torch.device, dtype: torch.dtype) -> Needs:
    """For one group of 8 with responses of 512 tokens, with recomputation and micro-batches of 1,024 tokens."""
    plain = TransformersFootprint(replace(general, quantize=None), device, dtype)
    full: Footprint = plain
    if not native_objection(general.config):
        full = NativeFootprint(decoder_spec(general.config), device, dtype)
    adapter = new_lora(LoraConfig(rank=16), general.skeleton, seed=0).size
    ways = {
        "All weights": full,
        "optim.state=8bit": replace(full, optim=OptimConfig(state="8bit")),
        "lora.rank=16": replace(full, adapter=adapter),
        "and model.quantize=nf4": replace(plain, spec=replace(general, quantize="nf4"), adapter=adapter),
    }
    sizes = Sizes(cache_gib=2, micro_batch_tokens=1024, recompute=True)  # the cache holds the whole group
    return {way: sum(training_needs(footprint, _GROUP, None, sizes).values()) for way, footprint in ways.items()}


def qwen3_needs(device: torch.device, dtype: torch.dtype) -> dict[str, Needs]:
    return {size: least_needs(transformers_spec(qwen3(size), False, None), device, dtype) for size in QWEN3}


def largest(needs: Mapping[str, Needs], way: str, free: float) -> str | None:
    """Of models in rising order of size."""
    return next((size for size in reversed(list(needs)) if needs[size][way] <= free), None)


def planned_run(config: Config, folder: ModelFolder, device: torch.device, dtype: torch.dtype) -> str:
    """What `rlvr train` would choose for these settings, or why it would refuse them."""
    prompt = Prompt(Problem("", None, {}, "an assumed problem"), (0,) * PROMPT_TOKENS)
    step = cache_shape(config, [prompt], config.train.prompts_per_step, config.rollout.group_size)
    copied = bool(config.loss.kl and not folder.lora)
    footprint = footprint_of(folder, device, dtype, optim=config.optim, rollout=config.rollout, has_reference=copied)
    try:
        sizes = choose_sizes(config.rollout, config.train, footprint, step, None, None)
    except UserError as refusal:
        return f"does not fit. {refusal}"
    total = sum(training_needs(footprint, step, None, sizes).values())
    rows = rollouts_held(step, footprint.capacity(step, sizes.cache_gib))
    return (
        f"fits in {total / GIB:.1f} GiB. Its cache holds {rows} of a step's {step.rows} rollouts at their longest, "
        f"and it updates on {sizes.micro_batch_tokens:,} tokens at a time, "
        f"{'with' if sizes.recompute else 'without'} recomputation."
    )
