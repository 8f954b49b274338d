"""The slow start of every run, done once in the server that `killable` forks from."""

import importlib
from contextlib import suppress

from rlvr.cli.compose import compose_jobs
from rlvr.kernels.cpu.decoding import c_decoding
from rlvr.kernels.cpu.update import update_kernels

for name in (
    *(
        "accelerate",
        "torch._dynamo",
        "transformers.models.qwen3.modeling_qwen3",
        "transformers.tokenization_utils_tokenizers",
    ),
    *("rlvr.commands", "tests.killable"),
):
    importlib.import_module(name)
compose_jobs([])
with suppress(OSError, RuntimeError):  # with no compiler, runs use torch
    c_decoding(16), update_kernels(16)  # the tiny models' head size
