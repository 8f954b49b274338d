"""How a run divides its device's memory, settled before any weight is loaded.

Sizes are chosen in coarse steps, so a little more or less free memory seldom changes them.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby, product
from typing import Any, TypeVar

import torch

from rlvr.config.training import RolloutConfig, TrainConfig
from rlvr.console import warn
from rlvr.engine.cache import CacheShape, Capacity, token_bytes
from rlvr.engine.footprint import Footprint, batch_tokens
from rlvr.errors import UserError
from rlvr.hardware import check_memory, free_bytes

GIB = 2**30
LIBRARIES_BYTES = GIB // 2  # workspaces, loaded kernels, and gaps in the allocator's heap
SHARE = 0.8  # of what the weights and optimiser leave free, the most that a choice of ours takes
POOL_SHARE = 0.97  # on a GPU, of sampling that has the memory to itself: nearly all of it is one block of known size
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
    lend: bool = False  # whether the pool and the gradients take turns in the same memory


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
            stored.get("lend", False),
        )
        if sum(needs(before).values()) <= free:
            return before
    shapes = [training, *([evaluation] if evaluation else [])]
    caches = [cache] if cache else _caches(footprint, shapes)
    for shape in shapes:  # a prompt that the pool cannot hold is refused here
        footprint.capacity(shape, caches[0])
    updates = [
        (tokens or size, again)
        for size, again in _updates(device, training, may_recompute=recompute is not False)
        if recompute in (None, again)
    ]
    # Lending costs a new capture of the graphs at every step, which is less than a cramped update or fewer rows cost.
    efficient = MICRO_BATCH_RANGE[device.type][0]
    roomy = [(size, again) for size, again in updates if size >= efficient and again == updates[0][1]]
    ways = [*((*update, False) for update in roomy or updates[:1]), *((*update, True) for update in updates)]
    # Evaluation, which may want a larger pool than training, gets what is left without making a step slower.
    by_training = groupby(caches, key=lambda gib: footprint.capacity(training, gib))
    choices = [Sizes(gib, *way) for _, alike in by_training for way, gib in product(ways, alike)]

    def comfortable(sizes: Sizes) -> bool:
        sampling, update = _phases(footprint, training, evaluation, sizes)
        return _within(sampling, free, _pool_share(device) if sizes.lend else SHARE) and _within(update, free, SHARE)

    def fits(other: Footprint) -> bool:
        return any(sum(training_needs(other, training, evaluation, choice).values()) <= free for choice in choices)

    try:
        sizes = _first_that_fits(choices, comfortable, needs, device, free)
    except UserError as error:
        longest = max(shapes, key=lambda shape: shape.prompt_span)
        message = f"{error} The longest prompt has {longest.prompt_span} tokens: {longest.origin}."
        if cures := [settings for settings, other in alternatives().items() if fits(other)]:
            message += f" It would fit with {', or with '.join(cures)}."
        raise UserError(message) from None
    if before:
        warn("The run's cache and micro-batch no longer fit in memory. With smaller ones, sums will round differently.")
    return sizes


def evaluation_capacity(rollout: RolloutConfig, footprint: Footprint, wanted: CacheShape) -> Capacity:
    """Of `rlvr eval`, which holds the weights and no optimiser. Refuses what cannot fit."""
    device, free = footprint.device, free_bytes(footprint.device)

    def needs(cache_gib: float) -> Needs:
        sampling = _sampling(footprint, wanted, cache_gib)
        return {"weights": footprint.weights, "sampling": sampling, "libraries": LIBRARIES_BYTES}

    caches = [rollout.cache_gib] if rollout.cache_gib else _caches(footprint, [wanted])
    chosen = _first_that_fits(caches, lambda gib: _within(needs(gib), free, SHARE), needs, device, free)
    return footprint.capacity(wanted, chosen)


def training_needs(footprint: Footprint, training: CacheShape, evaluation: CacheShape | None, sizes: Sizes) -> Needs:
    """What a run holds at its peak."""
    return max(_phases(footprint, training, evaluation, sizes), key=lambda needs: sum(needs.values()))


def _phases(
    footprint: Footprint, training: CacheShape, evaluation: CacheShape | None, sizes: Sizes
) -> tuple[Needs, Needs]:
    """What a run holds while it samples, and while it updates. Training and evaluation never have a pool at once."""
    always = {
        "libraries": LIBRARIES_BYTES,
        **({"the KL term's reference": footprint.weights} if footprint.has_reference else {}),
    }
    sampling = max(_sampling(footprint, shape, sizes.cache_gib) for shape in (training, evaluation) if shape)
    update = {"the update": footprint.update(training, sizes.micro_batch_tokens, sizes.recompute)}
    if not sizes.lend:
        update["the cache"] = footprint.engine(footprint.capacity(training, sizes.cache_gib))
    return (
        {"weights and optimiser": footprint.state - sizes.lend * footprint.gradients, "sampling": sampling, **always},
        {"weights and optimiser": footprint.state, **update, **always},
    )


def _sampling(footprint: Footprint, wanted: CacheShape, cache_gib: float) -> int:
    capacity = footprint.capacity(wanted, cache_gib)
    return footprint.engine(capacity) + footprint.sampling(wanted, capacity)


def _pool_share(device: torch.device) -> float:
    return POOL_SHARE if device.type == "cuda" else SHARE


def _within(needs: Needs, free: int, share: float) -> bool:
    fixed, *others = needs.values()
    return sum(others) <= share * (free - fixed)


def _first_that_fits(
    choices: Sequence[Choice],
    comfortable: Callable[[Choice], bool],
    needs: Callable[[Choice], Needs],
    device: torch.device,
    free: int,
) -> Choice:
    """Failing that, the most frugal one, which may use all that is free."""
    for choice in filter(comfortable, choices):
        return choice
    frugal = min(choices, key=lambda choice: sum(needs(choice).values()))
    check_memory(device, needs(frugal), free)
    return frugal


def _caches(footprint: Footprint, wanted: Sequence[CacheShape]) -> list[float]:
    """From a budget that holds all the rows worth having, down to one that holds a single rollout."""
    per_token = token_bytes(footprint.spec, footprint.dtype)
    most = max(footprint.capacity(shape, math.inf).tokens for shape in wanted)
    least = max(shape.span for shape in wanted)
    most_gib, least_gib = (max(tokens * per_token / GIB, SMALLEST_CACHE_GIB) for tokens in (most, least))
    first, *lower = _halving(max(most_gib, least_gib), least_gib / 2)
    between = (power * sixteenths / 16 for power in lower for sixteenths in range(31, 15, -1))
    return [first, *(gib for gib in between if least_gib <= gib < most_gib)]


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
