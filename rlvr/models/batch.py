"""Samples as the native decoder reads them: end to end, with no padding, and one copy of a prompt for its group."""

import math
from collections.abc import Sequence
from itertools import compress

import torch
from torch import Tensor

from rlvr.kernels.reference.ragged import RaggedAttention
from rlvr.types import TrainSample

# Attention keeps a copy of the prompt's keys and values for each completion. This many positions count as a token.
COPIES_PER_TOKEN = 8


def completion_cost(prompt_length: int, length: int) -> int:
    """How many of a micro-batch's tokens a completion takes, beside its group's prompt."""
    return length - 1 + math.ceil(prompt_length / COPIES_PER_TOKEN)


class PackedBatch:
    """Each group as its prompt, and then every completion but for its last token."""

    def __init__(self, groups: Sequence[Sequence[TrainSample]], device: torch.device) -> None:
        tokens: list[int] = []
        positions: list[int] = []
        sources: list[int] = []
        targets: list[int] = []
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

        for group in groups:
            prompt = feed(group[0].prompt_ids, after=range(0))
            for sample in group:
                # The prompt's last position predicts the first token of all its completions.
                sources += compress([prompt[-1], *feed(sample.ids[:-1], after=prompt)], sample.loss_mask)
                targets += compress(sample.ids, sample.loss_mask)

        def tensor(values: list[int]) -> Tensor:
            return torch.tensor(values, dtype=torch.long, device=device)

        self.tokens, self.positions = tensor(tokens), tensor(positions)
        self.sources, self.targets = tensor(sources), tensor(targets)  # for each trained token: where it is predicted
        self._visible, self._attention = tensor(visible), RaggedAttention(queries, keys, device)

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        return self._attention(query, key.index_select(0, self._visible), value.index_select(0, self._visible))
