"""How a run divides its device's memory, settled before any weight is loaded."""

from dataclasses import dataclass
from typing import Any

import torch

from rlvr.config import Config
from rlvr.model.spec import DecoderSpec
from rlvr.sampler.state import Extent, plan_capacity, token_bytes
from rlvr.workflows.hardware import activation_bytes, check_memory, state_bytes

# On CUDA, enough for a whole group of the reference run. The CPU gains nothing from larger matmuls.
MICRO_BATCH_TOKENS = {"cpu": 1024, "cuda": 6144}


@dataclass(frozen=True)
class Sizes:
    """These decide how sums are rounded, so a run stores them and a resume takes them up again."""

    cache_gib: float
    micro_batch_tokens: int
    recompute: bool


def choose_sizes(
    config: Config,
    spec: DecoderSpec,
    device: torch.device,
    dtype: torch.dtype,
    training: Extent,
    evaluation: Extent | None,
    stored: dict[str, Any] | None,
) -> Sizes:
    """`training` and `evaluation` would hold all their rollouts at once. Refuses a run that cannot fit."""
    sizes = Sizes(
        config.rollout.cache_gib or 4.0,
        config.train.micro_batch_tokens or MICRO_BATCH_TOKENS[device.type],
        bool(config.train.recompute),
    )

    def cache(wanted: Extent) -> int:
        return capacity(wanted, spec, device, dtype, sizes.cache_gib).tokens * token_bytes(spec, dtype)

    batch = max(min(sizes.micro_batch_tokens, training.tokens), training.prompt_span + training.suffix_span)
    update, evaluating = activation_bytes(spec, dtype, batch), cache(evaluation) if evaluation else 0
    needs = {
        "weights and optimiser": state_bytes(spec, dtype, config.optim.master_weights),
        "the cache": cache(training),
        **({"the update": update} if update > evaluating else {"evaluation": evaluating}),  # never both
    }
    check_memory(device, needs)
    return sizes


def evaluation_cache_gib(
    config: Config, spec: DecoderSpec, device: torch.device, dtype: torch.dtype, wanted: Extent
) -> float:
    """The cache of `rlvr eval`, which holds the weights and no optimiser. Refuses what cannot fit."""
    return config.rollout.cache_gib or 4.0


def capacity(wanted: Extent, spec: DecoderSpec, device: torch.device, dtype: torch.dtype, cache_gib: float) -> Extent:
    return plan_capacity(wanted, token_bytes(spec, dtype), cache_gib, device)
