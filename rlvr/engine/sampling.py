"""How a rollout is sampled, and where it ends."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

from rlvr.kernels.reference.draw import Rule

_PARTIAL = "\ufffd"  # what a tokenizer decodes a part of a character's bytes to


@dataclass(frozen=True)
class StopStrings:
    strings: tuple[str, ...]
    decode: Callable[[Sequence[int]], str]

    def end(self, ids: Sequence[int], checked: int) -> int | None:
        """How many of `ids` it takes to spell a stop string, if they spell one. The first `checked` do not."""
        reach = max(len(string.encode()) for string in self.strings) + 1  # a token is a byte at the least
        for back in range(reach, reach + 4):  # until it begins with a whole character
            if not (recent := self.decode(ids[max(0, checked - back) :])).startswith(_PARTIAL):
                break
        # A part of a character can spoil the text around it, so the whole text has the last word.
        if not (self._in(recent) or _PARTIAL in recent):
            return None
        return next((count for count in range(checked + 1, len(ids) + 1) if self._in(self.decode(ids[:count]))), None)

    def _in(self, text: str) -> bool:
        return any(string in text for string in self.strings)


@dataclass(frozen=True)
class Sampling(Rule):
    stop_ids: tuple[int, ...]
    max_new_tokens: int
    stop: StopStrings | None = None
    speculate: int | Literal["auto"] = 0
