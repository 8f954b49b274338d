"""The algorithm's settings."""

from dataclasses import dataclass, field
from typing import Annotated, Literal

from annotated_types import Ge, Le
from pydantic import JsonValue, PlainValidator

from rlvr.config.values import (
    Count,
    Flag,
    Float,
    Int,
    Many,
    Natural,
    NonNegative,
    Positive,
    PositiveShare,
    Share,
    Text,
    must_be,
)
from rlvr.errors import UserError

MAX_TURNS = 1000
MAX_GROUP_SIZE = 4096
MAX_PROMPTS_PER_STEP = 65_536
MAX_DRAFT, MAX_STOP_STRINGS, MAX_STOP_LENGTH = 32, 64, 1000

_GROUP = must_be(
    f"from 2 to {MAX_GROUP_SIZE}, since a rollout is judged against the others in its group",
    lambda size: 2 <= size <= MAX_GROUP_SIZE,
)
_WARM = must_be("0.0001 or more, since identical rollouts carry no signal", lambda temperature: temperature >= 1e-4)
_STOPS = must_be(
    f"at most {MAX_STOP_STRINGS} strings, each of 1 to {MAX_STOP_LENGTH} characters",
    lambda stops: len(stops) <= MAX_STOP_STRINGS and all(0 < len(stop) <= MAX_STOP_LENGTH for stop in stops),
)
_BETAS = must_be(
    "two numbers, each 0 or more and below 1", lambda betas: len(betas) == 2 and all(0 <= beta < 1 for beta in betas)
)


def _draft_length(value: object) -> object:
    if value != "auto" and not (type(value) is int and 0 <= value <= MAX_DRAFT):
        raise ValueError(f"auto, or a whole number of draft tokens from 0 to {MAX_DRAFT}")
    return value


@dataclass(frozen=True)
class RolloutConfig:
    group_size: Annotated[Int, _GROUP] = 8
    temperature: Annotated[Float, _WARM] = 0.8
    top_p: PositiveShare = 0.9
    max_new_tokens: Count = 512
    top_k: Count | None = None
    stop: Annotated[Many[Text], _STOPS] = ()
    speculate: Annotated[Literal["auto"] | int, PlainValidator(_draft_length)] = "auto"
    cache_gib: Positive | None = None
    cuda_graphs: Flag = True
    kernels: Literal["auto", "torch"] = "auto"


