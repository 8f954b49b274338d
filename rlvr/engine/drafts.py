"""Drafts that cost no model: guesses of a row's next tokens, looked up in its own text and in its siblings'.

Each position of a draft is drawn with its own random numbers, and the draft is kept only as far as it equals the draws.
So a draft decides how many tokens a pass yields, and never which.
"""

from dataclasses import dataclass
from functools import cache
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

SOURCES = 8  # texts that a row looks in: its own, and those of its nearest siblings
CONTEXT = 6  # tokens that are compared
_WIDTHS = 1, 2, 4, 8  # of a pass under `auto`: a row's newest token and its draft
_MARGIN = 1.1  # by which drafts must promise to win
_LOOK_EVERY = 4  # steps without drafts, to learn at no cost of the model's whether they would have been right
_DOUBT, _MEMORY = 4, 0.9  # wrong guesses that the count starts with, and the weight of the counts so far


def propose(texts: Tensor, lengths: Tensor, sources: Tensor, count: int) -> Tensor:
    """The `count` tokens [rows, count] that followed where each row's last tokens were seen before.

    `texts` [slots, span] are valid up to their `lengths`. `sources` [rows, SOURCES] are the slots that each row looks
    in, its own first. A longer match wins, and of equals the latest in the first source. Nothing is read on the host.
    """
    rows, span, device = len(sources), texts.shape[1], texts.device
    ends, back = lengths[sources], torch.arange(CONTEXT, device=device)
    written = torch.arange(span, device=device) < ends[:, :, None]
    padded = F.pad(texts[sources].int().where(written, -1), (CONTEXT, count), value=-1)
    recent = padded[:, 0].gather(1, ends[:, :1] + back)
    # [rows, sources, CONTEXT, span]: whether each of the tokens before a position is the row's own.
    same = padded.unfold(2, span, 1)[:, :, :CONTEXT] == recent[:, None, :, None]
    scores = (same * (2**back).to(torch.uint8)[:, None]).sum(dim=2, dtype=torch.uint8)
    best = (scores * written).flip(2).flatten(1).argmax(dim=1, keepdim=True)
    first = best // span * padded.shape[2] + CONTEXT + span - 1 - best % span
    return padded.view(rows, -1).gather(1, first + torch.arange(count, device=device)).clamp(min=0).long()


@dataclass(frozen=True)
class PassCost:
    """A pass costs as much as `fixed` tokens for reading the weights, and then its own tokens."""

    fixed: int
    most: int  # tokens that `auto` gives a pass

    @classmethod
    def on(cls, device: torch.device, dtype: torch.dtype) -> "PassCost":
        """On the low side of what hardware of this kind has, so that `auto` errs toward no drafts."""
        if device.type == "cuda":
            return cls(96, 256) if dtype.itemsize == 2 else cls(24, 64)
        return cls(12, 32) if dtype == torch.float32 else cls(2, 8)


class DraftPolicy:
    """Decides how wide a pass is. It goes by counts and never by the clock, so a run repeats exactly."""

    def __init__(self, speculate: int | Literal["auto"], cost: PassCost) -> None:
        self._speculate, self._cost = speculate, cost
        self._guesses, self._right, self._steps = 0.0, 0.0, 0

    @property
    def widest(self) -> int:
        return _WIDTHS[-1] if self._speculate == "auto" else 1 + self._speculate

    def forms(self, rows: int) -> list[tuple[int, bool]]:
        """All that `next_pass` may answer."""
        if self._speculate != "auto":
            return [(self.widest, self.widest > 1)]
        drafted = [(width, True) for width in _WIDTHS if rows * max(width, 2) <= self._cost.most]
        return [(1, False), *drafted]

    def next_pass(self, rows: int) -> tuple[int, bool]:
        """How many tokens each row is fed, and whether guesses are looked up."""
        if len(forms := self.forms(rows)) == 1:
            return forms[0]
        self._steps += 1
        chance = self._right / (self._guesses + _DOUBT)

        def speed(width: int) -> float:
            tokens = sum(chance**depth for depth in range(width))
            return tokens / (self._cost.fixed + rows * width) / (_MARGIN if width > 1 else 1)

        width = max((width for width, _ in forms), key=speed)
        return width, width > 1 or self._steps % _LOOK_EVERY == 0

    def count(self, guesses: int, right: int) -> None:
        self._guesses, self._right = _MEMORY * self._guesses + guesses, _MEMORY * self._right + right


@cache
def largest_pass(speculate: int | Literal["auto"], cost: PassCost, most_rows: int) -> tuple[int, int, int]:
    """The most that any pass has: of width, of tokens, and of rows that look up guesses."""
    policy = DraftPolicy(speculate, cost)
    passes = [(rows, *form) for rows in range(1, most_rows + 1) for form in policy.forms(rows)]
    return policy.widest, max(rows * width for rows, width, _ in passes), max(rows * looks for rows, _, looks in passes)
