"""Everything about a run that can be settled, or refused, before any weight is loaded."""

import uuid
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Literal

import torch

from rlvr.algo.advantages import AdvantageFunction, group_advantages
from rlvr.algo.custom import custom_advantages, custom_loss
from rlvr.algo.losses import LossFunction, policy_loss
from rlvr.config import Config, flatten
from rlvr.config.inputs import LoraConfig
from rlvr.config.outputs import RunConfig
from rlvr.console import say, warn
from rlvr.data.dataset import Dataset, load_dataset
from rlvr.data.prompts import encode_dataset
from rlvr.data.targets import Targets, build_targets, with_plain_template
from rlvr.distributed import Ranks
from rlvr.engine.cache import CacheShape
from rlvr.engine.footprint import Footprint, footprint_of
from rlvr.engine.memory import Sizes, choose_sizes
from rlvr.errors import UserError, require_extra
from rlvr.hardware import computing_on, pick_device, pick_dtype
from rlvr.models.folder import ModelFolder, content_sha256, with_lora
from rlvr.models.loaded import LoadedModel
from rlvr.rewards.composite import Composite
from rlvr.rewards.loading import open_reward
from rlvr.rollout import cache_shape
from rlvr.runs.checkpoints import keep_for
from rlvr.runs.claim import write_start
from rlvr.runs.folder import RunFolder
from rlvr.runs.history import History, Ledger, Stage, loaded_history
from rlvr.runs.manifest import describe_machine, new_manifest, resumed_manifest, warn_of_new_setup
from rlvr.runs.reading import check_inputs, inputs_record, past_of
from rlvr.runs.records import verified_rollouts
from rlvr.runs.resume import Resume, current_model, find_resume, starting_model
from rlvr.runs.settings import comparable
from rlvr.runs.unchanged import check_scores
from rlvr.types import Objects, Prompt
from rlvr.user_code import UserFunction, find_function, project_modules

Command = Literal["train", "sft", "probe"]


@dataclass(frozen=True)
class Plan:
    run_id: str
    command: Command
    config: Config
    objects: Objects
    resume: Resume | None
    ranks: Ranks
    device: torch.device
    dtype: torch.dtype
    folder: ModelFolder  # the checkpoint, when a run resumes from one
    history: History  # of that folder
    reference: ModelFolder | None  # the starting model, under a KL term
    reward: Composite
    advantage_function: AdvantageFunction
    loss_function: LossFunction
    code: Mapping[str, Any]  # identifies those three
    data: Dataset[Prompt]
    targets: Targets  # of rlvr sft
    inputs: Mapping[str, Any]  # identifies those two
    step_shape: CacheShape  # this rank's part of a step, at its longest
    footprint: Footprint
    sizes: Sizes

    @property
    def evaluates(self) -> bool:
        return bool(self.config.eval.every and self.data.dev)

    def ledger(self) -> Ledger:
        stage = Stage.begin(self.run_id, self.command, self.config, self.reward.contract, self.data.seal.origins)
        return Ledger(self.history, stage, (prompt.problem.text for prompt in self.data.train))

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
        entry, dropped = {"backend": self.folder.backend, **setup, **self.code, **self.inputs}, self.data.dropped
        if self.resume:
            warn_of_new_setup(self.resume, setup)
            manifest = resumed_manifest(self.resume, config, entry, self.config.reward.allow_change, dropped)
        else:
            manifest = new_manifest(self.run_id, self.command, config, entry, self.folder, self.history, dropped)
            if isinstance(loaded := self.objects.models.get(config.model.name), LoadedModel) and loaded.hub_id:
                manifest["loaded_from"] = loaded.hub_id
        run.write(config, manifest, self.data.sealed)
        if self.folder.lora:
            keep_for(run, self.folder.base.path)
        if self.reference:
            keep_for(run, self.reference.path)
        if config.judge.model:
            keep_for(run, Path(config.judge.model))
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
    run_id = resume.checkpoints.run_id if resume else ranks.lead(lambda: uuid.uuid4().hex[:12])
    device = ranks.together(lambda: pick_device(ranks.device or config.device))
    with computing_on(device):
        reward = ranks.together(lambda: open_reward(config, objects.code))
        if not resume and (write := objects.models.get(config.model.name)):
            history = loaded_history(write) if isinstance(write, LoadedModel) else History()
            ranks.lead(lambda: write_start(run, write, history))
        plan = ranks.together(lambda: _plan(run_id, command, config, objects, run, ranks, resume, device, reward))
    ranks.check_same(lambda: _fingerprints(plan))
    return plan


