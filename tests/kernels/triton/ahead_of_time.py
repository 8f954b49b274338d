"""Compiles every kernel for a GPU that is not there, and prints what each needs as JSON Lines.

The real launchers run on the meta device, so Triton specialises on the arguments that it would get in a run.
Usage, without TRITON_INTERPRET: python -m tests.kernels.triton.ahead_of_time qwen3:bfloat16:90 ...
"""

import json
import re
import subprocess
import sys
import tempfile
from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import patch

import torch
from triton import knobs
from triton.backends.compiler import GPUTarget
from triton.runtime import driver

from rlvr.engine.cache import CacheShape, Capacity
from rlvr.engine.runner import ModelRunner
from rlvr.engine.sampling import Sampling
from rlvr.engine.state import DecodeState
from rlvr.kernels.triton import attention as paged
from rlvr.kernels.triton.decoding import TRITON_DECODING
from rlvr.kernels.triton.layer import TRITON_LAYER
from rlvr.kernels.triton.logprobs import TRITON_LOGPROBS
from rlvr.models.decoder import Decoder
from tests.kernels.triton.launches import intercepted
from tests.shapes import SHAPES

META = torch.device("meta")


def launch_all(model, capacity, width, row_counts, first_row):
    lengths = [capacity.prompt_span, capacity.suffix_span]
    attention, tokens = TRITON_LAYER.attention([lengths], META), torch.zeros(sum(lengths), dtype=int, device=META)
    model(tokens, tokens, lambda _, *heads: attention(*heads), kernels=TRITON_LAYER).sum().backward()
    launch_sampling(model, capacity, width, row_counts, first_row)


@torch.no_grad()
def launch_sampling(model, capacity, width, row_counts, first_row):
    room = Capacity(capacity.rows, capacity.span, capacity.blocks(capacity.rows))
    state = DecodeState(model.spec, room, width, META, model.dtype)
    for sampling in (Sampling(0.8, 0.9, 0.8, (0,), 9), Sampling(0.0, 1.0, 1.0, (0,), 9)):
        runner = ModelRunner(model, state, sampling, TRITON_DECODING)
        for rows in row_counts:
            runner.decode(rows, width, width > 1, room.span)
        runner.prefill([(1, 0, capacity.prompt_span)])
        runner.prefill([(slot, 0, room.span) for slot in range(8)])
    logits = model.head.new_empty(row_counts[0], model.spec.vocab)
    targets, upstream = state.length[first_row:], state.scores.flatten()[first_row:]
    TRITON_LOGPROBS.forward(logits, model.logit_mask, targets, 0.8)
    TRITON_LOGPROBS.backward(logits, model.logit_mask, targets, 0.8, upstream)


def compile_all(shape, dtype, capability):
    """The compiled kernels of one run, and the names of those that a run of other sizes adds."""
    target = GPUTarget("cuda", capability, 32)
    driver.set_active(
        SimpleNamespace(
            get_current_device=lambda: capability, get_current_stream=lambda _: 0, get_current_target=lambda: target
        )
    )
    model, compiled = Decoder(replace(SHAPES[shape], layers=2), META, getattr(torch, dtype)), {}

    def only_compile(kernel, grid, *args, **options):
        assert all(each.is_contiguous() for each in args if isinstance(each, torch.Tensor))
        result = kernel.run(*args, grid=grid, warmup=True, **options)
        compiled[result.hash] = result

    cores = capability >= 80 and dtype != "float32"
    with intercepted(only_compile), patch.object(paged, "has_tensor_cores", lambda _: cores):
        launch_all(model, CacheShape(256, 32, 128, 512), 4, [256, 8], first_row=0)
        first = dict(compiled)
        launch_all(model, CacheShape(255, 255, 1, 333), 1, [255, 17, 16, 2, 1], first_row=1)
    return first.values(), [each.name for key, each in compiled.items() if key not in first]


def needs(kernel):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        usage = subprocess.check_output([knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name], text=True)
    registers, stack = map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())
    marks = {"tf32": "tf32", "atomics": r"\b(atom|red)\.", "tensor cores": r"mma\.", "prefetch": r"cp\.async\.cg"}
    return {
        "name": kernel.name,
        "shared": kernel.metadata.shared,
        "registers": registers,
        "spilled": stack,
        "uses": [mark for mark, pattern in marks.items() if re.search(pattern, kernel.asm["ptx"])],
    }


if __name__ == "__main__":
    for case in sys.argv[1:]:
        shape, dtype, capability = case.split(":")
        kernels, added = compile_all(shape, dtype, int(capability))
        print(json.dumps({"case": case, "kernels": [needs(each) for each in kernels], "added": added}), flush=True)
