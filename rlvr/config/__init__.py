"""The settings of a run. Each default is written once, in its section's class; `configs/` holds presets over them."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar

from pydantic import ConfigDict

from rlvr.config.inputs import DataConfig, LoraConfig, ModelConfig, PromptConfig
from rlvr.config.lab import GymConfig, TinyConfig
from rlvr.config.outputs import CheckpointConfig, EvalConfig, ProbeConfig, RunConfig
from rlvr.config.rewards import CodeConfig, JudgeConfig, RewardConfig
from rlvr.config.trackers import LogConfig, WandbConfig
from rlvr.config.training import (
    EnvConfig,
    LossConfig,
    OptimConfig,
    ReturnsConfig,
    RolloutConfig,
    SftConfig,
    TrainConfig,
)
from rlvr.config.values import Flag, Int, Text
from rlvr.errors import UserError

MAX_ROLLOUTS_PER_STEP = 2**19


@dataclass(frozen=True)
class Config:
    """With no arguments, the reference run."""

    __pydantic_config__: ClassVar = ConfigDict(extra="forbid")

    seed: Int = 0
    device: Text = "auto"
    deterministic: Flag = True
    resume: Text | None = None
    model: ModelConfig = field(default_factory=ModelConfig)
    lora: LoraConfig = field(default_factory=LoraConfig)
    tiny: TinyConfig = field(default_factory=TinyConfig)
    data: DataConfig = field(default_factory=DataConfig)
    prompt: PromptConfig = field(default_factory=PromptConfig)
    rollout: RolloutConfig = field(default_factory=RolloutConfig)
    reward: RewardConfig = field(default_factory=RewardConfig)
    judge: JudgeConfig = field(default_factory=JudgeConfig)
    code: CodeConfig = field(default_factory=CodeConfig)
    train: TrainConfig = field(default_factory=TrainConfig)
    loss: LossConfig = field(default_factory=LossConfig)
    optim: OptimConfig = field(default_factory=OptimConfig)
    env: EnvConfig = field(default_factory=EnvConfig)
    gym: GymConfig = field(default_factory=GymConfig)
    sft: SftConfig = field(default_factory=SftConfig)
    eval: EvalConfig = field(default_factory=EvalConfig)
    probe: ProbeConfig = field(default_factory=ProbeConfig)
    run: RunConfig = field(default_factory=RunConfig)
    checkpoint: CheckpointConfig = field(default_factory=CheckpointConfig)
    wandb: WandbConfig = field(default_factory=WandbConfig)
    log: LogConfig = field(default_factory=LogConfig)

    def __post_init__(self) -> None:
        for key in ("updates_per_batch", "minibatches"):
            if getattr(self.train, key) > 1 and self.loss.ratio == "none" and not self.loss.function:
                raise UserError(
                    f"train.{key} above 1 trains on rollouts of older weights, which takes a ratio. "
                    "Choose a loss that has one, such as loss=grpo."
                )
        if (rollouts := self.train.prompts_per_step * self.rollout.group_size) > MAX_ROLLOUTS_PER_STEP:
            raise UserError(
                f"train.prompts_per_step times rollout.group_size is {rollouts:,}, and a step holds at most "
                f"{MAX_ROLLOUTS_PER_STEP:,} rollouts. Lower one of them."
            )
        if self.train.minibatches > rollouts:
            raise UserError(
                f"train.minibatches={self.train.minibatches} exceeds a step's {rollouts} rollouts. Lower it."
            )
        if self.loss.nucleus and self.rollout.top_k:
            raise UserError(
                "loss.nucleus renormalises over the top-p set, which rollout.top_k would cut. Set one of them."
            )
        if self.lora.targets and not self.lora.rank:
            raise UserError("lora.targets needs lora.rank, which switches LoRA on. Add lora.rank=16.")
        if self.env.has_turns and self.env.max_tokens < self.rollout.max_new_tokens + bool(self.env.tools):
            raise UserError(
                f"env.max_tokens={self.env.max_tokens} is for a whole episode, and one action may take "
                f"rollout.max_new_tokens={self.rollout.max_new_tokens}. Raise the first or lower the second."
            )

    @property
    def returns(self) -> ReturnsConfig:
        return ReturnsConfig(self.env, self.loss.truncation_penalty, self.reward.environment_weight)

    def action_cap(self, start: int, room: int) -> int:
        """The most tokens of an action that begins `start` tokens after a prompt which leaves `room` of the context.

        An environment's action gets its full length or none. After a tool's result the model may use what is left,
        or a call near the limit would be scored as a wrong answer.
        """
        cap, left = self.rollout.max_new_tokens - start * self.env.shared_cap, min(self.env.max_tokens, room) - start
        return cap if not start or left >= cap else max(0, left) * bool(self.env.tools)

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
    def probe_samples(self) -> int:
        """A group's chance of signal has an unbiased estimate only from at least as many samples."""
        return max(self.probe.samples, self.rollout.group_size)

    @property
    def reads_rows(self) -> bool:
        """Whether scoring may use more of a data row than its problem and reference."""
        reward = self.reward
        named = {reward.name, reward.function, *(component.reward for component in reward.components), *reward.monitors}
        named |= {*reward.by_source.values()}
        return bool(self.env.name or named - {None, "boxed"})


def flatten(tree: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested mappings as one mapping with dotted keys. A setting whose keys are the user's stays one value."""
    flat: dict[str, Any] = {}
    for key, value in tree.items():
        opens = isinstance(value, Mapping) and not str(key).endswith(("_kwargs", "by_source"))
        flat |= flatten(value, f"{prefix}{key}.") if opens else {f"{prefix}{key}": value}
    return flat


def nest(flat: Mapping[str, Any]) -> dict[str, Any]:
    """The inverse of `flatten`, for a config's two levels."""
    tree: dict[str, Any] = {}
    for key, value in flat.items():
        section, dot, name = key.partition(".")
        (tree.setdefault(section, {}) if dot else tree)[name or key] = value
    return tree
