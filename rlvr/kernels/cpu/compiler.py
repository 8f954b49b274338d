"""Builds the C kernels, and calls them on tensors."""

import ctypes
import os
import shlex
import subprocess
import tempfile
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

# Sums may be reordered, which lets them be vectorised. Unlike with -ffast-math, NaN stays NaN.
_ARITHMETIC = "-ffp-contract=fast -fassociative-math -fno-signed-zeros -fno-trapping-math -fno-math-errno"
_FLAGS = f"-O3 -march=native -fopenmp -shared -fPIC {_ARITHMETIC}".split()
_TYPES = {torch.float32, torch.int64, torch.bool}
_NUMBERS: dict[type, Any] = {int: ctypes.c_int64, bool: ctypes.c_int64, float: ctypes.c_float}


class Library:
    def __init__(self, path: Path) -> None:
        self._library = ctypes.CDLL(str(path))

    def constant(self, name: str) -> int:
        return ctypes.c_int64.in_dll(self._library, name).value

    def call(self, name: str, *arguments: Tensor | float | None) -> None:
        """A tensor or None is passed as a pointer, an int as int64 and a float as float32."""
        function = getattr(self._library, name)
        if function.argtypes is None:
            function.argtypes = [_NUMBERS.get(type(argument), ctypes.c_void_p) for argument in arguments]
        function(*[value if value is None or type(value) in _NUMBERS else _address(value) for value in arguments])


def _address(tensor: Any) -> int:
    assert tensor.is_cpu and tensor.is_contiguous() and tensor.dtype in _TYPES
    return tensor.data_ptr()


@cache
def build(files: tuple[str, ...], head_dim: int) -> Library:
    """Takes about a second, so nothing is kept on disk. The compiler is $CC, or else cc."""
    compiler, sources = shlex.split(os.environ.get("CC") or "cc"), map(Path(__file__).with_name, files)
    with tempfile.TemporaryDirectory() as scratch:
        target = Path(scratch) / "kernels.so"
        command = [*compiler, *_FLAGS, f"-DDIM={head_dim}", *map(str, sources), "-o", str(target)]
        result = subprocess.run(command, capture_output=True, text=True, errors="replace")
        if result.returncode:
            raise RuntimeError(next((line for line in result.stderr.splitlines() if "error" in line), result.stderr))
        return Library(target)
