"""What the rollout driver asks of an engine, and the bookkeeping that every engine has for it."""

import math
from abc import ABC, abstractmethod
from collections import Counter, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import count

from rlvr.engine.sampling import Sampling
from rlvr.errors import UserError
from rlvr.types import Completion


@dataclass(eq=False)
class SharedPrompt:
    """Siblings share one, and it is read once for them all."""

    length: int
    requests: list["Request"] = field(default_factory=list)


@dataclass(eq=False)
class Request:
    id: int
    prompt: SharedPrompt
    member: int  # its place among its siblings
    ids: list[int]  # all that it has been given and has written
    key: int  # of its present action's random stream
    cap: int  # on that action's tokens
    draws: int = 0  # that stream's counter: tokens drawn, plus draws that top-p rejected
    logprobs: list[float] = field(default_factory=list)  # of its present action
    entropies: list[float] = field(default_factory=list)
    # In the native engine: its blocks of the KV cache, how many of its ids they hold, and its latest slot.
    blocks: list[int] = field(default_factory=list)
    cached: int = 0
    slot: int = 0

    @property
    def written(self) -> int:
        """How many tokens its present action has."""
        return len(self.logprobs)

    @property
    def left(self) -> int:
        return self.cap - self.written


class Requests(ABC):
    """Add requests, and step until each has ended. One that has ended is paused, until it is extended or released.

    An engine keeps no copy of the weights, so it always samples from the latest update.
    """

    def __init__(self, sampling: Sampling) -> None:
        self._sampling, self._numbers = sampling, count()
        self._waiting: deque[Request] = deque()
        self._live: list[Request] = []
        self._paused: dict[int, Request] = {}
        self.work = Counter({"prefill_tokens": 0, "decode_passes": 0})  # since it was last idle

    @property
    def busy(self) -> bool:
        return bool(self._waiting or self._live)

    def add(self, prompt_ids: Sequence[int], keys: Sequence[int]) -> list[int]:
        """A request for each key. What it draws depends on that key alone. Returns the requests' ids."""
        if not (self.busy or self._paused):
            self._begin()
        prompt, cap = SharedPrompt(len(prompt_ids)), self._sampling.max_new_tokens
        prompt.requests = [
            Request(next(self._numbers), prompt, member, list(prompt_ids), key, cap) for member, key in enumerate(keys)
        ]
        self._waiting += prompt.requests
        return [request.id for request in prompt.requests]

    def extend(self, request: int, ids: Sequence[int], key: int, cap: int | None = None) -> None:
        """Let a paused request read `ids`, and begin another action with a new random stream, and perhaps less room."""
        paused = self._paused.pop(request)
        paused.ids += ids
        paused.key, paused.draws, paused.logprobs, paused.entropies = key, 0, [], []
        paused.cap = cap or self._sampling.max_new_tokens
        self._waiting.append(paused)

    def release(self, request: int) -> None:
        del self._paused[request]

    @abstractmethod
    def step(self, meanwhile: Callable[[], None] = lambda: None) -> dict[int, Completion]:
        """Start the requests that there is room for, and decode. Returns what those that have now ended wrote.

        `meanwhile` is called once a GPU has been given its work, and before the host waits for it.
        """

    def _begin(self) -> None:
        """Forget all earlier work, which a resumed run would not have seen."""
        self.work = Counter(dict.fromkeys(self.work, 0))

    def _append(
        self, request: Request, ids: Sequence[int], logprobs: Sequence[float], entropies: Sequence[float]
    ) -> Completion | None:
        """Take newly drawn tokens, up to the first that ends the action. If one does, the request is paused."""
        if not all(map(math.isfinite, logprobs)):
            raise UserError(
                "The model's logits are not finite, so its weights are damaged or have diverged. Check model.name, "
                "or start again with a lower optim.lr, or with a wider model.dtype."
            )
        if not ids:
            return None
        sampling, before, end = self._sampling, request.written, None
        start = len(request.ids) - before
        if sampling.stop:
            end = sampling.stop.end([*request.ids[start:], *ids], before)
        kept = len(ids) if end is None else end - before
        request.ids += ids[:kept]
        request.logprobs += logprobs[:kept]
        request.entropies += entropies[:kept]
        stopped = end is not None or request.ids[-1] in sampling.stop_ids
        if not stopped and request.left:
            return None
        self._paused[request.id] = request
        return Completion(tuple(request.ids[start:]), tuple(request.logprobs), tuple(request.entropies), not stopped)
