"""Everything about a run that can be settled, or refused, before any weight is loaded."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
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
from rlvr.sampler.state import Extent
from rlvr.tasks.dataset import Dataset, content_hash, load_dataset
from rlvr.tasks.problems import BadRow
from rlvr.types import Problem, Prompt
from rlvr.workflows.hardware import pick_device, pick_dtype
from rlvr.workflows.memory import Sizes, capacity, choose_sizes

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
    sizes: Sizes

    @property
    def evaluates(self) -> bool:
        return bool(self.config.eval.every and self.data.dev)

    @property
    def train_capacity(self) -> Extent:
        return self._capacity(_training_extent(self.config, self.data))

    @property
    def eval_capacity(self) -> Extent:
        return self._capacity(evaluation_extent(self.config, self.data.dev))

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
            "sizes": asdict(self.sizes),
        }

    def _capacity(self, wanted: Extent) -> Extent:
        return capacity(wanted, self.folder.spec, self.device, self.dtype, self.sizes.cache_gib)


def _training_extent(config: Config, data: Dataset[Prompt]) -> Extent:
    prompts, longest = config.train.prompts_per_step, max(len(each.ids) for each in data.train)
    return Extent(prompts * config.rollout.group_size, prompts, longest, config.rollout.max_new_tokens)


def evaluation_extent(config: Config, prompts: Sequence[Prompt]) -> Extent:
    longest = max(len(each.ids) for each in prompts)
    return Extent(len(prompts) * config.eval.samples, len(prompts), longest, config.rollout.max_new_tokens)


def plan_run(config: Config) -> Plan:
    done, stored = _starting_point(config)
    device = pick_device(config.device)
    reward = FunctionReward(config.reward.function) if config.reward.function else BoxedReward(config.reward.version)
    # Quickest refusal first: the user's own files, then the model, then a data set to download.
    problems = load_dataset(config.data, reward) if config.data.path else None
    folder = _model_folder(config, done, stored)
    problems = problems or load_dataset(config.data, reward)

    def encode(problem: Problem) -> Prompt | BadRow:
        prompt = encode_prompt(problem, config.prompt, folder, config.rollout.max_new_tokens)
        return BadRow(problem.origin, prompt) if isinstance(prompt, str) else prompt

    dtype = pick_dtype(config.model.dtype, device)
    data = problems.screened(encode)
    evaluation = evaluation_extent(config, data.dev) if config.eval.every and data.dev else None
    before = stored and (stored["resumes"] or [stored])[-1]["sizes"]
    sizes = choose_sizes(config, folder.spec, device, dtype, _training_extent(config, data), evaluation, before)
    plan = Plan(config, done, stored, device, dtype, folder, reward, data, sizes)
    for key, value in plan.identity().items():
        if stored and stored.get(key) != value:
            raise UserError(
                f"{config.run.dir} cannot be resumed: its {key} was {stored.get(key)}, and is now {value}. "
                "Restore it, or start a new run from a checkpoint with model.name."
            )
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
