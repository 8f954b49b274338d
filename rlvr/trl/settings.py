"""From TRL's options to our settings. A step of ours is a generation batch, and a step of TRL's an optimiser step."""

import math
import re
import sys
from dataclasses import dataclass
from typing import Any

import torch

from rlvr.config.training import MAX_TURNS
from rlvr.errors import UserError
from rlvr.trl.config import ADAMW_8BIT, NORMALISERS, GRPOConfig

# Keys whose values the config checks, and the options that a script knows them by.
_OPTIONS = {
    "loss.clip_high": "epsilon_high",
    "loss.clip_low": "epsilon",
    "loss.kl": "beta",
    "optim.betas": "(adam_beta1, adam_beta2)",
    "optim.eps": "adam_epsilon",
    "optim.lr": "learning_rate",
    "optim.warmup_steps": "warmup_steps",
    "optim.weight_decay": "weight_decay",
    "rollout.group_size": "num_generations",
    "rollout.max_new_tokens": "max_completion_length",
    "rollout.temperature": "temperature",
    "rollout.top_p": "top_p",
    "rollout.top_k": "top_k",
    "eval.samples": "num_generations_eval",
}


@dataclass(frozen=True)
class Batching:
    prompts: int  # in a generation batch
    minibatches: int
    updates: int  # optimiser steps on a generation batch
    per_epoch: int  # optimiser steps
    max_steps: int  # likewise


def batching(args: GRPOConfig, rows: int) -> Batching:
    size, micro_batches = args.generation_batch_size or 0, args.steps_per_generation or 0
    micro_batch = args.per_device_train_batch_size * args.world_size
    if size < 1 or size != micro_batch * micro_batches:
        raise UserError(
            f"generation_batch_size={size} must be steps_per_generation times the {micro_batch} completions that "
            "per_device_train_batch_size gives all processes. Set one of the two, to a value that fits."
        )
    if size % args.num_generations:
        raise UserError(
            f"A generation batch of {size} completions does not divide into groups of num_generations="
            f"{args.num_generations}. Change per_device_train_batch_size or gradient_accumulation_steps."
        )
    minibatches, straddles = divmod(micro_batches, args.gradient_accumulation_steps)
    if straddles:
        raise UserError(
            f"With steps_per_generation={micro_batches} and gradient_accumulation_steps="
            f"{args.gradient_accumulation_steps}, an optimiser step would span generation batches, which rlvr.trl does "
            "not support. Make the first a multiple of the second, or leave it and generation_batch_size out."
        )
    prompts, updates = size // args.num_generations, minibatches * args.num_iterations
    if rows < prompts:
        raise UserError(
            f"A generation batch takes {prompts} prompts, and train_dataset has {rows}. Add rows, or lower "
            "per_device_train_batch_size or gradient_accumulation_steps."
        )
    per_epoch = rows // prompts * updates
    max_steps = args.max_steps if args.max_steps >= 0 else math.ceil(args.num_train_epochs * per_epoch)
    if max_steps < 1:
        raise UserError("There is no step to take. Set max_steps or num_train_epochs above 0.")
    return Batching(prompts, minibatches, updates, per_epoch, max_steps)


def sampling_settings(args: GRPOConfig, dtype: torch.dtype) -> dict[str, Any]:
    """What training and evaluation share. `dtype` is the loaded model's."""
    return {
        "seed": args.seed,
        "device": "cpu" if args.use_cpu else "auto",
        "deterministic": True,  # whatever full_determinism says, since an exact resume rests on it
        "model.trust_remote_code": args.trust_remote_code,
        "model.dtype": "auto" if args.bf16 or args.fp16 or dtype != torch.float32 else "float32",
        "prompt": "plain",
        "prompt.chat": False,  # a prompt of messages still gets the chat template, and one of text never does
        "prompt.template_kwargs": args.chat_template_kwargs or {},
        "prompt.special_tokens": True,
        "rollout.group_size": args.num_generations,
        "rollout.temperature": args.temperature,
        "rollout.top_p": args.top_p,
        "rollout.top_k": args.top_k if (args.top_k or 0) > 0 else None,
        "rollout.max_new_tokens": args.max_completion_length,
        "eval.samples": args.num_generations_eval or args.num_generations,
        "eval.temperature": args.temperature if args.num_generations_eval == 1 else None,  # or one would be greedy
        "wandb.mode": "disabled",  # report_to is served by transformers' callbacks, under TRL's names
    }


def tool_settings(args: GRPOConfig) -> dict[str, Any]:
    """max_completion_length is for the whole episode. The engine needs room for one more action before the cut."""
    rounds = args.max_tool_calling_iterations
    return {
        "env.shared_cap": True,
        "env.max_tokens": 2 * (args.max_completion_length or 0),
        "env.max_turns": MAX_TURNS if rounds is None else min(max(rounds, 0) + 1, MAX_TURNS),
    }


def loss_settings(args: GRPOConfig) -> dict[str, Any]:
    high = args.epsilon if args.epsilon_high is None else args.epsilon_high
    cispo = args.loss_type == "cispo"
    if cispo and high < 1:
        raise UserError(f"Under cispo, epsilon_high={high} is the cap of the ratio itself. Set it to 1 or more, as 5.")
    return {
        "loss.name": args.loss_type,
        "loss.advantage_scale": args.scale_rewards,
        "loss.ratio": args.importance_sampling_level,
        "loss.clip": "weight" if cispo else "surrogate",
        "loss.clip_low": 1.0 if cispo else min(args.epsilon, 1.0),
        "loss.clip_high": high - 1 if cispo else high,
        "loss.normaliser": NORMALISERS[args.loss_type],
        "loss.kl": args.beta,
        "loss.kl_ratio": args.use_bias_correction_kl,
        "loss.mask_truncated": args.mask_truncated_completions,
    }


def training_settings(args: GRPOConfig, batches: Batching) -> dict[str, Any]:
    return {
        **loss_settings(args),
        "data.shuffle": args.shuffle_dataset,
        "train.steps": math.ceil(batches.max_steps / batches.updates),
        "train.max_updates": batches.max_steps,
        "train.prompts_per_step": batches.prompts,
        "train.minibatches": batches.minibatches,
        "train.split": "rollouts",
        "train.updates_per_batch": args.num_iterations,
        "optim.lr": args.learning_rate,
        "optim.betas": [args.adam_beta1, args.adam_beta2],
        "optim.state": "8bit" if args.optim in ADAMW_8BIT else "float32",
        "optim.eps": args.adam_epsilon,
        "optim.weight_decay": args.weight_decay,
        "optim.weight_decay_on": "matrices",
        "optim.max_grad_norm": args.max_grad_norm if 0 < args.max_grad_norm < math.inf else sys.float_info.max,
        "optim.warmup_steps": args.get_warmup_steps(batches.max_steps),
        "optim.scheduler": getattr(args.lr_scheduler_type, "value", args.lr_scheduler_type),
        "optim.scheduler_kwargs": args.lr_scheduler_kwargs or {},
        "reward.allow_change": True,  # as in TRL. The manifest records the change.
        # The callbacks decide when to save and to evaluate.
        "checkpoint.every": 0,
        "checkpoint.keep": 1,
        "eval.every": 0,
    }


def in_trl_words(error: UserError) -> None:
    """Rewrites the message in place, so that it names the options that the script has set."""
    error.args = (re.sub(r"\b[a-z]+\.[a-z_]+\b", lambda key: _OPTIONS.get(key[0], key[0]), str(error)),)
