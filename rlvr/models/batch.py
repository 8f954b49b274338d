"""Samples as the native decoder reads them: end to end, with no padding, and one copy of a prompt for its group."""

from array import array
from collections.abc import Sequence
from itertools import chain, compress

import torch
from torch import Tensor

from rlvr.kernels.reference.layer import REFERENCE_LAYER, LayerKernels
from rlvr.types import TrainSample


class PackedBatch:
    """Each group as its prompt, and then every completion but for its last token."""

    def __init__(
        self, groups: Sequence[Sequence[TrainSample]], device: torch.device, kernels: LayerKernels = REFERENCE_LAYER
    ) -> None:
        tokens: list[int] = []
        positions: list[int] = []
        sources: list[int] = []
        targets: list[int] = []

        def feed(ids: Sequence[int], first_position: int) -> range:
            tokens.extend(ids)
            positions.extend(range(first_position, first_position + len(ids)))
            return range(len(tokens) - len(ids), len(tokens))

        for group in groups:
            prompt = feed(group[0].prompt_ids, 0)
            for sample in group:
                # The prompt's last position predicts the first token of all its completions.
                sources += compress([prompt[-1], *feed(sample.ids[:-1], len(prompt))], sample.loss_mask)
                targets += compress(sample.ids, sample.loss_mask)

        lengths = [[len(group[0].prompt_ids), *(len(sample.ids[:-1]) for sample in group)] for group in groups]
        self._attention = kernels.attention(lengths, device)
        # In one copy, since the host waits for the device at each. torch reads an array faster than a list.
        parts = tokens, positions, sources, targets
        joined = torch.frombuffer(array("q", chain(*parts)), dtype=torch.long).to(device)
        # For each trained token, `sources` says where it is predicted.
        self.tokens, self.positions, self.sources, self.targets = joined.split([len(part) for part in parts])

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        return self._attention(query, key, value)
