"""AdamW on float32 master weights, with clipping, loss scaling and sharding over ranks."""

import math
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from rlvr.config.training import OptimConfig
from rlvr.distributed import Ranks
from rlvr.errors import UserError
from rlvr.hardware import release_freed_memory

State = dict[str, dict[str, Any]]  # AdamW's moments and step count, by parameter name
LOSS_SCALE = "loss scale"  # its entry in a `State`
# A step that overflows is lost with its rollouts, so the scale starts lower and grows sooner than is usual.
_FIRST_SCALE, _STEPS_TO_GROW = 1024.0, 100


class _MasterAdamW(torch.optim.Optimizer):
    """AdamW for the parameters that it is given, which under sharding are one rank's share.

    It updates their masters: the parameters themselves, unless they are too coarse. A step of 1e-6 is far below
    bfloat16's spacing, and would be rounded away.
    """

    def __init__(self, parameters: Iterable[Any], config: OptimConfig, **_: Any) -> None:
        super().__init__(parameters, {"lr": config.lr})
        self.masters: dict[Tensor, Tensor] = {}
        for parameter in self.param_groups[0]["params"]:
            master = parameter if parameter.grad.dtype == parameter.dtype else parameter.detach().float()
            self.masters[parameter], master.grad = master, parameter.grad
        spared = {
            master for master in self.masters.values() if config.weight_decay_on == "matrices" and master.ndim == 1
        }
        groups: list[dict[str, Any]] = [
            {"params": [master for master in self.masters.values() if master not in spared]},
            {"params": [master for master in self.masters.values() if master in spared], "weight_decay": 0.0},
        ]
        options: Any = {"lr": config.lr, "betas": config.betas, "eps": config.eps, "weight_decay": config.weight_decay}
        if config.state == "8bit":
            from bitsandbytes.optim import AdamW8bit

            self.adamw: torch.optim.Optimizer = AdamW8bit(groups, **options)
        else:
            self.adamw = torch.optim.AdamW(groups, **options, fused=True)

    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.adamw.param_groups:
            group["lr"] = self.param_groups[0]["lr"]
        self.adamw.step()
        if coarse := [parameter for parameter, master in self.masters.items() if master is not parameter]:
            # In place, since the engine's graphs point here, and on a GPU in a few launches.
            torch._foreach_copy_(coarse, [self.masters[parameter] for parameter in coarse])


