"""Everything about a run that can be settled, or refused, before any weight is loaded."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, Literal

import torch

from rlvr.config import Config
from rlvr.config.tiny import TINY
from rlvr.data.dataset import Dataset, load_dataset
from rlvr.data.prompts import encode_dataset
from rlvr.data.targets import build_targets
from rlvr.distributed import Ranks
from rlvr.engine.cache import CacheShape
from rlvr.engine.memory import Sizes, capacity, choose_sizes
from rlvr.errors import UserError
from rlvr.hardware import pick_device, pick_dtype
from rlvr.lab.demonstrations import script_of
from rlvr.lab.warm_up import blank_start
from rlvr.models.folder import ModelFolder, content_sha256, open_model
from rlvr.rewards.composite import Composite
from rlvr.rewards.loading import open_reward
from rlvr.rollout.player import extent
from rlvr.runs.claim import START
from rlvr.runs.folder import RunFolder
from rlvr.runs.resume import Resume, find_resume
from rlvr.types import Group, Problem, Prompt
from rlvr.workflows.identity import data_record, describe_machine, targets_record

Command = Literal["train", "sft", "probe"]


@dataclass(frozen=True)
class Plan:
    command: Command
    config: Config
    resume: Resume | None
    ranks: Ranks
    device: torch.device
    dtype: torch.dtype
    folder: ModelFolder  # the checkpoint, when a run resumes from one
    reference: ModelFolder | None  # the starting model, under a KL term
    reward: Composite
    data: Dataset[Prompt]
    targets: Sequence[Group]  # of rlvr sft
    sizes: Sizes

    @property
    def done(self) -> int:
        return self.resume.step if self.resume else 0

    @property
    def evaluates(self) -> bool:
        return bool(self.config.eval.every and self.data.dev)

    @property
    def warms_up(self) -> bool:
        """Whether the starting model's weights are still to be made."""
        return self.config.model.name == TINY and not self.resume

    def setup(self) -> dict[str, Any]:
        """What the run is running on. Results are the same bit for bit only while this is."""
        return {
            **describe_machine(self.device, self.dtype),
            "ranks": self.ranks.size,
            "deterministic": self.config.deterministic,
            "sizes": asdict(self.sizes),
        }

    def capacity(self, prompts: Sequence[Prompt], count: int, group_size: int) -> CacheShape:
        """Of a sampler for this rank's share of `count` of these prompts."""
        wanted = extent(self.config, prompts, self.ranks.most(count), group_size)
        return capacity(wanted, self.folder.spec, self.device, self.dtype, self.sizes.cache_gib)


def plan_run(command: Command, config: Config, run: RunFolder, ranks: Ranks) -> Plan:
    if config.eval.unseal or config.eval.split not in ("auto", "dev"):
        raise UserError(
            "Training evaluates on the development set only. Leave eval.split and eval.unseal to rlvr eval."
        )
    resume = find_resume(run, command, config) if run.started else None
    device = pick_device(ranks.device or config.device)
    dtype = pick_dtype(config.model.dtype, device)
    reward = open_reward(config)
    # Quickest refusal first: the user's own files, then the model, then a data set to download.
    problems = load_dataset(config.data, reward) if config.data.path else None
    if config.model.name == TINY and not resume:
        script, problems = script_of(config.data), load_dataset(config.data, reward)
        folder = blank_start(config, script, problems.train, run)
    else:
        folder = _current_model(config, resume)
    reference = None
    if config.loss.kl and command != "sft":
        reference = _starting_model(config, resume) if resume else folder
    data = training_prompts(config, problems or load_dataset(config.data, reward), folder)
    if resume:
        resume.check_same(data_record(config, data))
        resume.check_reward(reward.contract, config.reward.allow_change)

    count = ranks.most(config.train.prompts_per_step)
    targets: Sequence[Group] = ()
    training = extent(config, data.train, count, config.rollout.group_size)
    if command == "sft":
        targets, dropped = build_targets(config, data, folder, reward)
        data, longest = replace(data, dropped=dropped), max(each.rollouts[0].completion.sampled for each in targets)
        training = replace(training, rows=count, suffix_span=longest)
        if resume:
            resume.check_same(targets_record(targets))
    evaluation = None
    if command == "probe":
        evaluation = extent(config, data.train, config.probe.problems, config.probe_samples)
    elif config.eval.every and data.dev:
        evaluation = extent(config, data.dev, ranks.most(len(data.dev)), config.eval.samples)
    before = resume.latest["sizes"] if resume else None
    sizes = choose_sizes(config, folder.spec, device, dtype, training, evaluation, before)
    return Plan(command, config, resume, ranks, device, dtype, folder, reference, reward, data, targets, sizes)


def training_prompts(config: Config, problems: Dataset[Problem], folder: ModelFolder) -> Dataset[Prompt]:
    data = encode_dataset(problems, config.prompt, folder, config.rollout.max_new_tokens)
    return replace(data, dev=data.dev[: config.eval.limit])


def _starting_model(config: Config, resume: Resume | None) -> ModelFolder:
    if resume and config.model.name == TINY:
        if not (start := resume.checkpoints.run.path / START).is_dir():
            raise UserError(f"{start} is missing, and this resume needs the starting model. Restore it.")
        return open_model(str(start))
    return open_model(config.model.name, resume.manifest["model"]["commit"] if resume else config.model.revision)


def _current_model(config: Config, resume: Resume | None) -> ModelFolder:
    if resume:
        first = resume.manifest["model"]
        source = resume.checkpoints.run.path / START if first["name"] == TINY else Path(first["name"])
        if first["sha256"] and source.is_dir():  # a checkpoint can do without it, but not contradict it
            resume.check_same({"model": {**first, "sha256": content_sha256(source)}})
        if resume.step:
            return open_model(str(resume.checkpoints.path(resume.step)))
    return _starting_model(config, resume)
