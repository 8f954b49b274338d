"""The native engine's scheduler: which requests decode, and which hold the cache's blocks."""

from bisect import bisect_right
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from itertools import chain, islice

import torch

from rlvr.engine import graphs
from rlvr.engine.cache import BlockPool, Capacity
from rlvr.engine.drafts import SOURCES, DraftPolicy, PassCost
from rlvr.engine.requests import Request, Requests
from rlvr.engine.runner import ModelRunner
from rlvr.engine.sampling import Sampling
from rlvr.engine.state import IDLE, DecodeState, slot_count
from rlvr.kernels.reference.decoding import REFERENCE_DECODING, DecodeKernels
from rlvr.models.decoder import Decoder
from rlvr.types import Completion


class Engine(Requests):
    """Of the native decoder. A row that ends gives its place to a waiting request at once.

    A live request has all its tokens cached but the newest, which the next pass feeds it. Any other keeps what it has
    cached until a live one needs the room, and then computes that again when its turn comes.
    """

    def __init__(
        self,
        model: Decoder,
        sampling: Sampling,
        capacity: Capacity,
        kernels: DecodeKernels = REFERENCE_DECODING,
        capture: graphs.Capture | None = None,
    ) -> None:
        super().__init__(sampling)
        self._capacity, self._cost, self.pool = capacity, PassCost.on(model.device, model.dtype), BlockPool(capacity)
        self._begin()
        self._state = DecodeState(model.spec, capacity, self._drafts.widest, model.device, model.dtype)
        self._runner = ModelRunner(model, self._state, sampling, kernels)
        with torch.no_grad():
            self._graphs = graphs.DecodeGraphs(self._runner, capacity, self._drafts, capture) if capture else None
        self._passes = graphs.PASSES_PER_SYNC if capture else 1
        self._rows_changed = False  # since the device was last told which requests are live

    @torch.no_grad()
    def step(self, meanwhile: Callable[[], None] = lambda: None) -> dict[int, Completion]:
        ahead = self._passes * self._drafts.widest
        while len(self._live) > 1 and self._demand(self._live, lambda _: ahead) > self.pool.size:
            self._waiting.appendleft(self._leave(self._live[-1]))  # the newest has the least to lose
        self._admit(ahead)
        return self._decode(meanwhile) if self._live else {}

    def release(self, request: int) -> None:
        self.pool.trim(self._paused.pop(request), 0)

    def _begin(self) -> None:
        super()._begin()
        self._drafts = DraftPolicy(self._sampling.speculate, self._cost)
        self._free_slots = deque(range(IDLE + 1, slot_count(self._capacity.rows)))
        self._sampled = self._actions = self._longest = 0

    def _admit(self, ahead: int) -> None:
        """Start waiting requests while the pool has room for the length that actions are expected to reach.

        That is the cap until one has ended, and then the tokens sampled for each that has.
        """
        expected = self._sampled // self._actions if self._actions else self._sampling.max_new_tokens

        def growth(request: Request) -> int:
            return max(ahead, expected - request.written)

        room = self._capacity.rows - len(self._live)
        candidates = list(islice(self._waiting, room))
        fitting = bisect_right(
            range(1, len(candidates) + 1),
            self.pool.size,
            key=lambda count: self._demand([*self._live, *candidates[:count]], growth),
        )
        assert fitting or self._live or not candidates, "the plan refuses a rollout that the pool cannot hold"
        if admitted := [self._waiting.popleft() for _ in range(fitting)]:
            self._start(admitted)

    def _start(self, admitted: Sequence[Request]) -> None:
        self._live += admitted
        self._rows_changed = True
        for request in admitted:
            request.slot = self._free_slots.popleft()
        self._state.start(admitted, [len(request.ids) + request.left for request in admitted])
        # One sibling reads each prompt that is not cached, the others share its blocks, and then each reads the rest.
        readers = {request.prompt: request for request in reversed(admitted) if not self._share_prompt(request)}
        self._prefill({request: request.prompt.length - 1 for request in reversed(readers.values())})
        self.work["prefill_tokens"] += len(readers)  # a prompt's last token is fed in the first pass
        # The next in line takes its prompt too, in case all its siblings end before it starts.
        for request in (*admitted, *islice(self._waiting, 1)):
            self._share_prompt(request)
        self._prefill({request: len(request.ids) - 1 for request in admitted})

    def _share_prompt(self, request: Request) -> bool:
        """Whether it has its prompt cached, or now has a sibling's."""
        if not request.blocks and (donor := next((other for other in request.prompt.requests if other.blocks), None)):
            self.pool.share(donor, request, request.prompt.length - 1)
        return bool(request.blocks)

    def _prefill(self, ends: dict[Request, int]) -> None:
        if ends := {request: end for request, end in ends.items() if end > request.cached}:
            self._make_writable(ends)
            self._runner.prefill([(request.slot, request.cached, end) for request, end in ends.items()])
            for request, end in ends.items():
                self.work["prefill_tokens"] += end - request.cached
                request.cached = end

    def _decode(self, meanwhile: Callable[[], None]) -> dict[int, Completion]:
        live, state = list(self._live), self._state
        if self._rows_changed:
            state.set_rows([_sources(request) for request in live])
            self._rows_changed = False
        rows = self._graphs.bucket(len(live)) if self._graphs else len(live)
        width, looks = self._drafts.next_pass(rows)
        passes = min(self._passes, max(request.left for request in live))
        ends = {request: request.cached + min(passes * width, request.left) for request in live}
        self._make_writable(ends)
        self._longest = max(self._longest, max(ends.values()) + 1)
        for _ in range(passes):
            if self._graphs:
                self._graphs.replays[rows, width, looks]()
            else:
                self._runner.decode(rows, width, looks, self._longest)
        self.work["decode_passes"] += passes
        meanwhile()

        ended = {}
        for request, written in zip(live, state.collect(live, passes * width), strict=True):
            completion = self._append(request, *written)
            request.cached = len(request.ids) - 1
            self._sampled += len(written[0])
            if completion:
                ended[self._leave(request).id] = completion
        self._actions += len(ended)
        if looks:
            self._drafts.count(*state.guesses.tolist())
            state.guesses.zero_()
        return ended

    def _leave(self, request: Request) -> Request:
        self._live.remove(request)
        self._free_slots.append(request.slot)
        self._rows_changed = True
        self.pool.trim(request, request.cached)
        return request

    def _make_writable(self, ends: dict[Request, int]) -> None:
        """Give each of these live requests blocks of its own up to its end, if need be those of idle requests."""
        # Last to be needed again are the paused ones, and then those at the back of the queue.
        idle = (other for other in chain(reversed(self._paused.values()), reversed(self._waiting)) if other.blocks)
        victim, copies = None, []
        for request, end in ends.items():
            while self.pool.lacks(request, end) > len(self.pool.free):
                victim = victim if victim and victim.blocks else next(idle)
                kept = (len(victim.blocks) - 1) * self.pool.block_size
                self.pool.trim(victim, kept if kept >= victim.prompt.length - 1 else 0)
            copies += self.pool.grow(request, end)
        self._state.set_blocks(list(ends), copies)

    def _demand(self, requests: Iterable[Request], growth: Callable[[Request], int]) -> int:
        """The most blocks that these take once each has grown by that many tokens. Siblings share the full ones."""
        shared, own = {}, 0
        for request in requests:
            full = shared[request.prompt] = (request.prompt.length - 1) // self.pool.block_size
            own += self.pool.blocks_for(len(request.ids) - 1 + min(growth(request), request.left)) - full
        return sum(shared.values()) + own


def _sources(request: Request) -> list[int]:
    """Its own slot, and its nearest siblings'. If one has since gone to a stranger, no harm is done."""
    first = request.member // SOURCES * SOURCES
    nearest = request.prompt.requests[first : first + SOURCES]
    return [request.slot, *(sibling.slot for sibling in nearest if sibling is not request)]
