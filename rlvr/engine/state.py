"""Everything that a pass reads or writes on the device. It is allocated once, so a captured graph stays valid."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from rlvr.engine.cache import Capacity
from rlvr.engine.drafts import SOURCES
from rlvr.engine.requests import Request
from rlvr.models.spec import DecoderSpec

IDLE = 0  # the slot of no request, which fills a graph's spare rows

Written = tuple[list[int], list[float], list[float]]  # ids, log-probabilities and entropies


def slot_count(rows: int) -> int:
    """Twice the rows, so that the text of a row that has ended stays a while for its siblings' drafts."""
    return 2 * rows + 1


class DecodeState:
    """A live request has a slot, which indexes all that is kept of it here. No slot or block ever moves."""

    def __init__(
        self, spec: DecoderSpec, capacity: Capacity, width: int, device: torch.device, dtype: torch.dtype
    ) -> None:
        """`width` is the most tokens that a pass draws for a row."""
        slots, self.block_size = slot_count(capacity.rows), capacity.block_size

        def zeros(*shape: int, dtype: torch.dtype = torch.long) -> Tensor:
            return torch.zeros(shape, dtype=dtype, device=device)

        entries = (capacity.blocks + 1) * capacity.block_size
        self.cache = torch.empty(spec.layers, 2, entries, spec.kv_heads, spec.head_dim, dtype=dtype, device=device)
        self._table = np.zeros((slots, -(-capacity.span // capacity.block_size)), np.int64)  # the host's copy
        self.table = zeros(*self._table.shape)  # each slot's blocks
        self.live = zeros(capacity.rows)  # the slot of each row of a pass
        self.sources = zeros(capacity.rows, SOURCES)  # the slots that each row's drafts come from
        self.guesses = zeros(2)  # how many were judged, and how many of those were right

        self.length, self.limit, self.key, self.draws = zeros(4, slots)  # a row is active while length < limit
        self.length += 1  # even an idle row has a newest token
        self.text = zeros(slots, capacity.span + width)  # past a row's length, a pass leaves what it likes
        self.scores = zeros(2, *self.text.shape, dtype=torch.promote_types(dtype, torch.float32))

    def start(self, requests: Sequence[Request], limits: Sequence[int]) -> None:
        """Put requests into their slots."""
        slots = self._tensor([request.slot for request in requests])
        texts = np.zeros((len(requests), max(len(request.ids) for request in requests)), np.int64)
        for text, request in zip(texts, requests, strict=True):
            text[: len(request.ids)] = request.ids
        self.text[slots, : texts.shape[1]] = self._tensor(texts)
        numbers = [(len(request.ids), request.key, request.draws) for request in requests]
        self.length[slots], self.key[slots], self.draws[slots] = self._tensor(numbers).T
        self.limit[slots] = self._tensor(limits)

    def set_rows(self, sources: Sequence[Sequence[int]]) -> None:
        """The slots that each row looks in, of which the first is its own."""
        padded = [[*slots, *[IDLE] * (SOURCES - len(slots))] for slots in sources]
        self.sources.copy_(self._tensor(padded + [[IDLE] * SOURCES] * (len(self.live) - len(sources))))
        self.live.copy_(self.sources[:, 0])

    def set_blocks(self, requests: Sequence[Request], copies: Sequence[tuple[int, int]]) -> None:
        for request in requests:
            self._table[request.slot, : len(request.blocks)] = request.blocks
        self.table.copy_(torch.from_numpy(self._table))
        blocks = self.cache.unflatten(2, (-1, self.block_size))
        for source, target in copies:
            blocks[:, :, target] = blocks[:, :, source]

    def collect(self, requests: Sequence[Request], most: int) -> list[Written]:
        """The up to `most` tokens that each live request has drawn since it was last asked. The host waits here."""
        slots, known = self.live[: len(requests)], [len(request.ids) for request in requests]
        at = (self._tensor(known)[:, None] + torch.arange(most, device=slots.device)).clamp(max=self.text.shape[1] - 1)
        ids, (logprobs, entropies) = self.text[slots[:, None], at].tolist(), self.scores[:, slots[:, None], at].tolist()
        counts = [length - before for length, before in zip(self.length[slots].tolist(), known, strict=True)]
        for request, draws in zip(requests, self.draws[slots].tolist(), strict=True):
            request.draws = draws
        return [(ids[row][:count], logprobs[row][:count], entropies[row][:count]) for row, count in enumerate(counts)]

    def _tensor(self, values: object) -> Tensor:
        return torch.as_tensor(values, dtype=torch.long, device=self.live.device)
