"""The engine for a transformers model. Its cache cannot take new rows, so requests are decoded in waves."""

import torch
from torch import Tensor

from rlvr.engine.cache import CacheShape, RowState
from rlvr.engine.requests import Request, Requests, SharedPrompt
from rlvr.engine.sampling import Sampler, Sampling
from rlvr.models.transformers import Past, TransformersDecoder, select_rows
from rlvr.types import Completion

WAVE_TOKENS = 8192  # a wave takes whole prompts up to this many tokens, padding included
_IDLE_SHARE = 0.25  # of the rows, at which those that have ended are cut out of the cache, which copies it


class WaveEngine(Requests):
    """From the same logits and keys it draws the same tokens as the native engine."""

    def __init__(self, decoder: TransformersDecoder, sampling: Sampling, siblings: int, capacity: CacheShape) -> None:
        super().__init__(siblings)
        self._decoder, self._rows, self._stop_ids = decoder, capacity.rows, sampling.stop_ids
        self._state = RowState(capacity.rows, capacity.suffix_span, decoder.device)
        self._sampler = Sampler(self._state, decoder.logit_mask, sampling)
        self._wave: list[Request | None] = []  # by row; None where a request has ended
        self._ids = self._mask = torch.empty(0)  # [rows, length] of all that the wave has read
        self._past: Past | None = None

    @torch.no_grad()
    def step(self) -> dict[int, Completion]:
        logits, state = self._decode() if self._live else self._prefill(), self._state
        rows = slice(len(self._wave))
        self._sampler.append_to_all(rows, logits)
        ended = {}
        for row, active in enumerate(state.active[rows].tolist()):
            if (request := self._wave[row]) and not active:
                ended[request.id] = self._pause(request, state.completion(row, int(state.length[row]), self._stop_ids))
                self._wave[row] = None
        self._live = [request for request in self._wave if request]
        if len(self._live) <= (1 - _IDLE_SHARE) * len(self._wave):
            self._keep([row for row, request in enumerate(self._wave) if request])
        return ended

    def _prefill(self) -> Tensor:
        """Each prompt is read once, and its row is then repeated for its siblings."""
        decoder, wave = self._decoder, self._next_wave()
        prompts = list(dict.fromkeys(request.prompt for request in wave))
        length = max(len(prompt.ids) for prompt in prompts)
        padded = [[-1] * (length - len(prompt.ids)) + list(prompt.ids) for prompt in prompts]
        ids = torch.tensor(padded, device=decoder.device)
        ids, mask = ids.clamp(min=0), (ids >= 0).long()
        logits, past = decoder.next_logits(ids, {} if decoder.shortcuts.caches else None, mask)

        rows = torch.tensor([prompts.index(request.prompt) for request in wave], device=decoder.device)
        select_rows(past, rows)
        self._wave, self._ids, self._mask, self._past = [*wave], ids[rows], mask[rows], past or None
        self._state.start(0, [len(request.prompt.ids) for request in wave], [request.key for request in wave])
        return logits[rows]

    def _decode(self) -> Tensor:
        newest = self._state.newest(slice(len(self._wave)))[:, None]
        self._ids = torch.cat([self._ids, newest], dim=1)
        self._mask = torch.cat([self._mask, torch.ones_like(newest)], dim=1)
        return self._decoder.next_logits(newest if self._past else self._ids, self._past, self._mask)[0]

    def _next_wave(self) -> list[Request]:
        """The first requests that fit. For a model that padding would disturb, those of the first one's length."""
        wave: list[Request] = []
        prompts, longest = set[SharedPrompt](), 0
        for request in self._waiting:
            length = len(request.prompt.ids)
            if wave and not self._decoder.shortcuts.pads and length != longest:
                continue
            if len(wave) == self._rows or (
                wave and len(prompts | {request.prompt}) * max(longest, length) > WAVE_TOKENS
            ):
                break
            wave.append(request)
            prompts, longest = prompts | {request.prompt}, max(longest, length)
        for request in wave:
            self._waiting.remove(request)
        return wave

    def _keep(self, rows: list[int]) -> None:
        self._wave = [self._wave[row] for row in rows]
        if not rows:
            self._past = None
            return
        for target, source in enumerate(rows):
            if source != target:
                self._state.move_row(source, target)
        index = torch.tensor(rows, device=self._decoder.device)
        self._ids, self._mask = self._ids[index], self._mask[index]
        select_rows(self._past or {}, index)
