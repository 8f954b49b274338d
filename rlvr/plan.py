"""Everything about a run that can be settled, or refused, before any weight is loaded."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Literal

import torch

from rlvr.algo.advantages import AdvantageFunction, group_advantages
from rlvr.algo.custom import custom_advantages, custom_loss
from rlvr.algo.losses import LossFunction, policy_loss
from rlvr.config import Config
from rlvr.config.outputs import RunConfig
from rlvr.console import say, warn
from rlvr.data.dataset import Dataset, load_dataset
from rlvr.data.prompts import training_prompts
from rlvr.data.targets import build_targets
from rlvr.distributed import Ranks
from rlvr.engine.footprint import Footprint
from rlvr.engine.memory import Sizes, choose_sizes
from rlvr.errors import UserError
from rlvr.hardware import computing_on, pick_device, pick_dtype
from rlvr.models.folder import ModelFolder, content_sha256, open_model
from rlvr.rewards.composite import Composite
from rlvr.rewards.loading import open_reward
from rlvr.rollout import cache_shape
from rlvr.runs.claim import START, write_start
from rlvr.runs.folder import RunFolder
from rlvr.runs.manifest import data_record, describe_machine, new_manifest, resumed_manifest, targets_record
from rlvr.runs.records import verified_rollouts
from rlvr.runs.resume import Resume, find_resume
from rlvr.types import Group, Objects, Prompt
from rlvr.user_code import UserFunction, find_function

Command = Literal["train", "sft", "probe"]


@dataclass(frozen=True)
class Plan:
    command: Command
    config: Config
    objects: Objects
    resume: Resume | None
    ranks: Ranks
    device: torch.device
    dtype: torch.dtype
    folder: ModelFolder  # the checkpoint, when a run resumes from one
    reference: ModelFolder | None  # the starting model, under a KL term
    reward: Composite
    advantage_function: AdvantageFunction
    loss_function: LossFunction
    code: Mapping[str, Any]  # identifies those three
    data: Dataset[Prompt]
    targets: Sequence[Group]  # of rlvr sft
    sizes: Sizes

    @property
    def evaluates(self) -> bool:
        return bool(self.config.eval.every and self.data.dev)

    def write_folder(self, run: RunFolder, backend: Mapping[str, object]) -> dict[str, Any]:
        """Begin the run in its folder, or take the folder back to the step that it resumes at. Returns the manifest."""
        reward = replace(self.config.reward, allow_change=False)
        config = replace(self.config, resume=None, run=RunConfig(str(run.path)), reward=reward)
        # Results are the same bit for bit only while this is.
        setup = {
            **describe_machine(self.device, self.dtype),
            "ranks": self.ranks.size,
            "deterministic": config.deterministic,
            "sizes": asdict(self.sizes),
            **backend,
        }
        if self.resume:
            manifest = resumed_manifest(self.resume, config, setup, self.code)
        else:
            manifest = new_manifest(self.command, config, setup, self.code, self.folder, self.data, self.targets)
        run.write(config, manifest, self.data.sealed)
        if self.resume:
            self.resume.go_back()
        return manifest


def plan_run(command: Command, config: Config, objects: Objects, run: RunFolder, ranks: Ranks) -> Plan:
    """Every rank calls this. The quickest refusals come first: settings, the user's code and files, then the model."""
    if config.eval.unseal or config.eval.split not in ("auto", "dev"):
        raise UserError(
            "Training evaluates on the development set only. Leave eval.split and eval.unseal to rlvr eval."
        )
    resume = ranks.together(lambda: find_resume(run, command, config) if run.started else None)
    device = ranks.together(lambda: pick_device(ranks.device or config.device))
    with computing_on(device):
        reward = ranks.together(lambda: open_reward(config, objects.code))
        if not resume and (write := objects.models.get(config.model.name)):
            ranks.lead(lambda: write_start(run, write))
        return ranks.together(lambda: _plan(command, config, objects, run, ranks, resume, device, reward))


def announce(plan: Plan) -> None:
    """What a run says before its first step, with warnings of what is allowed but seldom meant."""
    data, machine = plan.data, describe_machine(plan.device, plan.dtype)
    processes = f", in {plan.ranks.size} processes" if plan.ranks.size > 1 else ""
    say(f"Model: {plan.folder.name}, in {machine['dtype']} on {machine['device_name']}{processes}")
    say(f"Problems: {len(data.train)} for training, {len(data.dev)} for development, {len(data.sealed)} sealed")
    if data.dropped:
        warn(f"Rows left out: {len(data.dropped)}, listed in a run's manifest.json. The first is {data.dropped[0]}.")
    if plan.config.train.prompts_per_step < plan.ranks.size:
        warn(f"Some processes have no problem to sample. Raise train.prompts_per_step to {plan.ranks.size} or more.")
    if not plan.folder.tokenizer.stop_ids:
        warn("The model names no end-of-text token, so every rollout will run to rollout.max_new_tokens.")


