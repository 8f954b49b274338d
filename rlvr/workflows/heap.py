"""glibc's heap, which holds the CPU's tensors on Linux."""

import ctypes
import platform

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3  # from malloc.h
_GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def keep_freed_memory() -> None:
    """Otherwise each micro-batch hands its activations back to the system, and the next faults them in page by page."""
    if _GLIBC:
        _GLIBC.mallopt(_MMAP_THRESHOLD, 32 * 2**20)  # the most that it accepts
        _GLIBC.mallopt(_TRIM_THRESHOLD, -1)


def release_freed_memory() -> None:
    """Larger tensors are mapped apart from the heap, and cannot reuse what it keeps."""
    if _GLIBC:
        _GLIBC.malloc_trim(0)
