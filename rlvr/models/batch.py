"""Samples as the native decoder reads them: end to end, with no padding, and one copy of what a group shares."""

from array import array
from collections.abc import Sequence
from itertools import chain, compress, takewhile

import torch
from torch import Tensor

from rlvr.kernels.reference.layer import REFERENCE_LAYER, LayerKernels
from rlvr.types import TrainSample


class PackedBatch:
    """Each group as the start that its samples have in common, and then each different ending but for its last token.

    Siblings often begin alike, and with short answers many are the same throughout.
    """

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

        lengths = []
        for group in groups:
            prompt, reads = group[0].prompt_ids, [sample.ids[:-1] for sample in group]
            common = sum(
                1 for _ in takewhile(lambda pair: pair[0] == pair[1], zip(min(reads), max(reads), strict=False))
            )
            start = feed(prompt + reads[0][:common], 0)
            endings = {read: feed(read[common:], len(start)) for read in dict.fromkeys(reads)}
            lengths.append([len(start), *map(len, endings.values())])
            for sample, read in zip(group, reads, strict=True):
                # The prompt's last position predicts the first token of all its completions.
                sources += compress(chain(start[len(prompt) - 1 :], endings[read]), sample.loss_mask)
                targets += compress(sample.ids, sample.loss_mask)

        self._attention = kernels.attention(lengths, device)
        pairs, places = (_as_tensor(sources) << 32 | _as_tensor(targets)).unique(return_inverse=True)
        # In one copy, since the host waits for the device at each.
        parts = _as_tensor(tokens), _as_tensor(positions), pairs >> 32, pairs & (2**32 - 1), places
        joined = torch.cat(parts).to(device).split([len(part) for part in parts])
        # A target is predicted at its source. `places` says which of these pairs each trained token is.
        self.tokens, self.positions, self.sources, self.targets, self.places = joined

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        return self._attention(query, key, value)


def _as_tensor(numbers: list[int]) -> Tensor:
    """torch reads an array faster than a list."""
    return torch.frombuffer(array("q", numbers), dtype=torch.long) if numbers else torch.empty(0, dtype=torch.long)
