"""The engine for a transformers model. Its cache cannot take new rows, so requests are decoded in waves."""

from collections.abc import Callable

import torch
from torch import Tensor

from rlvr.engine.cache import Capacity
from rlvr.engine.requests import Request, Requests
from rlvr.engine.sampling import Sampling
from rlvr.kernels.reference.draw import draw
from rlvr.models.transformers import Past, TransformersDecoder, select_rows
from rlvr.types import Completion

WAVE_TOKENS = 8192  # a wave takes whole prompts up to this many tokens, padding included
_IDLE_SHARE = 0.25  # of the rows, at which those that have ended are cut out of the cache, which copies it


class WaveEngine(Requests):
    """From the same logits and keys it draws the same tokens as the native engine. It takes no drafts."""

    def __init__(self, decoder: TransformersDecoder, sampling: Sampling, capacity: Capacity) -> None:
        super().__init__(sampling)
        self._decoder, self._rows = decoder, capacity.rows
        self._wave: list[Request | None] = []  # by row; None where a request has ended
        self._ids = self._mask = torch.empty(0)  # [rows, length] of all that the wave has read
        self._past: Past | None = None

    @torch.no_grad()
    def step(self, meanwhile: Callable[[], None] = lambda: None) -> dict[int, Completion]:
        logits, ended = self._decode() if self._live else self._prefill(), {}
        self.work["decode_passes"] += 1
        meanwhile()
        # Where top-p rejects a draw, the row draws again from the same logits.
        drawing = {row: request for row, request in enumerate(self._wave) if request}
        while drawing:
            streams = [(request.key, request.draws) for request in drawing.values()]
            keys, counters = torch.tensor(streams, device=logits.device).T
            drawn = draw(logits[list(drawing)], self._decoder.logit_mask, self._sampling, keys, counters)
            for row, token, accepted, logprob, entropy in zip(list(drawing), *map(Tensor.tolist, drawn), strict=True):
                drawing[row].draws += 1
                if accepted:
                    request = drawing.pop(row)
                    if completion := self._append(request, [token], [logprob], [entropy]):
                        ended[request.id], self._wave[row] = completion, None
        self._live = [request for request in self._wave if request]
        if len(self._live) <= (1 - _IDLE_SHARE) * len(self._wave):
            self._keep([row for row, request in enumerate(self._wave) if request])
        return ended

    def _prefill(self) -> Tensor:
        """Each prompt is read once, and its row is then repeated for its siblings."""
        decoder, wave = self._decoder, self._next_wave()
        texts = [tuple(request.ids) for request in wave]
        prompts = {text: index for index, text in enumerate(dict.fromkeys(texts))}
        length = max(map(len, prompts))
        padded = [[-1] * (length - len(prompt)) + list(prompt) for prompt in prompts]
        self.work["prefill_tokens"] += sum(map(len, prompts))
        ids = torch.tensor(padded, device=decoder.device)
        ids, mask = ids.clamp(min=0), (ids >= 0).long()
        logits, past = decoder.next_logits(ids, {} if decoder.shortcuts.caches else None, mask)

        rows = torch.tensor([prompts[text] for text in texts], device=decoder.device)
        select_rows(past, rows)
        self._wave, self._ids, self._mask, self._past = [*wave], ids[rows], mask[rows], past or None
        return logits[rows]

    def _decode(self) -> Tensor:
        newest = self._ids.new_tensor([[request.ids[-1] if request else 0] for request in self._wave])
        self._ids = torch.cat([self._ids, newest], dim=1)
        self._mask = torch.cat([self._mask, torch.ones_like(newest)], dim=1)
        return self._decoder.next_logits(newest if self._past else self._ids, self._past, self._mask)[0]

    def _next_wave(self) -> list[Request]:
        """The first requests that fit. For a model that padding would disturb, those of the first one's length."""
        wave: list[Request] = []
        prompts, longest = set[tuple[int, ...]](), 0
        for request in self._waiting:
            length = len(request.ids)
            if wave and not self._decoder.shortcuts.pads and length != longest:
                continue
            prompts.add(tuple(request.ids))
            if len(wave) == self._rows or (wave and len(prompts) * max(longest, length) > WAVE_TOKENS):
                break
            wave.append(request)
            longest = max(longest, length)
        for request in wave:
            self._waiting.remove(request)
        return wave

    def _keep(self, rows: list[int]) -> None:
        self._wave = [self._wave[row] for row in rows]
        if not rows:
            self._past = None
            return
        index = torch.tensor(rows, device=self._decoder.device)
        self._ids, self._mask = self._ids[index], self._mask[index]
        select_rows(self._past or {}, index)
