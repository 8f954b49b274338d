"""The learning rate of each step."""

import math

import torch

from rlvr.config.training import OptimConfig, TrainConfig
from rlvr.errors import UserError, first_line


def learning_rates(step: int, train: TrainConfig, config: OptimConfig) -> list[float]:
    """One for each optimiser step that `step` takes. A scheduler of transformers counts those; ours counts steps."""
    last = train.max_updates or train.steps * train.updates_per_step
    updates = range((step - 1) * train.updates_per_step + 1, min(step * train.updates_per_step, last) + 1)
    if config.scheduler:
        return [learning_rate(update, last, config) for update in updates]
    return [learning_rate(step, train.steps, config)] * len(updates)


def learning_rate(step: int, steps: int, config: OptimConfig) -> float:
    """Steps count from 1. A decay would reach 0 at the step after the last, so that none is wasted."""
    if config.scheduler:
        return config.lr * _scheduled_share(step - 1, steps, config)
    if step <= config.warmup_steps:
        return config.lr * step / config.warmup_steps
    progress = (step - 1 - config.warmup_steps) / (steps - config.warmup_steps)
    shares = {"none": 1, "linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2}
    return config.lr * shares[config.decay]


def _scheduled_share(taken: int, steps: int, config: OptimConfig) -> float:
    from transformers import get_scheduler

    idle, options = torch.optim.SGD([torch.zeros(0)], config.lr), dict(config.scheduler_kwargs)
    try:
        scheduler = get_scheduler(str(config.scheduler), idle, config.warmup_steps, steps, options)
        return float(scheduler.lr_lambdas[0](taken))
    except (TypeError, ValueError, ArithmeticError) as error:
        raise UserError(
            f"The scheduler {config.scheduler} cannot be used with the options {options}: {first_line(error)}. "
            "Change them, or choose another."
        ) from error
