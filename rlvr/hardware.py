"""The device, its number format, and whether a run fits its memory.

Whatever is changed here of the process's settings is changed back, since a script may go on to other work.
"""

import ctypes
import os
import platform
import re
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil
import torch
import torch.utils.deterministic

from rlvr.errors import UserError

# On Linux, glibc's heap holds the CPU's tensors.
_GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3  # from malloc.h
_CUBLAS = "CUBLAS_WORKSPACE_CONFIG"
_REMEDY = (
    "Lower train.micro_batch_tokens, rollout.cache_gib or rollout.max_new_tokens, set train.recompute=true, "
    "or choose a smaller model.name."
)


def pick_device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    if name == "cpu":
        return torch.device("cpu")
    if not (match := re.fullmatch(r"cuda(?::([0-9]+))?", name)):
        raise UserError(f"device={name} is not possible: it must be auto, cpu, cuda or cuda:N.")
    index, count = int(match[1] or 0), torch.cuda.device_count()
    if index >= count:
        raise UserError(f"device={name}, but torch sees {count} CUDA devices. Set device=auto, or check the driver.")
    return torch.device("cuda", index)


def pick_dtype(name: str, device: torch.device) -> torch.dtype:
    if name == "auto":
        native = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
        return torch.bfloat16 if native else torch.float32
    return torch.bfloat16 if name == "bfloat16" else torch.float32


def check_memory(device: torch.device, needs: dict[str, int], free: int) -> None:
    """Refuse now: on the CPU, running out later ends in a kill with no message."""
    if sum(needs.values()) > free:
        parts = ", ".join(f"{size / 2**30:.1f} for {purpose}" for purpose, size in needs.items())
        raise UserError(
            f"This run needs about {sum(needs.values()) / 2**30:.1f} GiB of memory ({parts}), but {device} has "
            f"{free / 2**30:.1f} GiB free. {_REMEDY}"
        )


def free_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info(device)[0]
    free = psutil.virtual_memory().available
    with suppress(OSError, ValueError):  # a container's limit, if there is one
        free = min(free, int(Path("/sys/fs/cgroup/memory.max").read_text()) - psutil.Process().memory_info().rss)
    return free


def peak_memory_gib(device: torch.device) -> float:
    """The most that this process has held: allocated on a GPU, resident on the CPU."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device) / 2**30
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset / 2**30
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**30 if sys.platform == "darwin" else 2**20)


def is_out_of_memory(error: BaseException) -> bool:
    """The CPU's allocator raises a plain RuntimeError."""
    plain = isinstance(error, RuntimeError) and "allocate memory" in str(error)
    return plain or isinstance(error, MemoryError | torch.OutOfMemoryError)


@contextmanager
def memory_errors_explained() -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if is_out_of_memory(error):
            raise UserError(f"The run ran out of memory. {_REMEDY}") from error
        raise


@contextmanager
def computing_on(device: torch.device, deterministic: bool = False) -> Iterator[None]:
    with ExitStack() as stack:
        stack.enter_context(torch.cuda.device(device) if device.type == "cuda" else keeping_freed_memory())
        if deterministic and device.type == "cuda" and _CUBLAS not in os.environ:
            os.environ[_CUBLAS] = ":4096:8"
            stack.callback(os.environ.pop, _CUBLAS)
        yield


@contextmanager
def deterministic_algorithms(wanted: bool) -> Iterator[None]:
    if not wanted or torch.are_deterministic_algorithms_enabled():
        yield
        return
    settings: Any = torch.utils.deterministic
    fills, settings.fill_uninitialized_memory = settings.fill_uninitialized_memory, False
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)
        settings.fill_uninitialized_memory = fills


@contextmanager
def keeping_freed_memory() -> Iterator[None]:
    """Otherwise each micro-batch hands its activations back to the system, and the next faults them in page by page."""
    if _GLIBC:
        _GLIBC.mallopt(_MMAP_THRESHOLD, 32 * 2**20)  # the most that it accepts, and where its own rule ends up
        _GLIBC.mallopt(_TRIM_THRESHOLD, -1)
    try:
        yield
    finally:
        if _GLIBC:
            _GLIBC.mallopt(_TRIM_THRESHOLD, 64 * 2**20)  # likewise
        release_freed_memory()


def release_freed_memory() -> None:
    """Larger tensors are mapped apart from the heap, and cannot reuse what it keeps."""
    if _GLIBC:
        _GLIBC.malloc_trim(0)