@dataclass(frozen=True)
class TrainConfig:
    steps: Count = 50
    prompts_per_step: Annotated[Count, Le(MAX_PROMPTS_PER_STEP)] = 1
    micro_batch_tokens: Count | None = None
    recompute: Flag | None = None
    updates_per_batch: Count = 1
    minibatches: Count = 1
    split: Literal["groups", "rollouts"] = "groups"  # what minibatches are made of
    max_updates: Count | None = None  # optimiser steps in all, if the last step is to take fewer than the others
    max_minutes: Positive | None = None  # for each command that trains the run
    max_rounds: Count = 1
    curriculum: Flag = False
    revisit: PositiveShare = 0.1

    def __post_init__(self) -> None:
        if self.max_updates and -(-self.max_updates // self.updates_per_step) != self.steps:
            raise UserError(
                f"train.max_updates={self.max_updates} must end in the last of train.steps={self.steps}, each of "
                f"which takes {self.updates_per_step} optimiser steps. Change one of the two."
            )
        if self.split == "groups" and self.minibatches > self.prompts_per_step:
            raise UserError(
                f"train.minibatches={self.minibatches} splits a step's groups, and train.prompts_per_step gives it "
                f"{self.prompts_per_step}. Lower the first or raise the second."
            )

    @property
    def updates_per_step(self) -> int:
        return self.updates_per_batch * self.minibatches


@dataclass(frozen=True)
class LossConfig:
    name: Text = "reinforce"  # of the preset that the other keys start from
    tempered: Flag = True
    mask_truncated: Flag = False
    truncation_penalty: NonNegative = 0.0
    baseline: Literal["mean", "leave_one_out"] = "mean"
    advantage_scale: Literal["group", "batch", "none"] = "group"
    ratio: Literal["none", "token", "sequence"] = "none"
    clip: Literal["none", "surrogate", "weight"] = "none"
    clip_low: Share = 0.2
    clip_high: NonNegative = 0.2
    normaliser: Literal["rollouts", "length", "tokens", "mean_tokens", "cap"] = "rollouts"
    kl: NonNegative = 0.0
    kl_ratio: Flag = False
    importance_cap: Annotated[Float, Ge(1)] | None = None
    nucleus: Flag = False
    advantages: Text | None = None  # the user's own, in place of `baseline` and `advantage_scale`
    function: Text | None = None  # the user's own, in place of `ratio` and `clip`

    def __post_init__(self) -> None:
        if self.clip != "none" and self.ratio == "none":
            raise UserError(f"loss.clip={self.clip} has no ratio to clip. Set loss.ratio to token or sequence.")
        if self.nucleus and not self.tempered:
            raise UserError("loss.nucleus needs loss.tempered=true: the top-p set is that of the sampling temperature.")
        if self.mask_truncated and self.truncation_penalty:
            raise UserError("Truncated rollouts are either masked or penalised. Leave loss.truncation_penalty at 0.")


CROSS_ENTROPY = LossConfig("cross_entropy", tempered=False, normaliser="tokens")


# Those of transformers' schedulers that depend on the step alone.
Scheduler = Literal[
    "constant",
    "constant_with_warmup",
    "cosine",
    "cosine_warmup_with_min_lr",
    "cosine_with_min_lr",
    "cosine_with_restarts",
    "inverse_sqrt",
    "linear",
    "polynomial",
    "warmup_stable_decay",
]


@dataclass(frozen=True)
class OptimConfig:
    lr: NonNegative = 3e-6
    weight_decay: NonNegative = 0.0
    max_grad_norm: Positive = 1.0
    master_weights: Flag = True
    warmup_steps: Natural = 0
    decay: Literal["none", "linear", "cosine"] = "none"
    betas: Annotated[Many[Float], _BETAS] = (0.9, 0.999)
    state: Literal["float32", "8bit"] = "float32"
    eps: Positive = 1e-8
    weight_decay_on: Literal["all", "matrices"] = "all"
    scheduler: Scheduler | None = None
    scheduler_kwargs: dict[str, JsonValue] = field(default_factory=dict, hash=False)

    def __post_init__(self) -> None:
        if self.scheduler and self.decay != "none":
            raise UserError("optim.scheduler and optim.decay each lay out the learning rate. Set one of them.")
        if self.scheduler_kwargs and not self.scheduler:
            raise UserError("optim.scheduler_kwargs are for a scheduler of transformers. Name it with optim.scheduler.")


@dataclass(frozen=True)
class EnvConfig:
    name: Text | None = None
    tools: Many[Text] = ()  # import paths of functions, or `python`
    max_turns: Annotated[Count, Le(MAX_TURNS)] = 8
    max_tokens: Count = 2048
    shared_cap: Flag = False  # whether rollout.max_new_tokens is for a whole episode, as in TRL
    advantages: Literal["episode", "turn"] = "episode"
    discount: PositiveShare = 1.0
    shaping: NonNegative = 0.0

    def __post_init__(self) -> None:
        if not self.name and (self.advantages == "turn" or self.shaping):
            raise UserError("Turn-level advantages and shaping need an environment. Name one with env.name.")

    @property
    def has_turns(self) -> bool:
        return bool(self.name or self.tools)


@dataclass(frozen=True)
class ReturnsConfig:
    """The settings, from three sections, that turn a rollout's reward into its return."""

    env: EnvConfig
    truncation_penalty: float = 0.0
    environment_weight: float = 1.0  # of the environment's own reward in the total


@dataclass(frozen=True)
class SftConfig:
    target: Literal["solution", "as_written", "answer", "steps", "rollouts"] = "solution"
    solution_field: Text | None = None
    rollouts: Text | None = None
    use_template: Flag = False  # around conversations, even if it is the default one. Naming a prompt sets it.

    def __post_init__(self) -> None:
        if (self.target == "rollouts") != (self.rollouts is not None):
            raise UserError("sft.target=rollouts and sft.rollouts=RUN go together. Set both, or neither.")
