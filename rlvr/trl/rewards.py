"""Calls a script's reward functions with what TRL gives them, and keeps what they return for TRL's metrics."""

import inspect
import math
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import product
from typing import Any

import torch

from rlvr.distributed import Ranks
from rlvr.errors import UserError
from rlvr.types import REASONING_MARKS, Case, Episode, Verdict
from rlvr.user_code import by_keyword, name_of, parameters_of

_NOT_COLUMNS = ("prompt", "completion", "completion_ids")


@dataclass
class Scored:
    """A batch, as the reward functions saw it."""

    completion_ids: list[list[int]] = field(default_factory=list)
    lengths: list[int] = field(default_factory=list)  # without the tools' results
    failures: list[list[bool]] = field(default_factory=list)  # with tools, whether each call of each completion failed
    scores: dict[int, list[Any]] = field(default_factory=lambda: defaultdict(list))  # by the function's place
    logged: dict[str, list[float]] = field(default_factory=lambda: defaultdict(list))  # through `log_metric`

    def table(self) -> torch.Tensor:
        """[completions, functions], with NaN where a function does not apply."""
        columns = [[math.nan if score is None else float(score) for score in scores] for scores in self.scores.values()]
        return torch.tensor(columns, dtype=torch.float64).T


class Rewards:
    def __init__(
        self, functions: Any, weights: Sequence[float] | None, tokenizer: Any, state: Callable[[], Any]
    ) -> None:
        self._functions = list(functions) if isinstance(functions, list | tuple) else [functions]
        if functions is None or not self._functions:
            raise UserError("reward_funcs is empty. Give at least one reward function.")
        if odd := [given for given in self._functions if isinstance(given, torch.nn.Module) or not callable(given)]:
            raise UserError(
                f"reward_funcs has {odd[0] if isinstance(odd[0], str) else f'a {type(odd[0]).__name__}'}, and rlvr.trl "
                "does not support reward models. Call the model in a reward function of your own."
            )
        self.weights = [1.0] * len(self._functions) if weights is None else list(weights)
        if len(self.weights) != len(self._functions):
            raise UserError(
                f"There are {len(self._functions)} reward_funcs and {len(self.weights)} reward_weights. "
                "Give a weight for each function."
            )
        self.names = [name_of(function) for function in self._functions]
        self._tokenizer, self._state, self._scored = tokenizer, state, Scored()

    def adapted(self) -> tuple[list[Callable[..., Any]], list[float]]:
        """For `rlvr.train`. A function of weight 0 pays 0 at weight 1: in TRL it keeps a sample in its baseline."""
        return list(map(self._adapted, range(len(self.weights)))), [weight or 1.0 for weight in self.weights]

    def take(self, ranks: Ranks) -> Scored:
        """What all ranks have scored since the last call."""
        own, self._scored, whole = self._scored, Scored(), Scored()
        for share in ranks.gather(lambda: replace(own, scores=dict(own.scores), logged=dict(own.logged))):
            whole.completion_ids += share.completion_ids
            whole.lengths += share.lengths
            whole.failures += share.failures
            for place in sorted(share.scores):
                whole.scores[place] += share.scores[place]
            for name, values in share.logged.items():
                whole.logged[name] += values
        return whole

    def _adapted(self, place: int) -> Callable[..., Any]:
        function = self._functions[place]
        call, asks_reasoning = by_keyword(self.names[place], function), "in_reasoning" in parameters_of(function)

        def reward(
            columns: list[dict[str, Any]],
            completion_ids: list[list[int]],
            rlvr_cases: list[Case],
            log_metric: Any,
            in_reasoning: Any = None,
        ) -> Any:
            scored = self._scored
            episodes = [case.episode for case in rlvr_cases if case.episode and case.problem.tools]
            if place == 0:
                scored.completion_ids += completion_ids
                scored.lengths += [case.sampled or len(case.ids) for case in rlvr_cases]
                scored.failures += [[call.error is not None for call in episode.calls] for episode in episodes]

            def log(name: str, value: float) -> None:
                log_metric(name, value)
                scored.logged[name].append(float(value))

            def kept(scores: Any) -> Any:
                scores = list(scores) if isinstance(scores, Iterator) else scores
                scores = scores.tolist() if hasattr(scores, "tolist") else scores
                if not isinstance(scores, list | tuple):
                    return scores  # to be refused, with the function's name
                scored.scores[place] += scores
                return scores if self.weights[place] else [_unpaid(f"unpaid_{place}", score) for score in scores]

            async def awaited(reply: Awaitable[Any]) -> Any:
                return kept(await reply)

            told = {"in_reasoning": in_reasoning} if in_reasoning and asks_reasoning else {}
            if episodes:
                told["completions"] = list(map(_messages, episodes, (case.problem.in_reasoning for case in rlvr_cases)))
            reply = call(**self._keywords(columns, completion_ids) | told, log_metric=log)
            return awaited(reply) if inspect.isawaitable(reply) else kept(reply)

        # It is called by its own signature, and known to the run's manifest by the script's name and code.
        while isinstance(function, partial):
            function = function.func
        vars(reward).update(
            __signature__=inspect.signature(reward), __wrapped__=getattr(function, "__func__", function)
        )
        reward.__name__ = self.names[place]
        return reward

    def _keywords(self, rows: Sequence[dict[str, Any]], completion_ids: list[list[int]]) -> dict[str, Any]:
        texts = self._tokenizer.batch_decode(completion_ids, skip_special_tokens=True)
        names = dict.fromkeys(name for row in rows for name in row if name not in (*_NOT_COLUMNS, "log_metric"))
        return {
            **{name: [row.get(name) for row in rows] for name in names},
            "prompts": [row["prompt"] for row in rows],
            "completions": [
                text if isinstance(row["prompt"], str) else [{"role": "assistant", "content": text}]
                for row, text in zip(rows, texts, strict=True)
            ],
            "completion_ids": [list(ids) for ids in completion_ids],
            "trainer_state": self._state(),
            "log_extra": lambda column, values: None,  # for TRL's table of completions, which we do not have
        }


def _messages(episode: Episode, in_reasoning: bool) -> list[dict[str, Any]]:
    """With tools TRL parses each turn, and its reasoning then stands apart."""
    messages = episode.messages
    for message, (opening, closing) in product(messages, REASONING_MARKS):
        thought, closed, content = message["content"].partition(closing)
        if message["role"] == "assistant" and closed and (in_reasoning or thought.lstrip().startswith(opening)):
            message.update(reasoning_content=thought.lstrip().removeprefix(opening).strip(), content=content.lstrip())
    return messages


def _unpaid(name: str, score: Any) -> Verdict | None:
    if score is None or score != score:  # NaN, of whichever library
        return None
    return Verdict(0.0, "correct", success=True, monitors={name: score})
