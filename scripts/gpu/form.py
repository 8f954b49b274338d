"""The sizes of the GPU check's two forms, and a row of its table."""

import multiprocessing
from dataclasses import dataclass
from multiprocessing.context import BaseContext


@dataclass(frozen=True)
class Form:
    device: str
    shape: str  # of the model that is timed, from tests/kernels/triton/shapes.py
    prompt: int  # tokens
    suffix: int  # tokens of each rollout, when decoding and the update are timed
    many_groups: int
    steps: int  # of the reference run
    new_tokens: int  # of the reference run

    def processes(self) -> BaseContext:
        if self.device == "cuda":  # which does not survive a fork
            return multiprocessing.get_context("spawn")
        context = multiprocessing.get_context("forkserver")
        # Installed modules, since the server may not have the checkout on its path.
        context.set_forkserver_preload(["torch._dynamo", "transformers.models.qwen3.modeling_qwen3"])
        return context


FULL = Form("cuda", "qwen3", prompt=128, suffix=384, many_groups=32, steps=50, new_tokens=512)
SMALL = Form("cpu", "small", prompt=8, suffix=24, many_groups=2, steps=2, new_tokens=8)


@dataclass(frozen=True)
class Row:
    name: str
    result: str
    limit: str = ""
    passed: bool | None = None  # of a check
    met: bool | None = None  # of a speed target
