"""What a manifest, a checkpoint's record and a line of a log must hold for this release to rely on them."""

from typing import Any

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator


class Shape(BaseModel):
    model_config = ConfigDict(strict=True)  # keys that are not named are let through


class _Hashed(Shape):
    problems: int
    sha256: str


class _Splits(Shape):
    train: _Hashed
    dev: _Hashed


class _Model(Shape):
    name: str
    commit: str | None
    sha256: str | None


class _Sizes(Shape):
    cache_gib: float | None
    micro_batch_tokens: int
    recompute: bool


class _Setup(Shape):
    reward: dict[str, Any]
    device: str
    device_name: str
    sizes: _Sizes
    reading: int = 1
    stop_ids: list[int] = []
    data_sources: list[dict[str, str]] = []
    dropped_rows: list[dict[str, str]] = []


class _Resume(_Setup):
    step: int
    changed: dict[str, Any]
    data: _Splits | None = None
    sealed: _Hashed | None = None
    reread: list[str] = []


class Manifest(_Setup):
    run_id: str
    command: str
    config: dict[str, Any]
    model: _Model
    data: _Splits
    sealed: _Hashed
    resumes: list[_Resume]
    finished: list[int] = []
    ended_by: str | None = None


class CheckpointRecord(Shape):
    step: int
    run_id: str
    files: dict[str, dict[str, int]]
    evaluations: int = 0
    optimizer_freed: bool = False


class StepLine(Shape):
    step: int


class MetricsLine(StepLine):
    rounds: int = 1


class EvalLine(StepLine):
    accuracy: float | None = None
    reward_mean: float | None = None
    loss: float | None = None  # all that rlvr sft has where nothing can be scored

    @model_validator(mode="after")
    def _measures_something(self) -> "EvalLine":
        if self.loss is None and None in (self.accuracy, self.reward_mean):
            raise ValueError
        return self


class _Score(Shape):
    reward: float
    reason: str


class _ToolCall(Shape):
    model_config = ConfigDict(extra="forbid")

    name: str
    arguments: str
    start: int
    id: str | None
    error: str | None
    result: str | None


class _Turn(Shape):
    action: str
    observation: str | None
    reward: float
    potential: float
    start: int
    end: int
    calls: list[_ToolCall] = []
    messages: list[dict[str, str]] = []


class RolloutLine(StepLine, _Score):
    group: int
    origin: str
    problem: str
    messages: list[list[str]] = []
    response: str
    reference: str | None
    extracted: str | None
    unevaluated: bool
    success: bool
    components: dict[str, _Score] = {}
    monitors: dict[str, _Score] = {}
    truncated: bool
    prompt_ids: list[int]
    completion_ids: list[int]
    seed: int = 0
    turns: list[_Turn] = []


def misshapen(value: object, shape: type[BaseModel]) -> str | None:
    """What is wrong with `value`, in words, or None if nothing is."""
    try:
        shape.model_validate(value)
    except ValidationError as error:
        return f"{'.'.join(map(str, error.errors()[0]['loc'])) or 'its content'} is missing or altered"
    return None