def announce(plan: Plan) -> None:
    """What a run says before its first step, with warnings of what is allowed but seldom meant."""
    data, machine = plan.data, describe_machine(plan.device, plan.dtype)
    processes = f", in {plan.ranks.size} processes" if plan.ranks.size > 1 else ""
    say(f"Model: {plan.folder.name}, in {machine['dtype']} on {machine['device_name']}{processes}")
    why = f"the model {plan.folder.objection}" if plan.folder.objection else "it is tuned for this family"
    say(f"Back end: {plan.folder.backend}, since {why}")
    if lora := plan.folder.lora:
        say(f"LoRA: rank {lora.rank}, with {lora.size:,} parameters at the rate {plan.config.optim.lr:g}")
    say(f"Problems: {len(data.train)} for training, {len(data.dev)} for development, {len(data.sealed)} sealed")
    if inherited := plan.history.before(plan.run_id).stages:
        say(f"The model was trained by {len(inherited)} earlier run(s), and what they sealed stays sealed")
        if inherited[-1].had_another_prompt(plan.config):
            say("The model was last trained with another prompt")
    if plan.targets.unscored and any(prompt.problem.reference for prompt in data.dev):
        say(f"Evaluations measure the loss alone, as accuracy cannot be measured on {plan.targets.unscored}")
    if data.dropped:
        warn(f"Rows left out: {len(data.dropped)}, listed in a run's manifest.json. The first is {data.dropped[0]}.")
    if plan.config.train.prompts_per_step < plan.ranks.size:
        warn(f"Some processes have no problem to sample. Raise train.prompts_per_step to {plan.ranks.size} or more.")
    if not plan.folder.tokenizer.stop_ids:
        warn("The model names no end-of-text token, so every rollout will run to rollout.max_new_tokens.")


