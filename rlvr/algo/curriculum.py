"""Which problems come next: all in turn, or by a curriculum that favours those likely to carry signal."""

import hashlib
import math
import random
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from itertools import count, cycle, islice
from typing import Any, TypeVar

from rlvr.config.training import TrainConfig

T = TypeVar("T")

# Beta(0.1, 0.1): before it is tried, a problem is most likely out of reach or trivial, as most are.
_PRIOR = 0.1
_MEMORY = 0.7  # what earlier groups still count for at each new one, since the policy moves on


@dataclass(frozen=True)
class PromptSampler:
    """Drawing changes nothing: a step that is abandoned leaves no trace, and one that is taken gives a new sampler."""

    problems: int
    config: TrainConfig
    group_size: int
    seed: int
    shuffle: bool
    drawn: int = 0  # rounds, each of train.prompts_per_step problems
    position: int = 0  # the problems in all those rounds, whose size a resume may have changed
    tallies: Mapping[int, tuple[float, float]] = field(default_factory=dict)  # by problem: right and wrong rollouts
    chances: Mapping[int, float] = field(default_factory=dict)  # of signal, kept so that no step works them all out

    def rounds(self) -> Iterator[list[int]]:
        """Indices of problems, a round at a time."""
        size = self.config.prompts_per_step
        if not self.config.curriculum:
            seed = self.seed if self.shuffle else None
            return (batch_at(range(self.problems), start, size, seed) for start in count(self.position, size))
        order = cycle(self._weighted_order())
        return (list(islice(order, size)) for _ in count())

    def after(
        self, indices: Sequence[int], rewards: Sequence[Sequence[float]], successes: Sequence[int] | None = None
    ) -> "PromptSampler":
        """For each index's group: its rewards, with NaN where none applied, and how many rollouts succeeded.

        Without `successes`, a success is a reward of 1 or more.
        """
        successes = successes or [sum(reward >= 1 for reward in given) for given in rewards]
        tallies, chances = dict(self.tallies), dict(self.chances)
        for index, given, solved in zip(indices, rewards, successes, strict=True) if self.config.curriculum else ():
            if not (scored := [reward for reward in given if not math.isnan(reward)]):
                continue
            # The tallies forecast signal, so the best of a mixed group count as right: for 0 and 1, those that pass.
            # A group with no signal is all right or all wrong by its success, whatever it was paid.
            right = scored.count(max(scored)) if max(scored) > min(scored) else len(scored) * (solved == len(scored))
            before = tallies.get(index, (0.0, 0.0))
            tallies[index] = _MEMORY * before[0] + right, _MEMORY * before[1] + len(scored) - right
            chances[index] = chance_of_signal(*tallies[index], self.group_size)
        return replace(self.past(len(indices)), tallies=tallies, chances=chances)

    def past(self, problems: int) -> "PromptSampler":
        """After that many more have been dealt, with nothing learned of them."""
        rounds = problems // self.config.prompts_per_step
        return replace(self, drawn=self.drawn + rounds, position=self.position + problems)

    def state(self) -> dict[str, Any]:
        tallies = [[index, *tally] for index, tally in self.tallies.items()]
        return {"dealt": self.drawn, "position": self.position, "tallies": tallies}

    def restored(self, state: Mapping[str, Any]) -> "PromptSampler":
        tallies = {index: (right, wrong) for index, right, wrong in state["tallies"]}
        chances = {index: chance_of_signal(*tally, self.group_size) for index, tally in tallies.items()}
        return replace(self, drawn=state["dealt"], position=state["position"], tallies=tallies, chances=chances)

    def _weighted_order(self) -> list[int]:
        """All problems, drawn one after another by weight: sorting exponential waiting times does that."""
        revisit, untried = self.config.revisit, chance_of_signal(0, 0, self.group_size)
        chances = [self.chances.get(index, untried) for index in range(self.problems)]
        floor = revisit * math.fsum(chances) / self.problems
        draw = random.Random(f"curriculum {self.seed} {self.drawn}")  # random() is the same in every Python
        waits = [-math.log(1 - draw.random()) / ((1 - revisit) * chance + floor) for chance in chances]
        return sorted(range(self.problems), key=waits.__getitem__)


def chance_of_signal(right: float, wrong: float, group_size: int) -> float:
    """1 - p^G - (1 - p)^G, averaged over what the tallies say of the pass rate p."""
    a, b = right + _PRIOR, wrong + _PRIOR
    return 1 - sum(math.prod((side + n) / (a + b + n) for n in range(group_size)) for side in (a, b))


def batch_at(items: Sequence[T], start: int, size: int, shuffle_seed: int | None) -> list[T]:
    """The `size` items that come after the first `start`, as one epoch follows another."""
    places = (divmod(index, len(items)) for index in range(start, start + size))
    if shuffle_seed is None:
        return [items[offset] for _, offset in places]
    return [items[_order(len(items), shuffle_seed, epoch)[offset]] for epoch, offset in places]


@lru_cache(maxsize=2)
def _order(count: int, seed: int, epoch: int) -> list[int]:
    """Sorted by hash: unlike `random.shuffle`, that is the same in every Python version."""
    return sorted(range(count), key=lambda index: hashlib.sha256(f"{seed} {epoch} {index}".encode()).digest())
