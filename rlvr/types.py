"""The data that flows through the loop."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

# What stands in a config for a function, table or model that a script has passed in: `object:accuracy`.
OBJECT = "object:"

Record = Mapping[str, Any]  # a line of a log
Message = Mapping[str, Any]  # a turn of a chat, as a chat template takes it
Schema = Mapping[str, Any]  # describes a tool to the model
Advantage = tuple[float, ...]  # of a rollout: one for all its tokens, or one for each turn
Callback = Callable[[dict[str, Any]], object]
REASONING_NAMES = ("think", "thinking", "thought", "reasoning", "scratchpad", "seed:think")
# How models open and close a block of reasoning.
REASONING_MARKS = (
    *((f"<{name}>", f"</{name}>") for name in REASONING_NAMES),
    ("[THINK]", "[/THINK]"),
    ("◁think▷", "◁/think▷"),
    ("<|begin_of_thought|>", "<|end_of_thought|>"),
    ("<|START_THINKING|>", "<|END_THINKING|>"),
    ("<|channel|>analysis", "<|channel|>final"),
    ("<|channel>thought", "<channel|>"),
)
# A chat template that knows one of these is a reasoning model's.
TEMPLATE_MARKS = {tag: dict(REASONING_MARKS)[tag] for tag in ("<think>", "<thinking>", "<seed:think>", "[THINK]")}


@dataclass(frozen=True)
class Problem:
    text: str
    reference: str | None  # None only under a user's reward function
    row: Mapping[str, Any]  # the data row, as the file had it
    origin: str  # "problems.csv, row 14"
    messages: tuple[tuple[str, str], ...] = ()  # (role, content), if the row gave its prompt as a chat
    fields: tuple[tuple[str, str], ...] = ()  # (column, text) for each that the prompt's template names
    in_reasoning: bool = False  # the prompt, as the model reads it, ends inside an open reasoning block
    message_extras: tuple[Mapping[str, Any], ...] = ()  # each message's `tool_calls` and the like, if any has them
    ends_in_own_results: bool = False  # the messages end in tool results that the row's recorded answer goes on from
    source: str = ""  # what the row, or its file, is called in a mix of data; rewards and metrics may go by it
    prefill: str = ""  # the start of the response, which ends the prompt and which rewards see too
    note: str = ""  # what the reward adds to the problem in the prompt, such as the name of the function to write
    tools: tuple[Schema, ...] = ()  # that the prompt offers
    conversation: tuple[Message, ...] = ()  # that rlvr sft imitates as it is written. No prompt shows its replies.


@dataclass(frozen=True)
class Prompt:
    """A problem as the model reads it."""

    problem: Problem
    ids: tuple[int, ...]


@dataclass(frozen=True)
class Completion:
    """All that follows a prompt. Sampled ids are trained on as they are, never re-encoded from text."""

    ids: tuple[int, ...]  # with the stop token, if one was drawn
    logprobs: tuple[float, ...]  # of the sampled ids; empty for a text that was given
    entropies: tuple[float, ...]
    truncated: bool  # reached a length cap
    spans: tuple[tuple[int, int], ...] = ()  # in an episode, each action's start and end; between them are observations

    @property
    def actions(self) -> tuple[tuple[int, int], ...]:
        return self.spans or ((0, len(self.ids)),)

    @property
    def sampled(self) -> int:
        return sum(end - start for start, end in self.actions)


@dataclass(frozen=True)
class Verdict:
    """A reward with its reason. A reward function or an environment may return one in place of a number.

    Attributes:
        reward: The number that is trained on.
        reason: A short label, such as `"no_answer"`. The metrics count rollouts by it.
        extracted: The answer that was found in the response.
        unevaluated: Whether an expression, such as 2+2, earned the reward for a plain number.
        success: Whether the problem was wholly solved. By default, that is a reward of 1 or more.
        components: What the reward is made of, by name.
        monitors: Scores that are logged and never trained on, by name.
    """

    reward: float
    reason: str
    extracted: str | None = None
    unevaluated: bool = False
    success: bool | None = None
    components: Mapping[str, "Verdict"] = field(default_factory=dict, hash=False)
    monitors: Mapping[str, "Verdict"] = field(default_factory=dict, hash=False)

    @property
    def right(self) -> bool:
        return self.reward >= 1 if self.success is None else self.success

    @property
    def applies(self) -> bool:
        """If not, the reward has measured nothing, and its 0 counts in no mean or baseline."""
        return self.reason != NOT_APPLICABLE.reason


NOT_APPLICABLE = Verdict(0.0, "not_applicable")


@dataclass(frozen=True)
class ToolCall:
    name: str  # empty if the call is malformed
    arguments: str  # a JSON object
    start: int  # in the action's text
    id: str | None = None  # if the model gave it one
    error: str | None = None  # why it failed
    result: str | None = None  # what the model is shown; None if no turn was left, so that it was not run


@dataclass(frozen=True)
class Turn:
    action: str
    observation: str | None  # None if the environment ended the episode
    reward: float
    potential: float  # of the state before the action
    calls: tuple[ToolCall, ...] = ()  # that the action makes. The observation is then their results.
    messages: tuple[Message, ...] = ()  # the observation, if the environment gave it as turns of a chat
    in_reasoning: bool | None = None  # whether the action began in open reasoning, if that is not as the prompt ended

    @property
    def replies(self) -> list[Message]:
        """The observation as turns of a chat."""
        results: list[Message] = [
            {
                "role": "tool",
                "name": call.name,
                "content": call.result,
                **({"tool_call_id": call.id} if call.id else {}),
            }
            for call in self.calls
        ]
        return results or [*self.messages] or [{"role": "user", "content": self.observation or ""}]

    @property
    def message(self) -> Message:
        """The action as a turn of a chat."""
        calls = [call for call in self.calls if call.name]
        written = [
            {"type": "function", "function": {"name": call.name, "arguments": json.loads(call.arguments)}}
            for call in calls
        ]
        content = self.action[: calls[0].start].rstrip() if calls else self.action
        return {"role": "assistant", "content": content, **({"tool_calls": written} if calls else {})}


@dataclass(frozen=True)
class Episode:
    seed: int
    turns: tuple[Turn, ...]

    @property
    def calls(self) -> list[ToolCall]:
        """Those that were answered."""
        return [call for turn in self.turns for call in turn.calls if call.result is not None]

    @property
    def messages(self) -> list[dict[str, Any]]:
        """Up to the last action, as the model never read what followed it."""
        earlier = [message for turn in self.turns[:-1] for message in (turn.message, *turn.replies)]
        return [dict(message) for message in (*earlier, self.turns[-1].message)]

    @property
    def transcript(self) -> str:
        """Each line of an action follows `> `, and each of an observation `< `, so neither can pose as the other."""
        texts = (pair for turn in self.turns for pair in ((">", turn.action), ("<", turn.observation)))
        return "\n".join(
            f"{mark} {line}" for mark, text in texts if text is not None for line in text.splitlines() or [""]
        )


@dataclass(frozen=True)
class Case:
    """What a reward is shown of a rollout."""

    response: str  # of an episode, its transcript
    problem: Problem
    ids: tuple[int, ...] = ()
    episode: Episode | None = None
    outcome: Verdict | None = None  # of the episode, as its environment scored it
    sampled: int = 0  # how many of the ids are the model's own


@dataclass(frozen=True)
class Rollout:
    completion: Completion
    response: str  # of an episode, its transcript
    verdict: Verdict
    episode: Episode | None = None


@dataclass(frozen=True)
class Group:
    """All rollouts of one prompt."""

    prompt: Prompt
    rollouts: tuple[Rollout, ...]

    @property
    def rewards(self) -> list[float]:
        """Of the rollouts that a reward applied to."""
        return [rollout.verdict.reward for rollout in self.rollouts if rollout.verdict.applies]

    @property
    def right(self) -> int:
        return sum(rollout.verdict.right for rollout in self.rollouts)


@dataclass(frozen=True)
class TrainSample:
    """All that the learner knows of a rollout, or of a text to imitate."""

    prompt_ids: tuple[int, ...]
    ids: tuple[int, ...]  # that follow the prompt
    loss_mask: tuple[bool, ...]  # which of them are trained on: the model's own, and no observation's
    advantages: tuple[float, ...]  # one for each trained token
    logprobs: tuple[float, ...] = ()  # the sampler's, likewise; empty for a text that was given

    @property
    def length(self) -> int:
        """How many tokens are trained on."""
        return len(self.advantages)

    @classmethod
    def of(cls, prompt_ids: tuple[int, ...], completion: Completion, advantage: Advantage) -> "TrainSample":
        mask, advantages = [False] * len(completion.ids), list[float]()
        for turn, (start, end) in enumerate(completion.actions):
            mask[start:end] = [True] * (end - start)
            advantages += [advantage[min(turn, len(advantage) - 1)]] * (end - start)
        return cls(prompt_ids, completion.ids, tuple(mask), tuple(advantages), completion.logprobs)

    @classmethod
    def of_group(cls, group: Group, advantages: Sequence[Advantage], mask_truncated: bool) -> list["TrainSample"]:
        """A masked rollout has no token to train on, and still counts as one of the step's rollouts."""
        return [
            cls(group.prompt.ids, (), (), ())
            if mask_truncated and rollout.completion.truncated
            else cls.of(group.prompt.ids, rollout.completion, advantage)
            for rollout, advantage in zip(group.rollouts, advantages, strict=True)
        ]

    @classmethod
    def imitating(cls, prompt_ids: tuple[int, ...], completion: Completion) -> "TrainSample":
        return cls.of(prompt_ids, completion, (1.0,))


@dataclass(frozen=True)
class Objects:
    """What only Python can supply, by the name that the config has for each."""

    models: Mapping[str, Callable[[Path], None]] = field(default_factory=dict)  # each writes a Hugging Face folder
    data: Mapping[str, Any] = field(default_factory=dict)  # rows; for a preset, a function that makes its splits
    code: Mapping[str, Any] = field(default_factory=dict)  # rewards, environments, tools, advantages and losses
    callbacks: Sequence[Callback] = ()


def last_action(response: str, episode: Episode | None) -> str:
    """The last thing that the model wrote. A box that an observation shows is not its answer."""
    return episode.turns[-1].action if episode else response
