"""Whole training steps of rlvr and of TRL, on the same prompts."""

import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import fmean

from benchmarks.comparison import contender
from benchmarks.workload import Batch, Prompt, Timing, Work, batches_of

# How often a step of four groups has each number of mixed ones. With the second, two groups in twenty are mixed.
ALL_MIXED, ONE_IN_TEN = {4: 1.0}, {1: 0.4, 0: 0.6}


@dataclass(frozen=True)
class Steps:
    batches: list[Batch]
    ours: list[Timing]  # one for each batch
    theirs: list[Timing]  # TRL does the same arithmetic whichever groups are mixed
    micro_batch: int | None  # TRL's, in rollouts

    def mean(self, values: Sequence[float], mixture: Mapping[int, float]) -> float:
        """Of a value for each batch, with the batches weighted by how many of their groups are mixed."""
        mixed = [sum(prompt.mixed for prompt in batch) for batch in self.batches]
        return sum(value * mixture.get(own, 0) / mixed.count(own) for value, own in zip(values, mixed, strict=True))

    def our_seconds(self, mixture: Mapping[int, float]) -> float:
        return self.mean([timing.seconds for timing in self.ours], mixture)

    @property
    def their_seconds(self) -> float:
        return fmean(timing.seconds for timing in self.theirs)


def time_steps(
    work: Work,
    prompts: Sequence[Prompt],
    groups: int,
    mixed: Sequence[int],
    rounds: int,
    micro_batch: int | None = None,
) -> Steps:
    """rlvr takes a step with each number of `mixed` groups before and after each of TRL's `rounds` steps."""
    warm_up, *batches = batches_of(prompts, groups, [1, *mixed * (max(rounds, 1) + 1)])
    if rounds and not micro_batch:
        micro_batch = best_micro_batch(work, prompts[0], groups * work.group_size)
    with (
        contender("ours:train", work, [warm_up, *batches]) as ours,
        contender("trl:train", work.having({"micro_batch": micro_batch}), batches[:rounds]) as theirs,
    ):
        ours.take_turn()  # which also allocates the optimiser's moments
        for turn in range(len(batches)):
            if rounds and turn and turn % len(mixed) == 0:
                theirs.take_turn()
            ours.take_turn()
    return Steps(batches, ours.timings[1:], theirs.timings, micro_batch)


def best_micro_batch(work: Work, prompt: Prompt, rollouts: int) -> int:
    """Doubles it up to 8 rollouts, and further for as long as that gains 5%. Each size runs one micro-batch."""
    sizes, seconds = [2**power for power in range(9) if rollouts % 2**power == 0], {}
    singly = replace(work, group_size=1)
    with contender("trl:micro_batches", singly, [[prompt] * size for size in sizes]) as trl:
        for size in sizes:
            seconds[size] = trl.take_turn().seconds / size
            print(f"TRL in micro-batches of {size}: {seconds[size]:.3g} s a rollout", file=sys.stderr)
            if size >= 8 and seconds[size] >= 0.95 * seconds[size // 2]:
                break
    return min(seconds, key=seconds.get)
