"""A user's reward function, in our form, TRL's or verl's. The names of its parameters tell which."""

import copy
import inspect
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, repeat
from statistics import fmean
from typing import Any

from rlvr.concurrency import Job, is_async
from rlvr.errors import UserError, excerpt
from rlvr.rewards.extraction import last_box
from rlvr.types import NOT_APPLICABLE, Case, Problem, Verdict
from rlvr.user_code import Call, UserFunction, by_keyword, parameters_of

_VERL_KEYWORDS = ("data_source", "solution_str", "ground_truth", "extra_info")


@dataclass(frozen=True)
class TrainerState:
    """What TRL's reward functions read of `trainer_state`."""

    global_step: int
    max_steps: int


class FunctionReward:
    """`f(response, task)`. Scoring has two halves, so that the calls of several rewards can be in flight together."""

    needs_reference = False
    takes_rounds = False  # if not, a job is of one case

    def __init__(self, code: UserFunction) -> None:
        self._name, self._function = code.name, code.function
        self.contract = {"name": "function", "path": code.path, "source_hash": code.source_hash}
        self.is_async = is_async(code.function)

    def fault(self, problem: Problem) -> str | None:
        return None

    def job(self, cases: Sequence[Case], state: TrainerState) -> Job:
        (case,) = cases
        return self._call(case), partial(self._function, case.response, copy.deepcopy(case.problem.row))

    def verdicts(self, cases: Sequence[Case], reply: Any) -> list[Verdict]:
        return [self._verdict(cases[0], reply)]

    def _verdict(self, case: Case, reply: Any) -> Verdict:
        verdict = self._call(case).verdict(reply)
        return verdict if isinstance(reply, Verdict) else replace(verdict, extracted=last_box(case.response))

    def _call(self, case: Case) -> Call:
        return Call(self._name, f"{case.problem.origin}, with the response {excerpt(case.response)}")


class VerlReward(FunctionReward):
    """`f(data_source, solution_str, ground_truth, extra_info=None)`, which returns a number or a dict with `score`."""

    def __init__(self, code: UserFunction) -> None:
        super().__init__(code)
        self._function = by_keyword(code.name, code.function, _VERL_KEYWORDS)

    def job(self, cases: Sequence[Case], state: TrainerState) -> Job:
        (case,) = cases
        row = copy.deepcopy(case.problem.row)
        nested = row["reward_model"] if isinstance(row.get("reward_model"), Mapping) else row
        return self._call(case), partial(
            self._function,
            data_source=row.get("data_source", case.problem.source or None),
            solution_str=case.response,
            ground_truth=nested.get("ground_truth", case.problem.reference),
            extra_info=row.get("extra_info") or {},
        )

    def _verdict(self, case: Case, reply: Any) -> Verdict:
        if not isinstance(reply, Mapping):
            return super()._verdict(case, reply)
        if "score" not in reply:
            raise self._call(case).refusal(reply, "a number, or a dict that has one as its score")
        extras = {name: value for name, value in reply.items() if name != "score"}
        return replace(super()._verdict(case, reply["score"]), components=_logged(self._call(case), extras))


class TrlReward(FunctionReward):
    """`f(prompts, completions, **columns)`, called once for a round of rollouts, since it may compare siblings."""

    takes_rounds = True

    def __init__(self, code: UserFunction) -> None:
        super().__init__(code)
        self._function = by_keyword(code.name, code.function)
        self._asks_reasoning = "in_reasoning" in parameters_of(code.function)  # as `boxed_reward` does
        self._asks_cases = "rlvr_cases" in parameters_of(code.function)  # as `rlvr.trl` does, for its metrics
        self._metrics: dict[str, list[float]] = {}

    def job(self, cases: Sequence[Case], state: TrainerState) -> Job:
        rows = [copy.deepcopy(case.problem.row) for case in cases]
        self._metrics = {}
        keywords = {
            **{name: [row.get(name) for row in rows] for name in dict.fromkeys(name for row in rows for name in row)},
            "prompts": [_prompt(case.problem) for case in cases],
            "completions": list(map(_completion, cases)),
            "completion_ids": [list(case.ids) for case in cases],
            "trainer_state": state,
            "log_metric": lambda name, value: self._metrics.setdefault(name, []).append(float(value)),
            "log_extra": lambda column, values: None,  # for TRL's table of completions, which we do not have
        }
        if self._asks_reasoning and any(opened := [case.problem.in_reasoning for case in cases]):
            keywords["in_reasoning"] = opened
        if self._asks_cases:
            keywords["rlvr_cases"] = cases
        given = {name: value for name, value in keywords.items() if name not in ("prompt", "completion")}
        return self._round(cases), partial(self._function, **given)

    def verdicts(self, cases: Sequence[Case], reply: Any) -> list[Verdict]:
        call, scores = self._round(cases), reply.tolist() if hasattr(reply, "tolist") else reply
        if not isinstance(scores, list | tuple):
            raise call.refusal(scores, "a list with a number for each completion")
        if len(scores) != len(cases):
            raise call.refusal(scores, f"a number for each of the {len(cases)} completions, not {len(scores)}")
        logged = _logged(call, {name: fmean(values) for name, values in self._metrics.items()})
        return [
            NOT_APPLICABLE
            if _is_missing(score)
            else replace(verdict := self._verdict(case, score), components={**logged, **verdict.components})
            for case, score in zip(cases, scores, strict=True)
        ]

    def _round(self, cases: Sequence[Case]) -> Call:
        return Call(self._name, f"the {len(cases)} completions that begin with those of {cases[0].problem.origin}")


def function_reward(code: UserFunction) -> FunctionReward:
    parameters = parameters_of(code.function)
    if "solution_str" in parameters:
        return VerlReward(code)
    only_keywords = [parameter.kind for parameter in parameters.values()] == [inspect.Parameter.VAR_KEYWORD]
    if only_keywords or parameters.keys() & {"completions", "completion_ids", "prompts"}:
        return TrlReward(code)
    try:
        inspect.Signature(list(parameters.values())).bind("response", "task")
    except TypeError:
        raise UserError(
            f"The reward {code.name} takes ({', '.join(parameters)}). Write it as f(response, task), as TRL's "
            "f(completions, **kwargs), or as verl's f(data_source, solution_str, ground_truth, extra_info=None)."
        ) from None
    return FunctionReward(code)


def _prompt(problem: Problem) -> str | list[dict[str, Any]]:
    messages = problem.messages or ((("user", problem.text),) if problem.tools else ())
    turns = zip(messages, chain(copy.deepcopy(problem.message_extras), repeat({})), strict=False)
    return [{"role": role, "content": content, **extras} for (role, content), extras in turns] or problem.text


def _completion(case: Case) -> str | list[dict[str, Any]]:
    """As in TRL, a prompt that is a chat is answered by messages. One that offers tools is always a chat."""
    if not (case.problem.messages or case.problem.tools):
        return case.response
    return case.episode.messages if case.episode else [{"role": "assistant", "content": case.response}]


def _is_missing(score: Any) -> bool:
    score = score.item() if getattr(score, "ndim", None) == 0 else score
    return score is None or (isinstance(score, float) and math.isnan(score))


def _logged(call: Call, values: Mapping[Any, Any]) -> dict[str, Verdict]:
    """The numbers among what a reward reports on the side."""
    numbers = {name: value for name, value in values.items() if isinstance(value, int | float) and math.isfinite(value)}
    return {re.sub(r"\W", "_", str(name)): call.verdict(value) for name, value in numbers.items()}
