"""The settings of a run, and the values they may take. Defaults are in `configs/`."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from rlvr.errors import UserError

PLACEHOLDER = "{problem}"
MAX_GROUP_SIZE = 4096
MAX_PROMPTS_PER_STEP = 65_536


def _require(holds: bool, key: str, value: object, rule: str) -> None:
    if not holds:
        raise UserError(f"{key}={value} is not possible: it must be {rule}.")


def _at_least(minimum: int, key: str, value: float) -> None:
    _require(value >= minimum, key, value, f"{minimum} or more")


def _positive(key: str, value: float) -> None:
    _require(value > 0, key, value, "above 0")


@dataclass(frozen=True)
class ModelConfig:
    name: str
    revision: str | None
    dtype: Literal["auto", "float32", "bfloat16"]


@dataclass(frozen=True)
class DataConfig:
    name: Literal["math", "math500", "gsm8k", "arithmetic"]
    path: str | None
    hub: str | None
    dev_path: str | None
    sealed: tuple[str, ...]
    prompt_field: str | None
    answer_field: str | None
    shuffle: bool
    on_bad_row: Literal["refuse", "drop"]
    on_overlap: Literal["refuse", "drop"]

    def __post_init__(self) -> None:
        if self.path and self.hub:
            raise UserError("data.path and data.hub each name the problems to use. Set one of them.")
        if self.dev_path and not (self.path or self.hub):
            raise UserError("data.dev_path goes with data.path or data.hub; a preset has its own development set.")


@dataclass(frozen=True)
class Example:
    problem: str
    response: str


@dataclass(frozen=True)
class PromptConfig:
    template: str
    chat: bool
    examples: tuple[Example, ...]
    file: str | None = None  # the command line reads it into `template`, so a run stores the text

    def __post_init__(self) -> None:
        if PLACEHOLDER not in self.template:
            raise UserError(f"prompt.template has no {PLACEHOLDER}. Put it where the problem's text goes.")
        if self.examples and not self.chat:
            raise UserError(
                "prompt.examples are earlier chat turns, but prompt.chat is false. "
                "For a plain prompt, set prompt.examples=[] and write them into prompt.template."
            )


@dataclass(frozen=True)
class RolloutConfig:
    group_size: int
    temperature: float
    top_p: float
    max_new_tokens: int
    cache_gib: float | None
    cuda_graphs: bool
    kernels: Literal["auto", "torch"]

    def __post_init__(self) -> None:
        _require(
            2 <= self.group_size <= MAX_GROUP_SIZE,
            "rollout.group_size",
            self.group_size,
            f"from 2 to {MAX_GROUP_SIZE}, since a rollout is judged against the others in its group",
        )
        _require(
            self.temperature >= 1e-4,
            "rollout.temperature",
            self.temperature,
            "0.0001 or more, since identical rollouts carry no signal",
        )
        _require(0 < self.top_p <= 1, "rollout.top_p", self.top_p, "above 0 and at most 1")
        _at_least(1, "rollout.max_new_tokens", self.max_new_tokens)
        if self.cache_gib is not None:
            _positive("rollout.cache_gib", self.cache_gib)


@dataclass(frozen=True)
class RewardConfig:
    version: int
    function: str | None
    allow_change: bool


@dataclass(frozen=True)
class TrainConfig:
    steps: int
    prompts_per_step: int
    micro_batch_tokens: int | None
    recompute: bool | None

    def __post_init__(self) -> None:
        _at_least(1, "train.steps", self.steps)
        _require(
            1 <= self.prompts_per_step <= MAX_PROMPTS_PER_STEP,
            "train.prompts_per_step",
            self.prompts_per_step,
            f"from 1 to {MAX_PROMPTS_PER_STEP}",
        )
        if self.micro_batch_tokens is not None:
            _at_least(1, "train.micro_batch_tokens", self.micro_batch_tokens)


@dataclass(frozen=True)
class LossConfig:
    name: Literal["reinforce"]
    tempered: bool
    mask_truncated: bool


@dataclass(frozen=True)
class OptimConfig:
    lr: float
    weight_decay: float
    max_grad_norm: float
    master_weights: bool

    def __post_init__(self) -> None:
        _at_least(0, "optim.lr", self.lr)
        _at_least(0, "optim.weight_decay", self.weight_decay)
        _positive("optim.max_grad_norm", self.max_grad_norm)


@dataclass(frozen=True)
class EvalConfig:
    every: int
    samples: int
    temperature: float | None
    limit: int | None
    run: str | None
    split: Literal["auto", "train", "dev", "sealed"]
    unseal: bool
    k: tuple[int, ...]
    by: str | None
    baseline: str | None

    def __post_init__(self) -> None:
        _at_least(0, "eval.every", self.every)
        _require(1 <= self.samples <= MAX_GROUP_SIZE, "eval.samples", self.samples, f"from 1 to {MAX_GROUP_SIZE}")
        if self.temperature is not None:
            greedy = self.temperature == 0 and self.samples == 1
            rule = "0.0001 or more, or 0 for one greedy sample"
            _require(greedy or self.temperature >= 1e-4, "eval.temperature", self.temperature, rule)
        if self.limit is not None:
            _at_least(1, "eval.limit", self.limit)
        rule = f"from 1 to eval.samples={self.samples}, since pass@k has no unbiased estimate from fewer samples"
        _require(all(1 <= k <= self.samples for k in self.k), "eval.k", list(self.k), rule)


@dataclass(frozen=True)
class RunConfig:
    dir: str | None


@dataclass(frozen=True)
class CheckpointConfig:
    every: int
    keep: int

    def __post_init__(self) -> None:
        _at_least(0, "checkpoint.every", self.every)
        _at_least(1, "checkpoint.keep", self.keep)


@dataclass(frozen=True)
class WandbConfig:
    mode: Literal["auto", "online", "offline", "disabled"]
    project: str


@dataclass(frozen=True)
class Config:
    seed: int
    device: str
    deterministic: bool
    resume: str | None
    model: ModelConfig
    data: DataConfig
    prompt: PromptConfig
    rollout: RolloutConfig
    reward: RewardConfig
    train: TrainConfig
    loss: LossConfig
    optim: OptimConfig
    eval: EvalConfig
    run: RunConfig
    checkpoint: CheckpointConfig
    wandb: WandbConfig

    @property
    def logprob_temperature(self) -> float:
        """The temperature at which both sampler and trainer state log-probabilities."""
        return self.rollout.temperature if self.loss.tempered else 1.0

    @property
    def eval_temperature(self) -> float:
        if self.eval.temperature is not None:
            return self.eval.temperature
        return self.rollout.temperature if self.eval.samples > 1 else 0.0

    @property
    def shuffle_seed(self) -> int | None:
        return self.seed if self.data.shuffle else None


def flatten(tree: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested mappings as one mapping with dotted keys."""
    flat: dict[str, Any] = {}
    for key, value in tree.items():
        flat |= flatten(value, f"{prefix}{key}.") if isinstance(value, Mapping) else {f"{prefix}{key}": value}
    return flat


def nest(flat: Mapping[str, Any]) -> dict[str, Any]:
    """The inverse of `flatten`, for a config's two levels."""
    tree: dict[str, Any] = {}
    for key, value in flat.items():
        section, dot, name = key.partition(".")
        (tree.setdefault(section, {}) if dot else tree)[name or key] = value
    return tree
