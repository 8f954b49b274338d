"""AdamW on float32 master weights, with clipping, a guard against non-finite gradients and the rate's schedule."""

import math
from collections.abc import Mapping
from typing import Any, cast

import torch
from torch import Tensor, nn

from rlvr.config.training import OptimConfig, TrainConfig
from rlvr.errors import UserError, first_line


class Optimizer:
    def __init__(self, parameters: Mapping[str, nn.Parameter], config: OptimConfig) -> None:
        self._max_norm = config.max_grad_norm
        self._parameters = parameters
        # What AdamW updates and checkpoints store: the parameters themselves, unless they are too coarse.
        # A step of 1e-6 is far below bfloat16's spacing and would be rounded away.
        self.masters: dict[str, Tensor] = {}
        for name, parameter in self._parameters.items():
            coarse = config.master_weights and parameter.dtype != torch.float32
            master = self.masters[name] = parameter.detach().float() if coarse else parameter
            parameter.grad_dtype = master.dtype
            # One lasting buffer: backward adds to it, and a step with no backward still has its zeros.
            parameter.grad = master.grad = torch.zeros_like(master)
        named = self.masters.items()
        spared = {name: master for name, master in named if config.weight_decay_on == "matrices" and master.ndim == 1}
        decayed = {name: master for name, master in named if name not in spared}
        self._order = [*decayed, *spared]
        groups: list[dict[str, Any]] = [{"params": decayed.values()}, {"params": spared.values(), "weight_decay": 0.0}]
        self.adamw = torch.optim.AdamW(
            groups,
            config.lr,
            cast(tuple[float, float], config.betas),
            config.eps,
            config.weight_decay,
            fused=True,
        )

    @property
    def has_masters(self) -> bool:
        return any(master is not self._parameters[name] for name, master in self.masters.items())

    @property
    def device(self) -> torch.device:
        return next(iter(self.masters.values())).device

    @property
    def gradients(self) -> list[Tensor]:
        return [master.grad for master in self.masters.values() if master.grad is not None]

    @torch.no_grad()
    def step(self, rate: float) -> float | None:
        """Apply and clear the gradient. Returns its norm, or None if it was not finite and was discarded."""
        for group in self.adamw.param_groups:
            group["lr"] = rate
        # Row by row: on the CPU, one float32 norm over an embedding's gradient is off in the third digit.
        row_norms = [torch.linalg.vector_norm(each, dim=-1, dtype=torch.float32).flatten() for each in self.gradients]
        total = torch.cat(row_norms).double().norm().float()
        norm = total.item()
        if math.isfinite(norm):
            if norm > self._max_norm:
                nn.utils.clip_grads_with_norm_(self.masters.values(), self._max_norm, total)
            self.adamw.step()
            if self.has_masters:  # in place, since the engine's graphs point here, and on a GPU in a few launches
                torch._foreach_copy_(list(self._parameters.values()), list(self.masters.values()))
        self.clear_gradients()
        return norm if math.isfinite(norm) else None

    def clear_gradients(self) -> None:
        self.adamw.zero_grad(set_to_none=False)

    def state_dict(self) -> dict[str, Any]:
        """AdamW's moments and step counts, by parameter name."""
        return {name: self.adamw.state[master] for name, master in self.masters.items() if master in self.adamw.state}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        by_index = {index: state[name] for index, name in enumerate(self._order) if state}
        self.adamw.load_state_dict({**self.adamw.state_dict(), "state": by_index})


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
