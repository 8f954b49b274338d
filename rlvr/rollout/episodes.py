"""Plays episodes side by side: every turn samples one action for each that is still going."""

from collections.abc import Callable, Sequence

from rlvr.config import Config
from rlvr.engine.scheduler import Sampler
from rlvr.envs.environment import Environments, Play
from rlvr.kernels.random import stream_key
from rlvr.models.folder import ModelFolder
from rlvr.types import Completion, Prompt, Rollout

Stream = tuple[int | str, ...]


def play_episodes(
    sampler: Sampler,
    prompts: Sequence[Prompt],
    numbers: Sequence[int],
    stream: Stream,
    environments: Environments,
    folder: ModelFolder,
    config: Config,
    progress: Callable[[int], None] | None,
) -> list[Rollout]:
    """One episode for each prompt, with its environment's verdict. The sampler's groups are of one."""
    episodes = [
        _Trajectory(prompt, Play(environments, prompt.problem, stream_key(*stream, number) % 2**32), folder, config)
        for prompt, number in zip(prompts, numbers, strict=True)
    ]
    live = list(zip(numbers, episodes, strict=True))
    for turn in range(config.env.max_turns):
        contexts = [(*each.prompt.ids, *each.ids) for _, each in live]
        actions = sampler.sample(contexts, (*stream, "turn", turn), numbers=[number for number, _ in live])
        last = turn == config.env.max_turns - 1
        live = [pair for pair, (action,) in zip(live, actions, strict=True) if pair[1].act(action, last)]
        if not live:
            break
        if progress:
            progress(len(episodes) - len(live))
    return [each.finish() for each in episodes]


class _Trajectory:
    """Ids are only ever appended, so the trainer sees each action after exactly what the sampler saw."""

    def __init__(self, prompt: Prompt, play: Play, folder: ModelFolder, config: Config) -> None:
        self.prompt, self._play, self._tokenizer = prompt, play, folder.tokenizer
        self._chat = folder.tokenizer.is_chat(config.prompt, prompt.problem.messages), config.prompt.thinking
        # Another turn is taken only if an action of full length would fit.
        self._room = min(config.env.max_tokens, folder.spec.context - len(prompt.ids)) - config.rollout.max_new_tokens
        self.ids: list[int] = []
        self._actions: list[tuple[int, Completion]] = []
        self._out_of_room = False

    def act(self, action: Completion, last: bool) -> bool:
        """Returns whether the episode goes on."""
        self._actions.append((len(self.ids), action))
        self.ids += action.ids
        observation = self._play.step(self._tokenizer.decode(action.ids))
        if observation is None or last:
            return False
        ids = self._tokenizer.encode_observation(observation, action.ids, *self._chat)
        self._out_of_room = len(self.ids) + len(ids) > self._room
        if not self._out_of_room:
            self.ids += ids
        return not self._out_of_room

    def finish(self) -> Rollout:
        episode, verdict = self._play.finish()
        completion = Completion(
            tuple(self.ids),
            tuple(value for _, each in self._actions for value in each.logprobs),
            tuple(value for _, each in self._actions for value in each.entropies),
            self._out_of_room or any(each.truncated for _, each in self._actions),
            tuple((start, start + len(each.ids)) for start, each in self._actions),
        )
        return Rollout(completion, episode.transcript, verdict, episode)
