"""The engine's requests: which of them hold the cache's rows, and when they give them up."""

import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import count

import torch

from rlvr.engine.cache import CacheShape, DecodeState
from rlvr.engine.graphs import Capture, DecodeGraphs
from rlvr.engine.runner import ModelRunner, Sampling
from rlvr.errors import UserError
from rlvr.models.decoder import Decoder
from rlvr.types import Completion

PREFILL_TOKENS = 4096  # a pass takes whole prompts up to this many tokens, which bounds its activations


@dataclass(eq=False)
class _Prompt:
    """Siblings share one, and with it one copy of its keys and values."""

    ids: Sequence[int]
    slot: int = -1  # in the prompt cache, once it has been prefilled


@dataclass
class _Request:
    id: int
    prompt: _Prompt
    member: int  # its place among its siblings
    key: int  # of its random stream
    length: int = 0


class Engine:
    """Add requests, and step until each has ended. One that has ended is paused, until it is extended or released.

    The engine keeps no copy of the weights, so it always samples from the latest update.
    """

    def __init__(
        self,
        model: Decoder,
        sampling: Sampling,
        siblings: int,
        capacity: CacheShape,
        capture: Capture | None = None,
        runner: type[ModelRunner] = ModelRunner,
    ) -> None:
        """`siblings` is the most requests that share a prompt."""
        self._stop_ids, self._siblings, self._capacity = sampling.stop_ids, siblings, capacity
        self._state = DecodeState(model.spec, capacity, siblings, model.device, model.dtype)
        self._runner = runner(model, self._state, sampling)
        with torch.no_grad():
            self._graphs = DecodeGraphs(self._runner.decode, capacity, capture) if capture else None
        self._ids = count()
        self._waiting: deque[_Request] = deque()
        self._live: list[_Request] = []  # by row
        self._paused: dict[int, tuple[int, ...]] = {}  # all that each has read and written
        self._cached: set[_Prompt] = set()

    @property
    def busy(self) -> bool:
        return bool(self._waiting or self._live)

    def add(self, prompt_ids: Sequence[int], keys: Sequence[int]) -> list[int]:
        """A request for each key. What it draws depends on that key alone. Returns the requests' ids."""
        requests: list[_Request] = []
        for first in range(0, len(keys), self._siblings):
            prompt, own = _Prompt(prompt_ids), keys[first : first + self._siblings]
            requests += [_Request(next(self._ids), prompt, member, key) for member, key in enumerate(own)]
        self._waiting += requests
        return [request.id for request in requests]

    def extend(self, request: int, ids: Sequence[int], key: int) -> None:
        """Let a paused request read `ids`, and go on with a new random stream."""
        self._waiting.append(_Request(request, _Prompt((*self._paused.pop(request), *ids)), 0, key))

    def release(self, request: int) -> None:
        del self._paused[request]

    @torch.no_grad()
    def step(self) -> dict[int, Completion]:
        """Start the requests that there is room for, or else decode. Returns what those that have now ended wrote."""
        if admitted := self._admit():
            self._start(admitted)
        else:
            self._advance()
        return self._retire()

    def _admit(self) -> list[_Request]:
        """Give free rows to waiting requests, and prefill the prompts that are not yet cached."""
        if not self._waiting:
            return []
        self._cached &= {request.prompt for request in (*self._live, self._waiting[0])}
        free = sorted(set(range(self._capacity.prompts)) - {prompt.slot for prompt in self._cached}, reverse=True)
        admitted: list[_Request] = []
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

    def _start(self, admitted: list[_Request]) -> None:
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
            ended[request.id] = completion = self._completion(row, request.length)
            self._paused[request.id] = (*request.prompt.ids, *completion.ids)
            last = live.pop()
            if last is not request:
                state.move(len(live), row, last.length)
                live[row] = last
        if ended:
            self._assign_slots()
        return ended

    def _assign_slots(self) -> None:
        self._state.assign_slots([request.prompt.slot * self._siblings + request.member for request in self._live])

    def _completion(self, index: int, length: int) -> Completion:
        state = self._state
        ids, logprobs, entropies = (
            tuple(record[index, :length].tolist()) for record in (state.tokens, state.logprobs, state.entropies)
        )
        if not all(map(math.isfinite, logprobs)):
            raise UserError(
                "The model's logits are not finite, so its weights are damaged or have diverged. "
                "Check model.name, or start again with a lower optim.lr."
            )
        return Completion(ids, logprobs, entropies, truncated=ids[-1] not in self._stop_ids)
