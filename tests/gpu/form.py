"""The two forms of the GPU check: full sizes on a GPU, and toy sizes on the CPU, which keep the check itself sound."""

from dataclasses import dataclass, replace

import torch

from rlvr.config.training import RolloutConfig
from rlvr.engine.backend import Backend
from rlvr.engine.cache import Capacity
from rlvr.hardware import Determinism, pick_dtype
from rlvr.models.policies import NativePolicy
from tests import tiny


@dataclass(frozen=True)
class Form:
    device: torch.device
    shape: str  # of the model that is timed, from tests/shapes.py
    prompt: int  # tokens
    suffix: int  # tokens of each rollout, when decoding and the update are timed
    many_groups: int
    steps: int  # of the reference run
    new_tokens: int  # of the reference run

    @property
    def on_gpu(self):
        return self.device.type == "cuda"

    @property
    def dtype(self):
        return pick_dtype("auto", self.device)

    @property
    def settings(self):
        return {"device": self.device.type, "prompt": "plain", "wandb.mode": "disabled"}


FULL = Form(torch.device("cuda", 0), "qwen3", prompt=128, suffix=384, many_groups=32, steps=50, new_tokens=512)
SMALL = Form(torch.device("cpu"), "small", prompt=8, suffix=24, many_groups=2, steps=2, new_tokens=8)


def backend_on(model, kernels):
    """As a run would build it for this value of rollout.kernels."""
    backend = Backend(model.spec, model.device, model.dtype, RolloutConfig(kernels=kernels))
    assert backend.record["kernels_fallback"] is None
    return backend


def engine_on(model, kernels, sampling, shape, share=1.0):
    """Its pool is that share of what would hold all of `shape`."""
    capacity = Capacity(shape.rows, shape.span, int(share * shape.blocks(shape.rows)))
    return backend_on(model, kernels).engine(NativePolicy(None, model), sampling, capacity)


def learner_on(model, kernels, **options):
    backend = backend_on(model, kernels)
    learner = tiny.make_learner(model, kernels=backend.logprob_kernels, **options)
    policy = replace(learner.policy, layer_kernels=backend.layer_kernels)
    return replace(learner, policy=policy, determinism=Determinism(True))
