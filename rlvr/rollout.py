"""From prompts to scored groups, for training, evaluation and the probe. A single answer is an episode of one turn."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

from rlvr.config import Config
from rlvr.distributed import Ranks
from rlvr.engine.cache import CacheShape
from rlvr.engine.requests import Requests
from rlvr.engine.sampling import Sampling, StopStrings
from rlvr.envs.environment import Action, Play
from rlvr.kernels.random import stream_key
from rlvr.models.chat import final_tag
from rlvr.models.folder import ModelFolder
from rlvr.rewards.composite import Composite, Scoring
from rlvr.types import Case, Completion, Episode, Group, Prompt, Rollout, Turn, Verdict

Stream = tuple[int | str, ...]  # names a family of random streams, such as (seed, "train", step)
Progress = Callable[[int], None] | None  # is told how many rollouts have ended
Seconds = dict[str, float]  # for which sampling stood still, by what it waited for: "reward" and "env"


@dataclass
class _Trajectory:
    """A rollout under way. Ids are only ever appended, so the learner sees each action after what the sampler saw."""

    index: int  # in the round
    prompt: Prompt
    play: Play | None = None  # its episode, if there is an environment
    ids: list[int] = field(default_factory=list)
    actions: list[tuple[int, Completion]] = field(default_factory=list)  # each with its start in `ids`
    out_of_room: bool = False

    def act(self, action: Completion) -> None:
        self.actions.append((len(self.ids), action))
        self.ids += action.ids

    def completion(self) -> Completion:
        return Completion(
            tuple(self.ids),
            tuple(value for _, action in self.actions for value in action.logprobs),
            tuple(value for _, action in self.actions for value in action.entropies),
            self.out_of_room or any(action.truncated for _, action in self.actions),
            tuple((start, start + len(action.ids)) for start, action in self.actions) if self.play else (),
        )


@dataclass(frozen=True)
class RolloutWorker:
    engine: Requests
    group_size: int
    folder: ModelFolder
    reward: Composite
    config: Config
    ranks: Ranks = field(default_factory=Ranks)

    def roll_out(
        self, prompts: Sequence[Prompt], stream: Stream, first: int = 0, step: int = 0, progress: Progress = None
    ) -> tuple[list[Group], Seconds]:
        """A scored group for each prompt, and the time spent on other work. Each rank does a share, and gets all.

        Randomness follows from `stream` and each prompt's number, counted from `first`. Rewards are told that `step`
        steps have been taken.
        """

        def own_share() -> tuple[list[Rollout], Seconds]:
            numbered = {first + index: prompts[index] for index in self.ranks.share(len(prompts))}
            seconds = {"reward": 0.0, "env": 0.0}
            with self.reward.scoring(step) as scoring:
                trajectories = self._generate(numbered, stream, scoring, seconds, progress)
                with _timed(seconds, "reward"):
                    verdicts = scoring.verdicts(len(trajectories))
            cases = [scoring.cases[trajectory.index] for trajectory in trajectories]
            return [
                Rollout(trajectory.completion(), case.response, verdict, case.episode)
                for trajectory, case, verdict in zip(trajectories, cases, verdicts, strict=True)
            ], seconds

        shares, size = self.ranks.gather(own_share), self.group_size
        rollouts = [rollout for share, _ in shares for rollout in share]
        groups = [Group(prompt, tuple(rollouts[at * size : (at + 1) * size])) for at, prompt in enumerate(prompts)]
        if self.reward.tools and self.ranks.main:
            self.reward.tools.watch(call for rollout in rollouts if rollout.episode for call in rollout.episode.calls)
        return groups, max((seconds for _, seconds in shares), key=lambda seconds: sum(seconds.values()))

    def _generate(
        self, prompts: dict[int, Prompt], stream: Stream, scoring: Scoring, seconds: Seconds, progress: Progress
    ) -> list[_Trajectory]:
        """Each turn samples an action for every live rollout, and then asks all their environments at once."""
        environments, size = self.reward.episodes, self.group_size
        numbers = [group * size + member for group in prompts for member in range(size)]

        def key(number: int, turn: int) -> int:
            names = ("turn", turn, number, 0) if environments else divmod(number, size)
            return stream_key(*stream, *names)

        trajectories = [_Trajectory(index, prompts[number // size]) for index, number in enumerate(numbers)]
        if environments:
            seeds = [stream_key(*stream, number) % 2**32 for number in numbers]
            with _timed(seconds, "env"):
                plays = environments.start([trajectory.prompt.problem for trajectory in trajectories], seeds)
            for trajectory, play in zip(trajectories, plays, strict=True):
                trajectory.play = play
        requests = [
            request
            for group, prompt in prompts.items()
            for request in self.engine.add(prompt.ids, [key(group * size + member, 0) for member in range(size)])
        ]
        live = dict(zip(requests, zip(numbers, trajectories, strict=True), strict=True))

        def end(request: int) -> None:
            self.engine.release(request)
            self._score(live.pop(request)[1], scoring)

        def score() -> None:
            with _timed(seconds, "reward"):
                self.reward.dispatcher.advance()

        max_turns = self.config.env.max_turns
        for turn in range(1, max_turns + 1):
            while self.engine.busy:
                for request, action in self.engine.step(meanwhile=score).items():
                    live[request][1].act(action)
                    if not environments:
                        end(request)
                if progress:
                    progress(len(numbers) - len(live))
            if not (environments and live):
                break

            plays = [trajectory.play for _, trajectory in live.values() if trajectory.play]
            actions, last = [self._action(trajectory) for _, trajectory in live.values()], turn == max_turns
            with _timed(seconds, "env"):
                environments.step(plays, actions, last)
            for (request, (number, trajectory)), play in zip(list(live.items()), plays, strict=True):
                if not last and (ids := self._append(trajectory, play.turns[-1])) is not None:
                    self.engine.extend(request, ids, key(number, turn), self._cap(trajectory, 0))
                else:
                    end(request)
        if progress:
            progress(len(numbers))
        return trajectories

    def _action(self, trajectory: _Trajectory) -> Action:
        """One that was cut off calls no tool: it is truncated, and not malformed."""
        tokenizer, problem, (start, action) = self.folder.tokenizer, trajectory.prompt.problem, trajectory.actions[-1]
        text, opened = problem.prefill * (start == 0) + tokenizer.decode(action.ids), None
        if start and bool(final_tag(tokenizer.decode(trajectory.ids[:start][-32:]))) != problem.in_reasoning:
            opened = not problem.in_reasoning  # a prefill opens only the first turn's reasoning
        calls = tokenizer.tool_calls(text, problem, opened) if self.reward.tools and not action.truncated else ()
        return Action(text, calls, opened)

    def _append(self, trajectory: _Trajectory, turn: Turn) -> list[int] | None:
        """The observation's ids. None if there is none, or if no action would fit after them."""
        if turn.observation is None:
            return None
        config, prompt = self.config, trajectory.prompt
        ids = self.folder.tokenizer.encode_turn(turn, trajectory.actions[-1][1].ids, prompt.problem, config.prompt)
        if config.env.shared_cap and len(trajectory.ids) + len(ids) >= config.rollout.max_new_tokens:
            return None  # as in TRL, this is no truncation
        trajectory.out_of_room = not self._cap(trajectory, len(ids))
        if trajectory.out_of_room:
            return None
        trajectory.ids += ids
        return ids

    def _cap(self, trajectory: _Trajectory, more: int) -> int:
        return self.config.action_cap(len(trajectory.ids) + more, self.folder.spec.context - len(trajectory.prompt.ids))

    def _score(self, trajectory: _Trajectory, scoring: Scoring) -> None:
        problem, ids = trajectory.prompt.problem, tuple(trajectory.ids)

        def played(episode: Episode, outcome: Verdict) -> None:
            sampled = sum(len(action.ids) for _, action in trajectory.actions)
            scoring.add(trajectory.index, Case(episode.transcript, problem, ids, episode, outcome, sampled))

        if self.reward.episodes and trajectory.play:
            self.reward.episodes.finish(trajectory.play, played)
        else:
            scoring.add(trajectory.index, Case(problem.prefill + self.folder.tokenizer.decode(ids), problem, ids))


@contextmanager
def _timed(seconds: Seconds, name: str) -> Iterator[None]:
    began = time.perf_counter()
    yield
    seconds[name] += time.perf_counter() - began


def cache_shape(config: Config, prompts: Sequence[Prompt], count: int, group_size: int) -> CacheShape:
    """Groups for `count` of these prompts, at their longest."""
    longest, episodes = max(prompts, key=lambda prompt: len(prompt.ids)), config.env.has_turns
    suffix = config.env.max_tokens if episodes else config.rollout.max_new_tokens
    return CacheShape(count * group_size, count, len(longest.ids), suffix, episodes, longest.problem.origin)


def sampling_rule(config: Config, folder: ModelFolder, temperature: float) -> Sampling:
    rollout, tokenizer = config.rollout, folder.tokenizer
    return Sampling(
        temperature=temperature,
        top_p=rollout.top_p,
        logprob_temperature=config.logprob_temperature,
        stop_ids=tokenizer.stop_ids,
        max_new_tokens=rollout.max_new_tokens,
        stop=StopStrings(rollout.stop, tokenizer.decode) if rollout.stop else None,
        speculate=rollout.speculate,
        top_k=rollout.top_k,
    )
