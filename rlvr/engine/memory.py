"""How a run divides its device's memory, settled before any weight is loaded.

Every choice is a power of two, so a little more or less free memory seldom changes it.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

from rlvr.config.training import RolloutConfig, TrainConfig
from rlvr.console import warn
from rlvr.engine.cache import CacheShape, token_bytes
from rlvr.engine.footprint import Footprint, batch_tokens
from rlvr.errors import UserError
from rlvr.hardware import check_memory, free_bytes

GIB = 2**30
LIBRARIES_BYTES = GIB // 2  # workspaces, loaded kernels, and gaps in the allocator's heap
SHARE = 0.8  # of what the weights and optimiser leave free, the most that a choice of ours takes
SMALLEST_CACHE_GIB, SMALLEST_MICRO_BATCH = 1 / 16, 256
# Below the first, matmuls or launches waste more than recomputation would cost. The second gains all there is.
MICRO_BATCH_RANGE = {"cpu": (1024, 4096), "cuda": (4096, 16_384)}
# A GPU takes as long to sample one row as this many. Beside that, recomputing them costs little and saves gigabytes.
FEW_ROLLOUTS = 16

Choice = TypeVar("Choice")
Needs = dict[str, int]  # bytes by purpose; the first is the one that no choice changes


@dataclass(frozen=True)
class Sizes:
    """These decide how sums are rounded, so a run stores them and a resume takes them up again."""

    cache_gib: float
    micro_batch_tokens: int
    recompute: bool


def choose_sizes(
    rollout: RolloutConfig,
    train: TrainConfig,
    footprint: Footprint,
    training: CacheShape,
    evaluation: CacheShape | None,
    stored: dict[str, Any] | None,
    alternatives: Callable[[], Mapping[str, Footprint]] = dict,
) -> Sizes:
    """`training` and `evaluation` would hold all their rollouts at once.

    A run that cannot fit is refused. The message names those `alternatives`, by their settings, that would fit.
    """
    device, free = footprint.device, free_bytes(footprint.device)
    cache, tokens, recompute = rollout.cache_gib, train.micro_batch_tokens, train.recompute

    def needs(sizes: Sizes) -> Needs:
        return training_needs(footprint, training, evaluation, sizes)

    before = None
    if stored:
        before = Sizes(
            cache or stored["cache_gib"],
            tokens or stored["micro_batch_tokens"],
            stored["recompute"] if recompute is None else recompute,
        )
        if sum(needs(before).values()) <= free:
            return before
    caches = [cache] if cache else _caches(footprint, [training, *([evaluation] if evaluation else [])])
    updates = [
        (tokens or size, again)
        for size, again in _updates(device, training, may_recompute=recompute is not False)
        if recompute in (None, again)
    ]
    choices = [Sizes(gib, *update) for gib in caches for update in updates]

    def fits(other: Footprint) -> bool:
        return any(sum(training_needs(other, training, evaluation, own).values()) <= free for own in choices)

    try:
        sizes = _first_that_fits(choices, needs, device, free)
    except UserError as error:
        if cures := [settings for settings, other in alternatives().items() if fits(other)]:
            raise UserError(f"{error} It would fit with {', or with '.join(cures)}.") from None
        raise
    if before:
        warn("The run's cache and micro-batch no longer fit in memory. With smaller ones, sums will round differently.")
    return sizes


def evaluation_capacity(rollout: RolloutConfig, footprint: Footprint, wanted: CacheShape) -> CacheShape:
    """Of `rlvr eval`, which holds the weights and no optimiser. Refuses what cannot fit."""

    def needs(cache_gib: float) -> Needs:
        shape = footprint.capacity(wanted, cache_gib)
        sampling = footprint.engine(shape) + footprint.sampling(shape)
        return {"weights": footprint.weights, "sampling": sampling, "libraries": LIBRARIES_BYTES}

    caches = [rollout.cache_gib] if rollout.cache_gib else _caches(footprint, [wanted])
    return footprint.capacity(wanted, _first_that_fits(caches, needs, footprint.device, free_bytes(footprint.device)))


def training_needs(footprint: Footprint, training: CacheShape, evaluation: CacheShape | None, sizes: Sizes) -> Needs:
    """What a run holds at its peak."""

    def held(wanted: CacheShape) -> CacheShape:
        return footprint.capacity(wanted, sizes.cache_gib)

    in_turn = {
        "sampling": footprint.sampling(held(training)),
        "the update": footprint.update(training, sizes.micro_batch_tokens, sizes.recompute),
        "evaluation": footprint.engine(held(evaluation)) + footprint.sampling(held(evaluation)) if evaluation else 0,
    }
    phase, peak = max(in_turn.items(), key=lambda each: each[1])
    return {
        "weights and optimiser": footprint.state,
        "the cache": footprint.engine(held(training)),
        phase: peak,
        "libraries": LIBRARIES_BYTES,
        **({"the KL term's reference": footprint.weights} if footprint.has_reference else {}),
    }


def _first_that_fits(
    choices: Sequence[Choice], needs: Callable[[Choice], Needs], device: torch.device, free: int
) -> Choice:
    """Failing that, the most frugal one, which may use all that is free."""
    for choice in choices:
        fixed, *others = needs(choice).values()
        if sum(others) <= SHARE * (free - fixed):
            return choice
    frugal = min(choices, key=lambda choice: sum(needs(choice).values()))
    check_memory(device, needs(frugal), free)
    return frugal


def _caches(footprint: Footprint, wanted: Sequence[CacheShape]) -> list[float]:
    """From a budget that holds all the rows worth having, down to one that holds a single rollout."""
    per_token = token_bytes(footprint.spec, footprint.dtype)
    most = max(footprint.capacity(each, math.inf).tokens for each in wanted)
    least = max(each.prompt_span + each.suffix_span for each in wanted)
    return _halving(*(max(tokens * per_token / GIB, SMALLEST_CACHE_GIB) for tokens in (most, least)))


def _updates(device: torch.device, training: CacheShape, may_recompute: bool) -> Iterator[tuple[int, bool]]:
    """Micro-batch sizes, and whether to recompute, best first."""
    efficient, largest = MICRO_BATCH_RANGE[device.type]
    if device.type == "cpu":  # past its first size, a batch only saves running a group's prompt twice
        largest = min(largest, max(efficient, batch_tokens(training, training.siblings)))
    sizes = [int(size) for size in _halving(largest, SMALLEST_MICRO_BATCH)]
    if not may_recompute:
        yield from ((size, False) for size in sizes)
        return
    if device.type == "cpu" or training.rows > FEW_ROLLOUTS:
        yield from ((size, False) for size in sizes if size >= efficient)
    yield from ((size, True) for size in sizes)


def _halving(most: float, least: float) -> list[float]:
    """Powers of two, from the first that is at least `most` down to the last that is at least `least`."""
    return [2.0**power for power in range(math.ceil(math.log2(most)), math.ceil(math.log2(least)) - 1, -1)]
