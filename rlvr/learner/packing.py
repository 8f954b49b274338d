"""Divides a step's samples: into minibatches for the optimiser, and those into micro-batches that fit in memory."""

import random
from collections.abc import Callable, Iterator, Sequence
from itertools import groupby
from operator import itemgetter
from typing import TypeVar

from rlvr.types import TrainSample

T = TypeVar("T")
Siblings = Sequence[TrainSample]  # of one prompt, which is run once for them all


def minibatches(groups: Sequence[T], count: int) -> list[Sequence[T]]:
    """In order, and as even as whole groups allow."""
    return [groups[len(groups) * index // count : len(groups) * (index + 1) // count] for index in range(count)]


def shuffled_minibatches(groups: Sequence[Siblings], count: int) -> list[Sequence[Siblings]]:
    """Equal shares of the shuffled rollouts. Siblings that land in one minibatch still share their prompt."""
    places = [(group, member) for group, siblings in enumerate(groups) for member in range(len(siblings))]
    # Seeded by the samples, so that every rank and every resume shuffles alike.
    draw = random.Random(repr([(sample.prompt_ids, sample.ids) for siblings in groups for sample in siblings]))
    places.sort(key=lambda _: draw.random())
    return [
        [[groups[group][member] for _, member in own] for group, own in groupby(sorted(share), itemgetter(0))]
        for share in minibatches(places, count)
    ]


def micro_batches(
    groups: Sequence[Siblings], max_tokens: int, costs: Callable[[Siblings], list[int]]
) -> Iterator[list[Siblings]]:
    """Fill batches up to `max_tokens`. Only a group that exceeds it alone is split, repeating its prompt."""
    batch: list[Siblings] = []
    used = 0
    for group in groups:
        for part, tokens in _split(group, max_tokens, costs(group)):
            if batch and used + tokens > max_tokens:
                yield batch
                batch, used = [], 0
            batch.append(part)
            used += tokens
    if batch:
        yield batch


def _split(group: Siblings, max_tokens: int, costs: list[int]) -> Iterator[tuple[Siblings, int]]:
    prompt = len(group[0].prompt_ids)
    start, tokens = 0, prompt
    for index, cost in enumerate(costs):
        if index > start and tokens + cost > max_tokens:
            yield group[start:index], tokens
            start, tokens = index, prompt
        tokens += cost
    yield group[start:], tokens
