"""The algorithm's settings."""

from dataclasses import dataclass
from typing import Literal

from rlvr.config.checks import at_least, positive, require, within
from rlvr.errors import UserError

MAX_GROUP_SIZE = 4096
MAX_PROMPTS_PER_STEP = 65_536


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
        require(
            2 <= self.group_size <= MAX_GROUP_SIZE,
            "rollout.group_size",
            self.group_size,
            f"from 2 to {MAX_GROUP_SIZE}, since a rollout is judged against the others in its group",
        )
        require(
            self.temperature >= 1e-4,
            "rollout.temperature",
            self.temperature,
            "0.0001 or more, since identical rollouts carry no signal",
        )
        require(0 < self.top_p <= 1, "rollout.top_p", self.top_p, "above 0 and at most 1")
        at_least(1, "rollout.max_new_tokens", self.max_new_tokens)
        if self.cache_gib is not None:
            positive("rollout.cache_gib", self.cache_gib)


@dataclass(frozen=True)
class TrainConfig:
    steps: int
    prompts_per_step: int
    micro_batch_tokens: int | None
    recompute: bool | None
    updates_per_batch: int = 1
    max_rounds: int = 1
    curriculum: bool = False
    revisit: float = 0.1

    def __post_init__(self) -> None:
        at_least(1, "train.steps", self.steps)
        within(1, MAX_PROMPTS_PER_STEP, "train.prompts_per_step", self.prompts_per_step)
        if self.micro_batch_tokens is not None:
            at_least(1, "train.micro_batch_tokens", self.micro_batch_tokens)
        at_least(1, "train.updates_per_batch", self.updates_per_batch)
        at_least(1, "train.max_rounds", self.max_rounds)
        require(0 < self.revisit <= 1, "train.revisit", self.revisit, "above 0 and at most 1")


@dataclass(frozen=True)
class LossConfig:
    name: str  # of the preset that the other keys start from
    tempered: bool
    mask_truncated: bool
    truncation_penalty: float = 0.0
    advantage_scale: Literal["group", "batch", "none"] = "group"
    ratio: Literal["none", "token", "sequence"] = "none"
    clip: Literal["none", "surrogate", "weight"] = "none"
    clip_low: float = 0.2
    clip_high: float = 0.2
    normaliser: Literal["rollouts", "length", "tokens", "cap"] = "rollouts"
    kl: float = 0.0
    importance_cap: float | None = None
    nucleus: bool = False

    def __post_init__(self) -> None:
        at_least(0, "loss.truncation_penalty", self.truncation_penalty)
        within(0, 1, "loss.clip_low", self.clip_low)
        at_least(0, "loss.clip_high", self.clip_high)
        at_least(0, "loss.kl", self.kl)
        if self.importance_cap is not None:
            at_least(1, "loss.importance_cap", self.importance_cap)
        if self.clip != "none" and self.ratio == "none":
            raise UserError(f"loss.clip={self.clip} has no ratio to clip. Set loss.ratio to token or sequence.")
        if self.nucleus and not self.tempered:
            raise UserError("loss.nucleus needs loss.tempered=true: the top-p set is that of the sampling temperature.")
        if self.mask_truncated and self.truncation_penalty:
            raise UserError("Truncated rollouts are either masked or penalised. Leave loss.truncation_penalty at 0.")


CROSS_ENTROPY = LossConfig("cross_entropy", tempered=False, mask_truncated=False, normaliser="tokens")


@dataclass(frozen=True)
class OptimConfig:
    lr: float
    weight_decay: float
    max_grad_norm: float
    master_weights: bool
    warmup_steps: int = 0
    decay: Literal["none", "linear", "cosine"] = "none"

    def __post_init__(self) -> None:
        at_least(0, "optim.lr", self.lr)
        at_least(0, "optim.weight_decay", self.weight_decay)
        positive("optim.max_grad_norm", self.max_grad_norm)
        at_least(0, "optim.warmup_steps", self.warmup_steps)


@dataclass(frozen=True)
class EnvConfig:
    name: str | None
    max_turns: int
    max_tokens: int
    advantages: Literal["episode", "turn"]
    discount: float
    shaping: float

    def __post_init__(self) -> None:
        within(1, 1000, "env.max_turns", self.max_turns)
        at_least(1, "env.max_tokens", self.max_tokens)
        require(0 < self.discount <= 1, "env.discount", self.discount, "above 0 and at most 1")
        at_least(0, "env.shaping", self.shaping)


@dataclass(frozen=True)
class SftConfig:
    target: Literal["solution", "answer", "steps", "rollouts"]
    solution_field: str | None
    rollouts: str | None

    def __post_init__(self) -> None:
        if (self.target == "rollouts") != (self.rollouts is not None):
            raise UserError("sft.target=rollouts and sft.rollouts=RUN go together. Set both, or neither.")
