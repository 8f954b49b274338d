"""Everything about a run that can be settled, or refused, before any weight is loaded."""

import hashlib
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from platform import python_version
from typing import Any

import torch

from rlvr.config import Config, RewardConfig
from rlvr.errors import UserError
from rlvr.model.folder import ModelFolder, content_sha256, open_model
from rlvr.rewards.boxed import BoxedReward
from rlvr.rewards.function import FunctionReward
from rlvr.rewards.reward import Reward
from rlvr.rollout import encode_dataset
from rlvr.runs.folder import RunFolder
from rlvr.sampler.state import Extent
from rlvr.sampler.step import Sampling
from rlvr.tasks.dataset import Dataset, content_hash, load_dataset
from rlvr.types import Problem, Prompt
from rlvr.workflows.hardware import pick_device, pick_dtype
from rlvr.workflows.memory import Sizes, capacity, choose_sizes
from rlvr.workflows.resume import Resume, find_resume

_PACKAGES = ("rlvr", "torch", "transformers", "tokenizers")


@dataclass(frozen=True)
class Plan:
    config: Config
    resume: Resume | None
    device: torch.device
    dtype: torch.dtype
    folder: ModelFolder  # the checkpoint, when a run resumes from one
    reward: Reward
    data: Dataset[Prompt]
    sizes: Sizes

    @property
    def done(self) -> int:
        return self.resume.step if self.resume else 0

    @property
    def evaluates(self) -> bool:
        return bool(self.config.eval.every and self.data.dev)

    @property
    def train_capacity(self) -> Extent:
        return self._capacity(_training_extent(self.config, self.data))

    @property
    def eval_capacity(self) -> Extent:
        return self._capacity(evaluation_extent(self.config, self.data.dev))

    def setup(self) -> dict[str, Any]:
        """What the run is running on. Results are the same bit for bit only while this is."""
        return {
            **describe_machine(self.device, self.dtype),
            "deterministic": self.config.deterministic,
            "sizes": asdict(self.sizes),
        }

    def _capacity(self, wanted: Extent) -> Extent:
        return capacity(wanted, self.folder.spec, self.device, self.dtype, self.sizes.cache_gib)


def plan_run(config: Config, run: RunFolder) -> Plan:
    if config.eval.unseal or config.eval.split not in ("auto", "dev"):
        raise UserError(
            "Training evaluates on the development set only. Leave eval.split and eval.unseal to rlvr eval."
        )
    resume = find_resume(run, config) if run.started else None
    device = pick_device(config.device)
    dtype = pick_dtype(config.model.dtype, device)
    reward = open_reward(config.reward)
    # Quickest refusal first: the user's own files, then the model, then a data set to download.
    problems = load_dataset(config.data, reward) if config.data.path else None
    folder = _model_folder(config, resume)
    data = training_prompts(config, problems or load_dataset(config.data, reward), folder)
    if resume:
        resume.check_same(data_record(config, data))
        resume.check_reward(reward.contract, config.reward.allow_change)
    evaluation = evaluation_extent(config, data.dev) if config.eval.every and data.dev else None
    before = resume.latest["sizes"] if resume else None
    sizes = choose_sizes(config, folder.spec, device, dtype, _training_extent(config, data), evaluation, before)
    return Plan(config, resume, device, dtype, folder, reward, data, sizes)


def open_reward(config: RewardConfig) -> Reward:
    return FunctionReward(config.function) if config.function else BoxedReward(config.version)


def training_prompts(config: Config, problems: Dataset[Problem], folder: ModelFolder) -> Dataset[Prompt]:
    data = encode_dataset(problems, config.prompt, folder, config.rollout.max_new_tokens)
    return replace(data, dev=data.dev[: config.eval.limit])


def data_record(config: Config, data: Dataset[Prompt]) -> dict[str, Any]:
    """The manifest's entries that identify the problems."""
    whole_rows = config.reward.function is not None
    hashes = {
        name: {"problems": len(prompts), "sha256": content_hash([each.problem for each in prompts], whole_rows)}
        for name, prompts in (("train", data.train), ("dev", data.dev))
    }
    return {"data": hashes, "sealed": sealed_record(data.sealed)}


def sealed_record(identities: frozenset[str]) -> dict[str, Any]:
    return {"problems": len(identities), "sha256": hashlib.sha256("".join(sorted(identities)).encode()).hexdigest()}


def describe_machine(device: torch.device, dtype: torch.dtype) -> dict[str, Any]:
    on_cpu = device.type == "cpu"
    return {
        "versions": {"python": python_version(), **{name: _version(name) for name in _PACKAGES}},
        "device": str(device),
        "device_name": "cpu" if on_cpu else torch.cuda.get_device_name(device),
        "cpu": f"{torch.backends.cpu.get_cpu_capability()}, {torch.get_num_threads()} threads" if on_cpu else None,
        "dtype": str(dtype).removeprefix("torch."),
    }


def sampling(config: Config, folder: ModelFolder, temperature: float) -> Sampling:
    return Sampling(temperature, config.rollout.top_p, config.logprob_temperature, folder.tokenizer.stop_ids)


def evaluation_extent(config: Config, prompts: Sequence[Prompt]) -> Extent:
    longest = max(len(each.ids) for each in prompts)
    return Extent(len(prompts) * config.eval.samples, len(prompts), longest, config.rollout.max_new_tokens)


def _version(package: str) -> str | None:
    try:
        return version(package)
    except PackageNotFoundError:  # run from a checkout that was never installed
        return None


def _training_extent(config: Config, data: Dataset[Prompt]) -> Extent:
    prompts, longest = config.train.prompts_per_step, max(len(each.ids) for each in data.train)
    return Extent(prompts * config.rollout.group_size, prompts, longest, config.rollout.max_new_tokens)


def _model_folder(config: Config, resume: Resume | None) -> ModelFolder:
    if resume is None:
        return open_model(config.model.name, config.model.revision)
    first = resume.manifest["model"]
    if first["sha256"] and Path(first["name"]).is_dir():  # a checkpoint can do without it, but not contradict it
        resume.check_same({"model": {**first, "sha256": content_sha256(Path(first["name"]))}})
    if resume.step:
        return open_model(str(resume.checkpoints.path(resume.step)))
    return open_model(config.model.name, first["commit"])