def _plan(
    run_id: str,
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
    if dtype == torch.float16 and not config.optim.master_weights:
        raise UserError("float16 is too narrow for AdamW. Set optim.master_weights=true, or model.dtype=float32.")
    if config.optim.state == "8bit":
        require_extra("optim.state=8bit", "bitsandbytes", "quantize")
    advantages, loss, functions = _algorithm(command, config, objects)
    code = {"reward": reward.contract, **({"functions": functions} if functions else {})}
    # A mistake in a file is named before a model is fetched, while a preset may take longer to download than that.
    early = config.data.path and not resume and not Path(config.model.name).is_dir()
    sft = config.sft if command == "sft" else None
    load = partial(load_dataset, config.data, reward, objects.data, prompt=config.prompt, sft=sft)
    problems = load() if early else None
    folder, history = current_model(config, objects, run, resume)
    reference = None
    if config.loss.kl and command != "sft":
        reference = starting_model(config, objects, run, resume)[0] if resume else folder
    folder = with_lora(folder, config.lora, config.seed)
    if problems is None or history.stages:
        problems = load(past_of(history.before(run_id), resume.stored if resume else None))
    config = with_plain_template(config, problems)
    whole = encode_dataset(problems, config.prompt, folder, config.rollout.max_new_tokens, reward.schemas)
    data, targets = replace(whole, dev=whole.dev[: config.eval.limit]), Targets()
    if command == "sft":
        sampled = verified_rollouts(config.sft.rollouts) if config.sft.rollouts else {}
        targets, dropped = build_targets(config, data, folder, reward, sampled)
        data = replace(data, dropped=dropped)
    if resume:
        reread = check_inputs(resume.stored, replace(data, dev=whole.dev), folder, targets.train)
        resume = replace(resume, reread=reread)
        resume.stored.check_code(code, config.reward.allow_change)
        check_scores(resume.stored, resume.step, config, reward, data.train)

    training, evaluation = _shapes(command, config, data, targets, ranks)
    copied = bool(reference and not folder.lora)
    footprint = footprint_of(
        folder, device, dtype, optim=config.optim, rollout=config.rollout, has_reference=copied, ranks=ranks.size
    )
    before = resume.sizes(config) if resume else None
    sizes = choose_sizes(
        config.rollout, config.train, footprint, training, evaluation, before, partial(_smaller, folder, footprint)
    )
    return Plan(
        run_id=run_id,
        command=command,
        config=config,
        objects=objects,
        resume=resume,
        ranks=ranks,
        device=device,
        dtype=dtype,
        folder=folder,
        history=history,
        reference=reference,
        reward=reward,
        advantage_function=advantages,
        loss_function=loss,
        code=code,
        data=data,
        targets=targets,
        inputs=inputs_record(config, data, folder, targets.train),
        step_shape=training,
        footprint=footprint,
        sizes=sizes,
    )


def _shapes(
    command: Command, config: Config, data: Dataset[Prompt], targets: Targets, ranks: Ranks
) -> tuple[CacheShape, CacheShape | None]:
    """One rank's part of a step, and of an evaluation or a probe if there is one."""
    count = ranks.most(config.train.prompts_per_step)
    step = cache_shape(config, data.train, count, config.rollout.group_size)
    if command == "sft":
        longest = max(len(target.rollouts[0].completion.ids) for target in targets.train)
        step = replace(step, rows=count, suffix_span=longest)
    if command == "probe":
        return step, cache_shape(config, data.train, config.probe.problems, config.probe_samples)
    if config.eval.every and data.dev and not targets.unscored:
        return step, cache_shape(config, data.dev, ranks.most(len(data.dev)), data.samples(config.eval.samples))
    return step, None


def _smaller(folder: ModelFolder, footprint: Footprint) -> dict[str, Footprint]:
    """What the run would take under the settings that save the most, by those settings."""
    measure = partial(footprint_of, device=footprint.device, dtype=footprint.dtype)
    smaller = {"optim.state=8bit": replace(footprint, optim=replace(footprint.optim, state="8bit"))}
    quantize = "model.quantize=nf4"
    if not folder.lora:
        folder, quantize = with_lora(folder, LoraConfig(rank=16), seed=0), f"lora.rank=16 {quantize}"
        smaller["lora.rank=16"] = measure(folder)
    quantised = replace(folder, general=replace(folder.general, quantize="nf4"), objection="is quantised")
    return smaller | {quantize: measure(quantised)}


def _algorithm(
    command: Command, config: Config, objects: Objects
) -> tuple[AdvantageFunction, LossFunction, dict[str, str]]:
    """The built-in advantages and loss, or the user's own with the hash of each."""
    functions: dict[str, UserFunction] = {
        key: find_function(f"loss.{key}", name, objects.code)
        for key in ("advantages", "function")
        if (name := getattr(config.loss, key))
    }
    if functions and command == "sft":
        raise UserError(f"rlvr sft minimises cross-entropy. Leave loss.{next(iter(functions))} to rlvr train.")
    built_in = partial(group_advantages, scale=config.loss.advantage_scale, baseline=config.loss.baseline)
    advantages, loss = functions.get("advantages"), functions.get("function")
    return (
        custom_advantages(advantages.name, advantages.function) if advantages else built_in,
        custom_loss(loss.name, loss.function) if loss else policy_loss,
        {f"{key}_source_hash": function.source_hash for key, function in functions.items()},
    )


def _fingerprints(plan: Plan) -> dict[str, Any]:
    """What all ranks must have in common. Each machine reads its own copy of every file."""
    inputs = {key: value for key, value in plan.inputs.items() if key != "data_sources"}
    models = {
        name: folder.commit or content_sha256(folder.path)
        for name, folder in (("model", plan.folder), ("starting model", plan.reference))
        if folder
    }
    modules = {f"the module {name}": digest for name, digest in project_modules().items()}
    return {**comparable(plan.config), **flatten({**inputs, **plan.code}), **models, **modules}
