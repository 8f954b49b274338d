"""The native engine's scheduler: which requests hold the cache's rows, and when they give them up."""

from collections.abc import Sequence

import torch

from rlvr.engine.cache import CacheShape, DecodeState
from rlvr.engine.graphs import Capture, DecodeGraphs
from rlvr.engine.requests import Request, Requests, SharedPrompt
from rlvr.engine.runner import ModelRunner
from rlvr.engine.sampling import Sampling
from rlvr.models.decoder import Decoder
from rlvr.types import Completion

PREFILL_TOKENS = 4096  # a pass takes whole prompts up to this many tokens, which bounds its activations


class Engine(Requests):
    """Of the native decoder. A row that ends gives its place to a waiting request at once."""

    def __init__(
        self,
        model: Decoder,
        sampling: Sampling,
        siblings: int,
        capacity: CacheShape,
        capture: Capture | None = None,
        runner: type[ModelRunner] = ModelRunner,
    ) -> None:
        super().__init__(siblings)
        self._stop_ids, self._capacity = sampling.stop_ids, capacity
        self._state = DecodeState(model.spec, capacity, siblings, model.device, model.dtype)
        self._runner = runner(model, self._state, sampling)
        with torch.no_grad():
            self._graphs = DecodeGraphs(self._runner.decode, capacity, capture) if capture else None
        self._cached: set[SharedPrompt] = set()

    @torch.no_grad()
    def step(self) -> dict[int, Completion]:
        if admitted := self._admit():
            self._start(admitted)
        else:
            self._advance()
        return self._retire()

    def _admit(self) -> list[Request]:
        """Give free rows to waiting requests, and prefill the prompts that are not yet cached."""
        if not self._waiting:
            return []
        self._cached &= {request.prompt for request in (*self._live, self._waiting[0])}
        free = sorted(set(range(self._capacity.prompts)) - {prompt.slot for prompt in self._cached}, reverse=True)
        admitted: list[Request] = []
        fresh: dict[int, Sequence[int]] = {}
        while self._waiting and len(self._live) + len(admitted) < self._capacity.rows:
            if (prompt := self._waiting[0].prompt) not in self._cached:
                if not free or (fresh and sum(map(len, fresh.values())) + len(prompt.ids) > PREFILL_TOKENS):
                    break
                prompt.slot = free.pop()
                fresh[prompt.slot] = prompt.ids
                self._cached.add(prompt)
            admitted.append(self._waiting.popleft())
        if fresh:
            self._runner.prefill(fresh)
        return admitted

    def _start(self, admitted: list[Request]) -> None:
        """Draw the first token of each new row from its prompt's last position."""
        state, rows = self._state, slice(len(self._live), len(self._live) + len(admitted))
        state.start(rows.start, [len(each.prompt.ids) for each in admitted], [each.key for each in admitted])
        hidden = state.prompt_hidden[[request.prompt.slot for request in admitted]]
        while (unstarted := state.length[rows] == 0).any():  # repeats only after a top-p rejection
            started_and_active = state.active[rows] & ~unstarted
            state.active[rows] = unstarted
            self._runner.draw(rows, hidden)
            state.active[rows] |= started_and_active
        self._live += admitted
        self._assign_slots()

    def _advance(self) -> None:
        if self._graphs:
            self._graphs.advance(len(self._live))
            return
        shape = CacheShape(
            rows=len(self._live),
            prompts=max(request.prompt.slot for request in self._live) + 1,
            prompt_span=max(len(request.prompt.ids) for request in self._live),
            suffix_span=max(request.length for request in self._live),
        )
        self._runner.decode(shape)

    def _retire(self) -> dict[int, Completion]:
        """Collect the rows that have ended, and close the gaps they leave. The host waits for the device here."""
        state, live, ended = self._state, self._live, {}
        for request, length in zip(live, state.length[: len(live)].tolist(), strict=True):
            request.length = length
        for row in reversed([row for row, active in enumerate(state.active[: len(live)].tolist()) if not active]):
            request = live[row]
            ended[request.id] = self._pause(request, state.completion(row, request.length, self._stop_ids))
            last = live.pop()
            if last is not request:
                state.move(len(live), row, last.length)
                live[row] = last
        if ended:
            self._assign_slots()
        return ended

    def _assign_slots(self) -> None:
        self._state.assign_slots([request.prompt.slot * self._siblings + request.member for request in self._live])
