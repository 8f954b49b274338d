"""Makes Triton's interpreter fit to run the kernels on the CPU. TRITON_INTERPRET=1 must precede Triton's import."""

from functools import cache

import torch

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
# The interpreter cannot multiply bfloat16 matrices. Float16 takes the same paths through the kernels.
HALF = torch.bfloat16 if DEVICE.type == "cuda" and torch.cuda.is_bf16_supported(False) else torch.float16


@cache
def prepare():
    if DEVICE.type == "cuda":
        return
    import numpy
    import triton.language as tl
    from triton.runtime import interpreter

    assert isinstance(tl.sum, interpreter.InterpretedFunction), "Triton was imported before TRITON_INTERPRET was set"
    patch, patched = interpreter._patch_lang, set()

    def patch_once(function):
        """Triton repeats this at every call of a helper, which takes most of the time."""
        if function.__module__ not in patched:
            patched.add(function.__module__)
            patch(function)
            # NumPy 2.4 refuses Triton's own version, and with it any `range` whose bound is loaded from memory.
            tl.tensor.__index__ = lambda self: self.handle.data.item()
        return interpreter._LangPatchScope()

    def splat(kind, scalar):
        """Triton's own gives a comparison's result the type of its operands, and 3.9 refuses that as a mask."""
        return interpreter.TensorHandle(numpy.full(kind.shape, scalar.data.flat[0]), scalar.dtype.scalar)

    interpreter._patch_lang = patch_once
    interpreter.interpreter_builder.create_splat = splat
    # Outside debug mode the overflow checks are computed and ignored, which doubles the time.
    interpreter.interpreter_builder.options = interpreter.InterpreterOptions(sanitize_overflow=False)
    numpy.seterr(all="ignore")  # as on a GPU, NaN and overflow in lanes that are thrown away are no event
