"""Divides a step's samples: into minibatches for the optimiser, shares for the ranks, and micro-batches that fit."""

import random
from bisect import bisect_left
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
        [[groups[group][member] for _, member in members] for group, members in groupby(sorted(share), itemgetter(0))]
        for share in minibatches(places, count)
    ]


def rank_shares(groups: Sequence[Siblings], ranks: int, costs: Callable[[Siblings], list[int]]) -> list[list[Siblings]]:
    """In order, and cut so that the busiest rank has the fewest tokens. A group that is cut runs its prompt twice."""
    priced = [(group, len(group[0].prompt_ids), costs(group)) for group in groups]

    def filled(most: int) -> list[list[Siblings]]:
        shares: list[list[Siblings]] = [[]]
        used = 0
        for group, prompt, costs in priced:
            start, used = 0, used + prompt
            for index, cost in enumerate(costs):
                if used + cost > most:
                    shares[-1] += [group[start:index]] if index else []
                    shares.append([])
                    start, used = index, prompt
                used += cost
            shares[-1].append(group[start:])
        return shares

    least = max((prompt + max(costs) for _, prompt, costs in priced), default=0)
    limits = range(least, sum(prompt + sum(costs) for _, prompt, costs in priced) + 1)
    shares = filled(limits[bisect_left(limits, True, key=lambda most: len(filled(most)) <= ranks)])
    return shares + [[] for _ in range(ranks - len(shares))]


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
