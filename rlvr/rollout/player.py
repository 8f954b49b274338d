"""Samples and scores groups, of single answers or of episodes."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from rlvr.config import Config
from rlvr.distributed import Ranks
from rlvr.engine.cache import CacheShape
from rlvr.engine.scheduler import Sampler
from rlvr.models.folder import ModelFolder
from rlvr.rewards.composite import Case, Composite
from rlvr.rollout.episodes import Stream, play_episodes
from rlvr.types import Group, Prompt, Rollout

Progress = Callable[[int], None] | None


def extent(config: Config, prompts: Sequence[Prompt], count: int, group_size: int) -> CacheShape:
    """What a sampler would need to hold groups for `count` of these prompts at once."""
    longest, rows, new = max(len(each.ids) for each in prompts), count * group_size, config.rollout.max_new_tokens
    if config.env.name:  # each episode so far is a prompt of its own
        return CacheShape(rows, rows, longest + config.env.max_tokens - new, new)
    return CacheShape(rows, count, longest, new)


@dataclass(frozen=True)
class Player:
    sampler: Sampler  # of groups of one, under an environment
    group_size: int
    folder: ModelFolder
    reward: Composite
    config: Config
    ranks: Ranks = field(default_factory=Ranks)

    def play(
        self, prompts: Sequence[Prompt], stream: Stream, first: int = 0, progress: Progress = None
    ) -> tuple[list[Group], float]:
        """Each rank plays its share, and all get every group. Also returns the seconds that scoring took.

        Randomness follows from `stream` and each prompt's number, counted from `first`.
        """
        share = self.ranks.share(len(prompts))
        own, numbers = prompts[share.start : share.stop], range(first + share.start, first + share.stop)
        parts = self.ranks.gather(lambda: self._rollouts(own, numbers, stream, progress))
        rollouts, size = [each for part, _ in parts for each in part], self.group_size
        groups = [Group(prompt, tuple(rollouts[at * size : (at + 1) * size])) for at, prompt in enumerate(prompts)]
        return groups, max(seconds for _, seconds in parts)

    def _rollouts(
        self, prompts: Sequence[Prompt], numbers: range, stream: Stream, progress: Progress
    ) -> tuple[list[Rollout], float]:
        size, environments = self.group_size, self.reward.environments
        repeated = [prompt for prompt in prompts for _ in range(size)]
        if environments:
            each_own = range(numbers.start * size, numbers.stop * size)
            played = play_episodes(
                self.sampler, repeated, each_own, stream, environments, self.folder, self.config, progress
            )
            began = time.perf_counter()
            pairs = zip(repeated, played, strict=True)
            verdicts = self.reward.score_all(
                [Case(own.response, at.problem, own.episode, own.verdict) for at, own in pairs]
            )
            rollouts = [replace(own, verdict=verdict) for own, verdict in zip(played, verdicts, strict=True)]
        else:
            sampled = self.sampler.sample([each.ids for each in prompts], stream, progress, numbers)
            began = time.perf_counter()
            completions = [each for group in sampled for each in group]
            responses = [self.folder.tokenizer.decode(each.ids) for each in completions]
            cases = [Case(response, prompt.problem) for prompt, response in zip(repeated, responses, strict=True)]
            rollouts = list(map(Rollout, completions, responses, self.reward.score_all(cases)))
        return rollouts, time.perf_counter() - began
