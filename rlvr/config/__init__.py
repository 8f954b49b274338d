"""The settings of a run, and the values they may take. Defaults are in `configs/`."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from rlvr.config.gym import GymConfig
from rlvr.config.inputs import DataConfig, ModelConfig, PromptConfig
from rlvr.config.judging import CodeConfig, JudgeConfig
from rlvr.config.outputs import CheckpointConfig, EvalConfig, ProbeConfig, RunConfig, WandbConfig
from rlvr.config.rewards import RewardConfig
from rlvr.config.tiny import TinyConfig
from rlvr.config.training import EnvConfig, LossConfig, OptimConfig, RolloutConfig, SftConfig, TrainConfig
from rlvr.errors import UserError


@dataclass(frozen=True)
class Config:
    seed: int
    device: str
    deterministic: bool
    resume: str | None
    model: ModelConfig
    tiny: TinyConfig
    data: DataConfig
    prompt: PromptConfig
    rollout: RolloutConfig
    reward: RewardConfig
    judge: JudgeConfig
    code: CodeConfig
    train: TrainConfig
    loss: LossConfig
    optim: OptimConfig
    env: EnvConfig
    gym: GymConfig
    sft: SftConfig
    eval: EvalConfig
    probe: ProbeConfig
    run: RunConfig
    checkpoint: CheckpointConfig
    wandb: WandbConfig

    def __post_init__(self) -> None:
        if self.train.updates_per_batch > 1 and self.loss.ratio == "none":
            raise UserError(
                "train.updates_per_batch above 1 trains on rollouts of older weights, which takes a ratio. "
                "Choose a loss that has one, such as loss=grpo."
            )
        if self.env.name and self.env.max_tokens < self.rollout.max_new_tokens:
            raise UserError(
                f"env.max_tokens={self.env.max_tokens} is for a whole episode, and one action may take "
                f"rollout.max_new_tokens={self.rollout.max_new_tokens}. Raise the first or lower the second."
            )
        if self.env.name != "gym" and self.gym != GymConfig():
            raise UserError("The gym.* settings apply only to the gym. Set env.name=gym, or experiment=gym_hidden.")
        if not self.env.name and (self.env.advantages == "turn" or self.env.shaping):
            raise UserError("Turn-level advantages and shaping need an environment. Name one with env.name.")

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
        named = {reward.name, reward.function, *(each.reward for each in reward.components), *reward.monitors}
        return bool(self.env.name or named - {None, "boxed"})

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
