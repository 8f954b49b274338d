"""Everything about a run that can be settled, or refused, before any weight is loaded."""

from collections.abc import Sequence
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from platform import python_version
from typing import Any

import torch

from rlvr.config import Config
from rlvr.errors import UserError
from rlvr.model.folder import ModelFolder, open_model
from rlvr.rewards.boxed import BoxedReward
from rlvr.rewards.function import FunctionReward
from rlvr.rewards.reward import Reward
from rlvr.rollout import encode_prompt
from rlvr.runs.checkpoints import Checkpoints
from rlvr.runs.folder import RunFolder
from rlvr.sampler.state import Extent, plan_capacity, token_bytes
from rlvr.tasks.dataset import Dataset, content_hash, load_dataset
from rlvr.tasks.problems import BadRow
from rlvr.types import Problem, Prompt
from rlvr.workflows.hardware import activation_bytes, check_memory, pick_device, pick_dtype, state_bytes

# On CUDA, enough for a whole group of the reference run. The CPU gains nothing from larger matmuls.
MICRO_BATCH_TOKENS = {"cpu": 1024, "cuda": 6144}
_PACKAGES = ("rlvr", "torch", "transformers", "tokenizers")


@dataclass(frozen=True)
class Plan:
    config: Config
    done: int  # steps in the checkpoint that the run starts from
    stored: dict[str, Any] | None  # the manifest of the run being resumed
    device: torch.device
    dtype: torch.dtype
    folder: ModelFolder
    reward: Reward
    data: Dataset[Prompt]

    @property
    def micro_batch_tokens(self) -> int:
        return self.config.train.micro_batch_tokens or MICRO_BATCH_TOKENS[self.device.type]

    @property
    def evaluates(self) -> bool:
        return bool(self.config.eval.every and self.data.dev)

    def train_capacity(self) -> Extent:
        return self._capacity(self.data.train, self.config.train.prompts_per_step, self.config.rollout.group_size)

    def eval_capacity(self) -> Extent:
        return self._capacity(self.data.dev, len(self.data.dev), self.config.eval.samples)

    def identity(self) -> dict[str, Any]:
        """What the run is about. A resume must find the same."""
        splits = {"train": self.data.train, "dev": self.data.dev}
        data = {
            name: {"problems": len(prompts), "sha256": content_hash([each.problem for each in prompts])}
            for name, prompts in splits.items()
        }
        return {
            "data": data,
            "reward": self.reward.contract,
            "stop_ids": list(self.folder.tokenizer.stop_ids),
        }

    def setup(self) -> dict[str, Any]:
        """What the run is running on."""
        return {
            "versions": {"python": python_version(), **{name: version(name) for name in _PACKAGES}},
            "device": str(self.device),
            "device_name": torch.cuda.get_device_name(self.device) if self.device.type == "cuda" else "cpu",
            "dtype": str(self.dtype).removeprefix("torch."),
            "micro_batch_tokens": self.micro_batch_tokens,
        }

    def memory_needs(self) -> dict[str, int]:
        spec, config, capacity = self.folder.spec, self.config, self.train_capacity()
        group = capacity.prompt_span + config.rollout.group_size * capacity.suffix_span
        batch = min(self.micro_batch_tokens, config.train.prompts_per_step * group)
        update = activation_bytes(spec, self.dtype, max(batch, capacity.prompt_span + capacity.suffix_span))
        evaluation = self.eval_capacity().tokens * token_bytes(spec, self.dtype) if self.evaluates else 0
        return {
            "weights and optimiser": state_bytes(spec, self.dtype, config.optim.master_weights),
            "the cache": capacity.tokens * token_bytes(spec, self.dtype),
            **({"the update": update} if update > evaluation else {"evaluation": evaluation}),  # never both
        }

    def _capacity(self, pool: Sequence[Prompt], prompts: int, group_size: int) -> Extent:
        rollout = self.config.rollout
        wanted = Extent(prompts * group_size, prompts, max(len(each.ids) for each in pool), rollout.max_new_tokens)
        return plan_capacity(wanted, token_bytes(self.folder.spec, self.dtype), rollout.cache_gib, self.device)


def plan_run(config: Config) -> Plan:
    done, stored = _starting_point(config)
    device = pick_device(config.device)
    reward = FunctionReward(config.reward.function) if config.reward.function else BoxedReward()
    # Quickest refusal first: the user's own files, then the model, then a data set to download.
    problems = load_dataset(config.data, reward) if config.data.path else None
    folder = _model_folder(config, done, stored)
    problems = problems or load_dataset(config.data, reward)

    def encode(problem: Problem) -> Prompt | BadRow:
        prompt = encode_prompt(problem, config.prompt, folder, config.rollout.max_new_tokens)
        return BadRow(problem.origin, prompt) if isinstance(prompt, str) else prompt

    dtype = pick_dtype(config.model.dtype, device)
    plan = Plan(config, done, stored, device, dtype, folder, reward, problems.screened(encode))
    for key, value in plan.identity().items():
        if stored and stored.get(key) != value:
            raise UserError(
                f"{config.run.dir} cannot be resumed: its {key} was {stored.get(key)}, and is now {value}. "
                "Restore it, or start a new run from a checkpoint with model.name."
            )
    check_memory(device, plan.memory_needs())
    return plan


def _starting_point(config: Config) -> tuple[int, dict[str, Any] | None]:
    if config.run.dir is None:
        return 0, None
    run = RunFolder(Path(config.run.dir))
    if not (config.resume and run.started):
        run.check_unused()
        return 0, None
    stored = run.read_manifest()
    run.check_same_settings(config)
    done = max(Checkpoints(run.path).steps(), default=0)
    if done > config.train.steps:
        raise UserError(f"{run.path} is at step {done}, past train.steps={config.train.steps}. Raise train.steps.")
    return done, stored


def _model_folder(config: Config, done: int, stored: dict[str, Any] | None) -> ModelFolder:
    if config.run.dir and done:
        return open_model(str(Checkpoints(Path(config.run.dir)).path(done)))
    return open_model(config.model.name, stored["model"]["commit"] if stored else config.model.revision)
