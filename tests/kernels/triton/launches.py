"""Catches Triton launches, which torch's dispatcher never sees, so that they can be replayed or only compiled."""

from contextlib import contextmanager
from functools import partial
from unittest.mock import patch

from triton.runtime.jit import KernelInterface


@contextmanager
def intercepted(handle):
    """`kernel[grid](*args, **options)` calls `handle(kernel, grid, *args, **options)` instead."""
    with patch.object(KernelInterface, "__getitem__", lambda kernel, grid: partial(handle, kernel, grid)):
        yield