class Optimizer:
    def __init__(self, parameters: Mapping[str, nn.Parameter], config: OptimConfig, ranks: Ranks | None = None) -> None:
        self._parameters, self._max_norm, self._ranks = parameters, config.max_grad_norm, ranks or Ranks()
        for parameter in parameters.values():
            parameter.grad_dtype = torch.float32 if config.master_weights else parameter.dtype
            # One lasting buffer: backward adds to it, and a step with no backward still has its zeros.
            parameter.grad = torch.zeros_like(parameter, dtype=parameter.grad_dtype)
        make: Any = partial(_MasterAdamW, config=config)
        if self._ranks.size > 1:  # each rank updates its share, and sends the others the new parameters
            from torch.distributed.optim import ZeroRedundancyOptimizer

            if len({parameter.dtype for parameter in parameters.values()}) > 1:
                raise UserError(
                    "This model keeps some weights in float32, and weights of two types cannot be shared out over "
                    "processes. Set lora.rank=16 or model.dtype=float32, or use one process."
                )
            self._stepper: Any = ZeroRedundancyOptimizer(list(parameters.values()), make, lr=config.lr)
        else:
            self._stepper = make(parameters.values())
        self._own: _MasterAdamW = getattr(self._stepper, "optim", self._stepper)
        self.adamw: Any = self._own.adamw
        names = {self._own.masters.get(parameter): name for name, parameter in parameters.items()}
        # This rank's masters, in AdamW's order.
        self._share = {names[master]: master for group in self.adamw.param_groups for master in group["params"]}
        # float16's range is narrow, so its gradients are taken of a larger loss.
        narrow = any(parameter.dtype == torch.float16 for parameter in parameters.values())
        self._scaling = {"scale": _FIRST_SCALE, "sound": 0, "overflows": 0} if narrow else None
        self.steps = 0  # that this object has applied

    @property
    def masters(self) -> dict[str, Tensor]:
        """By name. Where another rank holds the master, the parameter stands in."""
        return {name: self._own.masters.get(parameter, parameter) for name, parameter in self._parameters.items()}

    @property
    def has_masters(self) -> bool:
        return any(parameter.grad_dtype != parameter.dtype for parameter in self._parameters.values())

    @property
    def device(self) -> torch.device:
        return next(iter(self._parameters.values())).device

    @property
    def gradients(self) -> list[Tensor]:
        return [parameter.grad for parameter in self._parameters.values() if parameter.grad is not None]

    def free_gradients(self) -> None:
        """Between updates they are zero, and a small card has better use for their memory."""
        for tensor in (*self._parameters.values(), *self._own.masters.values()):
            tensor.grad = None

    def hold_gradients(self) -> None:
        """Before anything reads or writes them."""
        if len(self.gradients) < len(self._parameters):
            release_freed_memory()
            for parameter in self._parameters.values():
                parameter.grad = torch.zeros_like(parameter, dtype=parameter.grad_dtype)
            for weight, master in self._own.masters.items():
                master.grad = weight.grad

    @property
    def loss_scale(self) -> float:
        """What the loss is to be multiplied by before its backward pass."""
        return self._scaling["scale"] if self._scaling else 1.0

    @property
    def metrics(self) -> dict[str, float]:
        return {"loss_scale": self.loss_scale, "overflows": self._scaling["overflows"]} if self._scaling else {}

    @torch.no_grad()
    def step(self, rate: float) -> float | None:
        """Apply and clear the gradient. Returns its norm, or None if it was not finite and was discarded."""
        if finite := math.isfinite(norm := _norm(self.gradients) / self.loss_scale):
            divisor = self.loss_scale * ((norm + 1e-6) / self._max_norm if norm > self._max_norm else 1)
            # torch's fused AdamW divides by this as it reads the gradient, which saves a pass over it.
            self.adamw.grad_scale = (
                None if divisor == 1 else self.gradients[0].new_full((), divisor, dtype=torch.float32)
            )
            if not isinstance(self.adamw, torch.optim.AdamW):
                self.clip_gradients()
            self._stepper.param_groups[0]["lr"] = rate
            if not self.adamw.state:  # so that the moments do not settle in the activations' blocks, and pin them
                torch.cuda.empty_cache()
            self.steps += 1
            self._stepper.step()
        if self._scaling and norm != 0:
            self._rescale(self._scaling, finite)
        self.clear_gradients()
        return norm if finite else None

    def clip_gradients(self) -> None:
        """Within a step, does now what AdamW would do as it reads them."""
        if self.adamw.grad_scale is not None:
            torch._foreach_div_(self.gradients, self.adamw.grad_scale)
            self.adamw.grad_scale = None

    def clear_gradients(self) -> None:
        torch._foreach_zero_(self.gradients)

    def state_dict(self) -> State:
        """This rank's share."""
        own = {name: self.adamw.state[master] for name, master in self._share.items() if master in self.adamw.state}
        return own | ({LOSS_SCALE: self._scaling} if self._scaling else {})

    def load_state_dict(self, state: State) -> None:
        """Of all ranks, however many there were."""
        by_index = {index: state[name] for index, name in enumerate(self._share) if name in state}
        self.adamw.load_state_dict({**self.adamw.state_dict(), "state": by_index})
        if self._scaling:
            self._scaling = dict(state.get(LOSS_SCALE, self._scaling))

    def collect(self) -> tuple[dict[str, Tensor], State]:
        """Every rank calls this. The main one gets all the masters and all the state, in the parameters' order."""
        masters, state = self.masters, self.state_dict()
        if self._ranks.size > 1:
            own = self._share if self.has_masters else {}, state
            for their_masters, their_state in self._ranks.collect(own):
                masters, state = masters | their_masters, state | their_state
        return masters, {name: state[name] for name in (*masters, LOSS_SCALE) if name in state}

    @torch.no_grad()
    def finish(self) -> None:
        """Every rank calls this after its last step, and then holds all the masters, in place of the gradients."""
        if self._ranks.size > 1 and self.has_masters:
            self.hold_gradients()
            self.clear_gradients()
            buffers: dict[Tensor, Tensor] = dict(zip(self._parameters.values(), self.gradients, strict=True))
            for parameter, master in self._own.masters.items():
                buffers[parameter].copy_(master)
            self._ranks.sum_(self.gradients)
            self._own.masters = buffers

    @staticmethod
    def _rescale(scaling: dict[str, float], finite: bool) -> None:
        scaling["sound"] = scaling["sound"] + 1 if finite else 0
        if not finite:
            scaling["scale"], scaling["overflows"] = scaling["scale"] / 2, scaling["overflows"] + 1
        elif scaling["sound"] % _STEPS_TO_GROW == 0:
            scaling["scale"] *= 2


def _norm(gradients: list[Tensor]) -> float:
    if gradients[0].is_cpu:  # row by row, since one float32 norm over an embedding's gradient is off in the third digit
        norms = torch.cat([torch.linalg.vector_norm(grad, dim=-1, dtype=torch.float32).flatten() for grad in gradients])
    else:
        norms = torch.stack(torch._foreach_norm(gradients, dtype=torch.float32))
    return norms.double().norm().float().item()
