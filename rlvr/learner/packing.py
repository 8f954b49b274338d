"""Lays rollouts out as micro-batches in which a group shares one copy of its prompt."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from rlvr.algo.advantages import Advantage
from rlvr.kernels.reference.ragged import RaggedAttention
from rlvr.types import Completion

# Attention keeps a copy of the prompt's keys and values for each completion. This many positions count as a token.
COPIES_PER_TOKEN = 8


@dataclass(frozen=True)
class Segment:
    """One prompt with the completions to train on, and their advantages."""

    prompt_ids: tuple[int, ...]
    completions: tuple[Completion, ...]
    advantages: tuple[Advantage, ...]


def completion_cost(prompt_length: int, length: int) -> int:
    """How many of a micro-batch's tokens a completion takes, beside its group's prompt."""
    return length - 1 + math.ceil(prompt_length / COPIES_PER_TOKEN)


def micro_batches(segments: Sequence[Segment], max_tokens: int) -> Iterator[list[Segment]]:
    """Fill batches up to `max_tokens`. Only a group that exceeds it alone is split, repeating its prompt."""
    batch: list[Segment] = []
    used = 0
    for segment in segments:
        for part, tokens in _split(segment, max_tokens):
            if batch and used + tokens > max_tokens:
                yield batch
                batch, used = [], 0
            batch.append(part)
            used += tokens
    if batch:
        yield batch


def _split(segment: Segment, max_tokens: int) -> Iterator[tuple[Segment, int]]:
    def part(start: int, end: int) -> Segment:
        return Segment(segment.prompt_ids, segment.completions[start:end], segment.advantages[start:end])

    start, tokens = 0, len(segment.prompt_ids)
    for index, completion in enumerate(segment.completions):
        cost = completion_cost(len(segment.prompt_ids), len(completion.ids))
        if index > start and tokens + cost > max_tokens:
            yield part(start, index), tokens
            start, tokens = index, len(segment.prompt_ids)
        tokens += cost
    yield part(start, len(segment.completions)), tokens


class PackedBatch:
    """Segments end to end, each as its prompt and then every completion but for its last token."""

    def __init__(self, segments: Sequence[Segment], device: torch.device) -> None:
        tokens: list[int] = []
        positions: list[int] = []
        sources: list[int] = []
        targets: list[int] = []
        advantages: list[float] = []
        # Each prompt and each completion is a sequence to attention: how many queries and keys it has, and which keys.
        queries: list[int] = []
        keys: list[int] = []
        visible: list[int] = []

        def feed(ids: Sequence[int], after: range) -> range:
            own = range(len(tokens), len(tokens) + len(ids))
            if ids:
                tokens.extend(ids)
                positions.extend(range(len(after), len(after) + len(ids)))
                queries.append(len(ids))
                keys.append(len(after) + len(ids))
                visible.extend([*after, *own])
            return own

        for segment in segments:
            prompt = feed(segment.prompt_ids, after=range(0))
            for completion, advantage in zip(segment.completions, segment.advantages, strict=True):
                # The prompt's last position predicts the first token of all its completions.
                predicting = [prompt[-1], *feed(completion.ids[:-1], after=prompt)]
                for turn, (start, end) in enumerate(completion.actions):
                    sources += predicting[start:end]
                    targets += completion.ids[start:end]
                    advantages += [advantage[min(turn, len(advantage) - 1)]] * (end - start)

        def tensor(values: Sequence[float], dtype: torch.dtype = torch.long) -> Tensor:
            return torch.tensor(values, dtype=dtype, device=device)

        completions = [completion for each in segments for completion in each.completions]
        self.tokens, self.positions = tensor(tokens), tensor(positions)
        self.lengths = [each.sampled for each in completions]
        # One entry for each sampled token: where it is predicted, and what is known of it.
        self.sources, self.targets = tensor(sources), tensor(targets)
        self.advantages = tensor(advantages, torch.float32)
        self.sampler_logprobs = tensor([value for each in completions for value in each.logprobs], torch.float32)
        self._visible, self._attention = tensor(visible), RaggedAttention(queries, keys, device)

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        return self._attention(query, key.index_select(0, self._visible), value.index_select(0, self._visible))
