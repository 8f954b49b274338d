"""Lays rollouts out as micro-batches in which a group shares one copy of its prompt."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.bias import causal_lower_right

from rlvr.types import Completion


@dataclass(frozen=True)
class Segment:
    """One prompt with the completions to train on, and their advantages."""

    prompt_ids: tuple[int, ...]
    completions: tuple[Completion, ...]
    advantages: tuple[float, ...]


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
        if index > start and tokens + len(completion.ids) - 1 > max_tokens:
            yield part(start, index), tokens
            start, tokens = index, len(segment.prompt_ids)
        tokens += len(completion.ids) - 1
    yield part(start, len(segment.completions)), tokens


class PackedBatch:
    """Segments end to end, each as its prompt and then every completion but for its last token."""

    def __init__(self, segments: Sequence[Segment], device: torch.device) -> None:
        tokens: list[int] = []
        positions: list[int] = []
        sources: list[int] = []
        for segment in segments:
            prompt_length = len(segment.prompt_ids)
            tokens += segment.prompt_ids
            positions += range(prompt_length)
            prompt_end = len(tokens) - 1  # predicts the first token of all its completions
            for completion in segment.completions:
                fed = completion.ids[:-1]
                sources += [prompt_end, *range(len(tokens), len(tokens) + len(fed))]
                tokens += fed
                positions += range(prompt_length, prompt_length + len(fed))

        def tensor(values: Sequence[float], dtype: torch.dtype = torch.long) -> Tensor:
            return torch.tensor(values, dtype=dtype, device=device)

        pairs = [pair for each in segments for pair in zip(each.completions, each.advantages, strict=True)]
        self.tokens, self.positions = tensor(tokens), tensor(positions)
        # One entry for each sampled token: where it is predicted, and what is known of it.
        self.sources = tensor(sources)
        self.targets = tensor([token for completion, _ in pairs for token in completion.ids])
        self.advantages = tensor([value for completion, value in pairs for _ in completion.ids], torch.float32)
        self.sampler_logprobs = tensor([x for completion, _ in pairs for x in completion.logprobs], torch.float32)
        self._attentions = [_SharedPromptAttention(segment, device) for segment in segments]

    def attend(self, layer: int, *qkv: Tensor) -> Tensor:
        sizes = [attention.tokens for attention in self._attentions]
        parts = zip(self._attentions, *(x.split(sizes) for x in qkv), strict=True)
        return torch.cat([output for attention, *own in parts for output in attention(*own)])


class _SharedPromptAttention:
    """Attention within one segment. Its completions are padded into a batch here, and nowhere else."""

    def __init__(self, segment: Segment, device: torch.device) -> None:
        lengths = [len(completion.ids) - 1 for completion in segment.completions if len(completion.ids) > 1]
        self._sizes = [len(segment.prompt_ids), sum(lengths)]
        self.tokens = sum(self._sizes)
        self._shape = (len(lengths), max(lengths, default=0))
        offsets = torch.arange(self._shape[1])
        real = offsets < torch.tensor(lengths, dtype=torch.long)[:, None]
        starts = torch.tensor([0, *accumulate(lengths)][:-1], dtype=torch.long)
        # Padding follows the real tokens, so causality hides it from them; what it holds is irrelevant.
        self._pad = ((starts[:, None] + offsets) * real).flatten().to(device)
        self._unpad = real.flatten().nonzero()[:, 0].to(device)

    def __call__(self, *qkv: Tensor) -> list[Tensor]:
        """Outputs [tokens, heads, dim] of the prompt and, if any were fed, of the completions."""
        prompts, completions = zip(*(x.split(self._sizes) for x in qkv), strict=True)
        shared_query, shared_key, shared_value = (x.transpose(0, 1)[None] for x in prompts)
        prompt = F.scaled_dot_product_attention(shared_query, shared_key, shared_value, is_causal=True, enable_gqa=True)
        outputs = [prompt[0].transpose(0, 1)]
        if self._sizes[1]:
            query, key, value = (
                x.index_select(0, self._pad).unflatten(0, self._shape).transpose(1, 2) for x in completions
            )
            key = torch.cat([shared_key.expand(len(key), -1, -1, -1), key], dim=2)
            value = torch.cat([shared_value.expand(len(value), -1, -1, -1), value], dim=2)
            # `is_causal` would align the first query with the first key, the start of the prompt.
            mask = causal_lower_right(query.shape[2], key.shape[2])
            mixed = F.scaled_dot_product_attention(query, key, value, attn_mask=mask, enable_gqa=True)
            outputs.append(mixed.transpose(1, 2).flatten(0, 1).index_select(0, self._unpad))
        return outputs
