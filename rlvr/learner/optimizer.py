"""AdamW on float32 master weights, with clipping, a guard against non-finite gradients and the rate's schedule."""

import math
from collections.abc import Mapping
from typing import Any, cast

import torch
from torch import Tensor, nn

from rlvr.config.training import OptimConfig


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
        self._adamw = torch.optim.AdamW(
            self.masters.values(),
            config.lr,
            cast(tuple[float, float], config.betas),
            1e-8,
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
        self._adamw.param_groups[0]["lr"] = rate
        # Row by row: on the CPU, one float32 norm over an embedding's gradient is off in the third digit.
        row_norms = [torch.linalg.vector_norm(each, dim=-1, dtype=torch.float32).flatten() for each in self.gradients]
        total = torch.cat(row_norms).double().norm().float()
        norm = total.item()
        if math.isfinite(norm):
            if norm > self._max_norm:
                nn.utils.clip_grads_with_norm_(self.masters.values(), self._max_norm, total)
            self._adamw.step()
            for name, master in self.masters.items():
                if master is not self._parameters[name]:
                    self._parameters[name].copy_(master)  # in place: the sampler's graphs point here
        self._adamw.zero_grad(set_to_none=False)
        return norm if math.isfinite(norm) else None

    def state_dict(self) -> dict[str, Any]:
        """AdamW's moments and step counts, by parameter name."""
        return {name: self._adamw.state[master] for name, master in self.masters.items() if master in self._adamw.state}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        by_index = {index: state[name] for index, name in enumerate(self.masters) if state}
        self._adamw.load_state_dict({**self._adamw.state_dict(), "state": by_index})


def learning_rate(step: int, steps: int, config: OptimConfig) -> float:
    """Steps count from 1. A decay would reach 0 at the step after the last, so that none is wasted."""
    if step <= config.warmup_steps:
        return config.lr * step / config.warmup_steps
    progress = (step - 1 - config.warmup_steps) / (steps - config.warmup_steps)
    shares = {"none": 1, "linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2}
    return config.lr * shares[config.decay]
