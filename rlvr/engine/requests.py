"""What the rollout driver asks of an engine, and the bookkeeping that every engine has for it."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import count

from rlvr.types import Completion


@dataclass(eq=False)
class SharedPrompt:
    """Siblings share one, and it is read once for them all."""

    ids: Sequence[int]
    slot: int = -1  # in the prompt cache, once it has been prefilled


@dataclass(eq=False)
class Request:
    id: int
    prompt: SharedPrompt
    member: int  # its place among its siblings
    key: int  # of its random stream
    length: int = 0


class Requests(ABC):
    """Add requests, and step until each has ended. One that has ended is paused, until it is extended or released.

    An engine keeps no copy of the weights, so it always samples from the latest update.
    """

    def __init__(self, siblings: int) -> None:
        """`siblings` is the most requests that share a prompt."""
        self._siblings, self._numbers = siblings, count()
        self._waiting: deque[Request] = deque()
        self._live: list[Request] = []
        self._paused: dict[int, tuple[int, ...]] = {}  # all that each has read and written

    @property
    def busy(self) -> bool:
        return bool(self._waiting or self._live)

    def add(self, prompt_ids: Sequence[int], keys: Sequence[int]) -> list[int]:
        """A request for each key. What it draws depends on that key alone. Returns the requests' ids."""
        requests: list[Request] = []
        for first in range(0, len(keys), self._siblings):
            prompt, own = SharedPrompt(prompt_ids), keys[first : first + self._siblings]
            requests += [Request(next(self._numbers), prompt, member, key) for member, key in enumerate(own)]
        self._waiting += requests
        return [request.id for request in requests]

    def extend(self, request: int, ids: Sequence[int], key: int) -> None:
        """Let a paused request read `ids`, and go on with a new random stream."""
        self._waiting.append(Request(request, SharedPrompt((*self._paused.pop(request), *ids)), 0, key))

    def release(self, request: int) -> None:
        del self._paused[request]

    @abstractmethod
    def step(self) -> dict[int, Completion]:
        """Start the requests that there is room for, or else decode. Returns what those that have now ended wrote."""

    def _pause(self, request: Request, completion: Completion) -> Completion:
        self._paused[request.id] = (*request.prompt.ids, *completion.ids)
        return completion
