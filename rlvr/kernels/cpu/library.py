"""Builds the C kernels, and calls them on tensors."""

import ctypes
import os
import shlex
import subprocess
import tempfile
from functools import cache
from pathlib import Path

import torch
from torch import Tensor

from rlvr.kernels.triton.state import State

# Sums may be reordered, which lets them be vectorised. Unlike with -ffast-math, NaN stays NaN.
_ARITHMETIC = "-ffp-contract=fast -fassociative-math -fno-signed-zeros -fno-trapping-math -fno-math-errno"
_FLAGS = f"-O3 -march=native -fopenmp -shared -fPIC {_ARITHMETIC}".split()
_TYPES = {torch.float32, torch.int64, torch.bool}


class Library:
    def __init__(self, path: Path) -> None:
        self._library = ctypes.CDLL(str(path))
        self._panel = ctypes.c_int64.in_dll(self._library, "panel_rows").value

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        """`F.linear`, for x [rows, inputs] of up to a few dozen rows."""
        (rows, inputs), outputs = x.shape, len(weight)
        y, panels = x.new_empty(rows, outputs), x.new_empty(-(-rows // self._panel), inputs, self._panel)
        self._call("linear", x, weight, y, panels, rows, inputs, outputs, torch.get_num_threads())
        return y if bias is None else y.add_(bias)

    def add_norm(self, x: Tensor, update: Tensor | None, norm_weight: Tensor, eps: float) -> Tensor:
        """Adds the update to the residual stream x [rows, hidden] in place, and returns its RMSNorm."""
        normed = torch.empty_like(x)
        self._call("add_norm", x, update, norm_weight, normed, *x.shape, float(eps))
        return normed

    def swiglu(self, gate_up: Tensor) -> Tensor:
        product = gate_up.new_empty(len(gate_up), gate_up.shape[1] // 2)
        self._call("swiglu", gate_up, product, *product.shape, torch.get_num_threads())
        return product

    def attend(
        self,
        qkv: Tensor,
        state: State,
        layer: int,
        rotation: Tensor,
        norm_weights: tuple[Tensor, Tensor] | None,
        eps: float,
    ) -> Tensor:
        """QK-norm, RoPE, the cache write and attention: from qkv [rows, all heads * dim] to [rows, heads * dim]."""
        _, _, _, kv_heads, prompt_span, dim = state.prompt_cache.shape
        rows, heads, suffix_span = len(qkv), qkv.shape[1] // dim - 2 * kv_heads, state.suffix_cache.shape[4]
        mixed, threads = qkv.new_empty(rows, heads * dim), torch.get_num_threads()
        self._call(
            "attend",
            *(qkv, *(norm_weights or (None, None)), rotation, *state.prompt_cache[layer], *state.suffix_cache[layer]),
            *(state.active, state.slot_of_row, state.prompt_length, state.length),
            *(qkv.new_empty(threads, prompt_span + suffix_span), mixed),
            *(rows, heads, kv_heads, state.group_size, prompt_span, suffix_span, float(eps), threads),
        )
        return mixed

    def _call(self, name: str, *arguments: Tensor | float | None) -> None:
        getattr(self._library, name)(*map(_as_c, arguments))


def _as_c(argument: Tensor | float | None) -> object:
    if isinstance(argument, Tensor):
        assert argument.is_cpu and argument.is_contiguous() and argument.dtype in _TYPES
        return ctypes.c_void_p(argument.data_ptr())
    if argument is None:
        return None
    return ctypes.c_int64(argument) if isinstance(argument, int) else ctypes.c_float(argument)


@cache
def build(head_dim: int) -> Library:
    """Takes about a second, so nothing is kept on disk. The compiler is $CC, or else cc."""
    compiler, sources = (
        shlex.split(os.environ.get("CC") or "cc"),
        map(Path(__file__).with_name, ("layer.c", "linear.c")),
    )
    with tempfile.TemporaryDirectory() as scratch:
        target = Path(scratch) / "kernels.so"
        command = [*compiler, *_FLAGS, f"-DDIM={head_dim}", *map(str, sources), "-o", str(target)]
        result = subprocess.run(command, capture_output=True, text=True, errors="replace")
        if result.returncode:
            raise RuntimeError(next((line for line in result.stderr.splitlines() if "error" in line), result.stderr))
        return Library(target)
