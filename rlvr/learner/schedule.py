"""The learning rate of each step."""

import math

from rlvr.config.training import OptimConfig


def learning_rate(step: int, steps: int, config: OptimConfig) -> float:
    """Steps count from 1. A decay would reach 0 at the step after the last, so that none is wasted."""
    if step <= config.warmup_steps:
        return config.lr * step / config.warmup_steps
    progress = (step - 1 - config.warmup_steps) / (steps - config.warmup_steps)
    shares = {"none": 1, "linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2}
    return config.lr * shares[config.decay]