def _plan(
    command: Command,
    config: Config,
    objects: Objects,
    run: RunFolder,
    ranks: Ranks,
    resume: Resume | None,
    device: torch.device,
    reward: Composite,
) -> Plan:
    dtype = pick_dtype(config.model.dtype, device)
    advantages, loss, functions = _algorithm(command, config, objects)
    code = {"reward": reward.contract, **({"functions": functions} if functions else {})}
    # A preset may take long to download, so it comes after the model.
    problems = load_dataset(config.data, reward, objects.data) if config.data.path else None
    start = run.path / START if config.model.name in objects.models else None
    folder = _current_model(config, resume, start)
    reference = None
    if config.loss.kl and command != "sft":
        reference = _starting_model(config, resume, start) if resume else folder
    data = training_prompts(config, problems or load_dataset(config.data, reward, objects.data), folder)
    if resume:
        resume.check_same(data_record(config, data))
        resume.check_code(code, config.reward.allow_change)

    count = ranks.most(config.train.prompts_per_step)
    targets: Sequence[Group] = ()
    training = cache_shape(config, data.train, count, config.rollout.group_size)
    if command == "sft":
        sampled = verified_rollouts(config.sft.rollouts) if config.sft.rollouts else {}
        targets, dropped = build_targets(config, data, folder, reward, sampled)
        data, longest = replace(data, dropped=dropped), max(each.rollouts[0].completion.sampled for each in targets)
        training = replace(training, rows=count, suffix_span=longest)
        if resume:
            resume.check_same(targets_record(targets))
    evaluation = None
    if command == "probe":
        evaluation = cache_shape(config, data.train, config.probe.problems, config.probe_samples)
    elif config.eval.every and data.dev:
        evaluation = cache_shape(config, data.dev, ranks.most(len(data.dev)), config.eval.samples)
    footprint = Footprint(folder.spec, device, dtype, config.optim.master_weights, reference is not None)
    before = resume.latest["sizes"] if resume else None
    sizes = choose_sizes(config.rollout, config.train, footprint, training, evaluation, before)
    return Plan(
        command=command,
        config=config,
        objects=objects,
        resume=resume,
        ranks=ranks,
        device=device,
        dtype=dtype,
        folder=folder,
        reference=reference,
        reward=reward,
        advantage_function=advantages,
        loss_function=loss,
        code=code,
        data=data,
        targets=targets,
        sizes=sizes,
    )


def _algorithm(
    command: Command, config: Config, objects: Objects
) -> tuple[AdvantageFunction, LossFunction, dict[str, str]]:
    """The built-in advantages and loss, or the user's own with the hash of each."""
    own: dict[str, UserFunction] = {
        key: find_function(f"loss.{key}", name, objects.code)
        for key in ("advantages", "function")
        if (name := getattr(config.loss, key))
    }
    if own and command == "sft":
        raise UserError(f"rlvr sft minimises cross-entropy. Leave loss.{next(iter(own))} to rlvr train.")
    built_in = partial(group_advantages, scale=config.loss.advantage_scale, baseline=config.loss.baseline)
    advantages, loss = own.get("advantages"), own.get("function")
    return (
        custom_advantages(advantages.name, advantages.function) if advantages else built_in,
        custom_loss(loss.name, loss.function) if loss else policy_loss,
        {f"{key}_source_hash": function.source_hash for key, function in own.items()},
    )


def _starting_model(config: Config, resume: Resume | None, start: Path | None) -> ModelFolder:
    """`start` is where the run keeps a model that was given to it as an object."""
    if start is None:
        return open_model(config.model.name, resume.manifest["model"]["commit"] if resume else config.model.revision)
    if not start.is_dir():
        raise UserError(f"{start} is missing, and this resume needs the starting model. Restore it.")
    return replace(open_model(str(start)), name=config.model.name)


def _current_model(config: Config, resume: Resume | None, start: Path | None) -> ModelFolder:
    if resume:
        first = resume.manifest["model"]
        source = start or Path(first["name"])
        if first["sha256"] and source.is_dir():  # a checkpoint can do without it, but not contradict it
            resume.check_same({"model": {**first, "sha256": content_sha256(source)}})
        if resume.step:
            return open_model(str(resume.checkpoints.path(resume.step)))
    return _starting_model(config, resume, start)
