"""The host's side of sampling: which rollouts hold the cache's rows, and when they give them up."""

import math
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from rlvr.engine.cache import CacheShape, DecodeState
from rlvr.engine.graphs import Capture, DecodeGraphs
from rlvr.engine.runner import ModelRunner, Sampling
from rlvr.errors import UserError
from rlvr.kernels.random import stream_key
from rlvr.models.decoder import Decoder
from rlvr.types import Completion

PREFILL_TOKENS = 4096  # a pass takes whole prompts up to this many tokens, which bounds its activations


@dataclass
class _Row:
    group: int
    member: int
    prompt_slot: int  # of its prompt in the cache
    length: int = 0


class Sampler:
    """Keeps no copy of the weights between calls, so it always samples from the latest update."""

    def __init__(
        self,
        model: Decoder,
        sampling: Sampling,
        group_size: int,
        capacity: CacheShape,
        capture: Capture | None = None,
        runner: type[ModelRunner] = ModelRunner,
    ) -> None:
        self._model = model
        self._stop_ids, self._group_size, self._capacity = sampling.stop_ids, group_size, capacity
        self._state = DecodeState(model.spec, capacity, group_size, model.device, model.dtype)
        self._runner = runner(model, self._state, sampling)
        with torch.no_grad():
            self._graphs = DecodeGraphs(self._runner.decode, capacity, capture) if capture else None

    @torch.no_grad()
    def sample(
        self,
        prompts: Sequence[Sequence[int]],
        stream: tuple[int | str, ...],
        progress: Callable[[int], None] | None = None,
        numbers: Sequence[int] | None = None,
    ) -> list[list[Completion]]:
        """A group for each prompt. Its randomness depends only on `stream` and its number, by default its index.

        `progress` is told the number of finished rollouts whenever it grows.
        """
        members = range(self._group_size)
        streams = [(*stream, number) for number in numbers or range(len(prompts))]
        waiting = deque((group, member) for group in range(len(prompts)) for member in members)
        prompt_slots: dict[int, int] = {}  # group -> where its prompt is cached
        live: list[_Row] = []
        done: dict[tuple[int, int], Completion] = {}
        while waiting or live:
            if admitted := self._admit(waiting, prompt_slots, live, prompts):
                self._start(admitted, live, prompts, streams)
            else:
                self._advance(live, prompts)
            if self._retire(live, done) and progress:
                progress(len(done))
        return [[done[group, member] for member in members] for group in range(len(prompts))]

    def _admit(
        self,
        waiting: deque[tuple[int, int]],
        prompt_slots: dict[int, int],
        live: list[_Row],
        prompts: Sequence[Sequence[int]],
    ) -> list[_Row]:
        """Give free rows to waiting rollouts, and prefill the prompts that are not yet cached."""
        if not waiting:
            return []
        for finished in prompt_slots.keys() - {row.group for row in live} - {waiting[0][0]}:
            del prompt_slots[finished]
        free = sorted(set(range(self._capacity.prompts)) - set(prompt_slots.values()), reverse=True)
        admitted: list[_Row] = []
        fresh: dict[int, Sequence[int]] = {}
        while waiting and len(live) + len(admitted) < self._capacity.rows:
            group, member = waiting[0]
            if group not in prompt_slots:
                if not free or (fresh and sum(map(len, fresh.values())) + len(prompts[group]) > PREFILL_TOKENS):
                    break
                prompt_slots[group] = free.pop()
                fresh[prompt_slots[group]] = prompts[group]
            waiting.popleft()
            admitted.append(_Row(group, member, prompt_slots[group]))
        if fresh:
            self._runner.prefill(fresh)
        return admitted

    def _start(
        self,
        admitted: list[_Row],
        live: list[_Row],
        prompts: Sequence[Sequence[int]],
        streams: Sequence[tuple[int | str, ...]],
    ) -> None:
        """Draw the first token of each new row from its prompt's last position."""
        state, rows = self._state, slice(len(live), len(live) + len(admitted))
        keys = [stream_key(*streams[row.group], row.member) for row in admitted]
        state.start(rows.start, [len(prompts[row.group]) for row in admitted], keys)
        hidden = state.prompt_hidden[[row.prompt_slot for row in admitted]]
        while (unstarted := state.length[rows] == 0).any():  # repeats only after a top-p rejection
            started_and_active = state.active[rows] & ~unstarted
            state.active[rows] = unstarted
            self._runner.draw(rows, hidden)
            state.active[rows] |= started_and_active
        live += admitted
        self._assign_slots(live)

    def _advance(self, live: list[_Row], prompts: Sequence[Sequence[int]]) -> None:
        if self._graphs:
            self._graphs.advance(len(live))
            return
        shape = CacheShape(
            rows=len(live),
            prompts=max(row.prompt_slot for row in live) + 1,
            prompt_span=max(len(prompts[row.group]) for row in live),
            suffix_span=max(row.length for row in live),
        )
        self._runner.decode(shape)

    def _retire(self, live: list[_Row], done: dict[tuple[int, int], Completion]) -> bool:
        """Collect finished rows, if any, and close the gaps they leave. The host waits for the device here."""
        state, count = self._state, len(live)
        for row, length in zip(live, state.length[:count].tolist(), strict=True):
            row.length = length
        finished = [index for index, active in enumerate(state.active[:count].tolist()) if not active]
        for index in reversed(finished):
            row = live[index]
            done[row.group, row.member] = self._completion(index, row.length)
            last = live.pop()
            if last is not row:
                state.move(len(live), index, last.length)
                live[index] = last
        if finished:
            self._assign_slots(live)
        return bool(finished)

    def _assign_slots(self, live: list[_Row]) -> None:
        self._state.assign_slots([row.prompt_slot * self._group_size + row.member for row in live])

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
