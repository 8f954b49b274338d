"""A user's own reward: `f(response, task) -> float`, named by its import path."""

import copy
from dataclasses import replace

from rlvr.errors import excerpt
from rlvr.rewards.extraction import last_box
from rlvr.types import Problem, Verdict
from rlvr.user_code import Call, import_callable, source_hash


class FunctionReward:
    needs_reference = False
    reads_transcripts = True

    def __init__(self, path: str, key: str = "reward.function") -> None:
        self._path, self._function = path, import_callable(key, path)
        self.contract = {"name": "function", "path": path, "source_hash": source_hash(path, self._function)}

    def fault(self, problem: Problem) -> str | None:
        return None

    def score(self, response: str, problem: Problem) -> Verdict:
        call = Call(self._path, f"{problem.origin}, with the response {excerpt(response)}")
        value = call(lambda: self._function(response, copy.deepcopy(problem.row)))
        verdict = call.verdict(value)
        return verdict if isinstance(value, Verdict) else replace(verdict, extracted=last_box(response))
