"""The device, its number format, and whether a run fits its memory.

Whatever is changed here of the process's settings is changed back, since a script may go on to other work.
"""

import ctypes
import gc
import platform
import re
import subprocess
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any, TypeVar

import psutil
import torch
import torch.utils.deterministic

from rlvr.console import warn
from rlvr.errors import UserError, first_line

# On Linux, glibc's heap holds the CPU's tensors.
_GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3  # from malloc.h
_REMEDY = (
    "Lower train.micro_batch_tokens, rollout.cache_gib or rollout.max_new_tokens, set train.recompute=true, "
    "or choose a smaller model.name."
)
_NO_GPU = "Found no NVIDIA driver", "No CUDA GPUs are available"  # torch's words for a machine that simply has none
_TORCH_BUILDS = "https://pytorch.org/get-started/locally"

T = TypeVar("T")


def pick_device(name: str) -> torch.device:
    if name == "cpu":
        return torch.device("cpu")
    if not (match := re.fullmatch(r"auto|cuda(?::([0-9]+))?", name)):
        raise UserError(f"device={name} is not possible: it must be auto, cpu, cuda or cuda:N.")
    index, count = int(match[1] or 0), gpu_count()
    if index < count:
        _try_out(device := torch.device("cuda", index))
        return device
    if count or torch.version.cuda:
        cause = f"torch sees {count} CUDA devices. Check the driver and CUDA_VISIBLE_DEVICES"
    else:  # as PyPI's is for Windows
        cause = f"torch {torch.__version__} is built for no CUDA devices. Install a build with CUDA ({_TORCH_BUILDS})"
    if name != "auto":
        raise UserError(f"device={name}, but {cause}, or set device=auto.")
    if not torch.version.cuda and _driver_lists_a_gpu():
        warn(f"The GPU is not used: {cause}, or set device=cpu.")
    return torch.device("cpu")


def gpu_count() -> int:
    """A GPU that torch cannot start is refused, since `auto` would otherwise take the CPU without a word."""
    with warnings.catch_warnings(action="ignore"):  # torch warns of the same faults, at length
        if torch.cuda.is_available():
            return torch.cuda.device_count()
        try:
            if torch.version.cuda:
                torch.cuda.init()
        except RuntimeError as error:
            if not str(error).startswith(_NO_GPU):
                raise UserError(
                    f"torch {torch.__version__} cannot start the GPU: {first_line(error).split('. Please')[0]}. "
                    f"It needs a working driver for CUDA {torch.version.cuda}. Update the driver, install torch's "
                    f"build for the CUDA version that nvidia-smi shows ({_TORCH_BUILDS}), or set device=cpu."
                ) from error
    return 0


def _driver_lists_a_gpu() -> bool:
    try:
        return subprocess.check_output(["nvidia-smi", "-L"], stderr=subprocess.DEVNULL, timeout=30).startswith(b"GPU")
    except (OSError, subprocess.SubprocessError):
        return False


def _try_out(device: torch.device) -> None:
    """torch takes a card that it has no code for, and fails at the first operation."""
    try:
        with warnings.catch_warnings(action="ignore"):
            torch.ones(1, device=device).item()
    except RuntimeError as error:
        if "no kernel image" not in str(error):
            raise UserError(
                f"{device} cannot be used: {first_line(error)}. See with nvidia-smi whether another program holds it, "
                "or choose another device."
            ) from error
        major, minor = torch.cuda.get_device_capability(device)
        build = "for CUDA 12.6" if (major, minor) < (7, 5) else "for a newer CUDA"
        raise UserError(
            f"torch {torch.__version__} has no code for the {torch.cuda.get_device_name(device)} (sm_{major}{minor}), "
            f"only for {', '.join(torch.cuda.get_arch_list())}. Install torch's build {build} ({_TORCH_BUILDS}), "
            "or set device=cpu."
        ) from error


def pick_dtype(name: str, device: torch.device) -> torch.dtype:
    native = device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)
    if name == "bfloat16" and device.type == "cuda" and not native:
        raise UserError(
            f"model.dtype=bfloat16, but the {torch.cuda.get_device_name(device)} has no bfloat16 arithmetic, which "
            "came with Ampere. Set model.dtype=auto, which chooses float16 on this card."
        )
    if name == "auto":
        return torch.bfloat16 if native else torch.float16 if device.type == "cuda" else torch.float32
    return getattr(torch, name)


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
        gc.collect()  # a model that a script has trained and deleted refers to itself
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
    """The CPU's allocator, CUDA's driver and cuBLAS each raise a plain RuntimeError."""
    plain = isinstance(error, RuntimeError) and re.search("allocate memory|out of memory|_ALLOC_FAILED", str(error))
    return bool(plain) or isinstance(error, MemoryError | torch.OutOfMemoryError)


@contextmanager
def memory_errors_explained() -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if is_out_of_memory(error):
            raise UserError(f"The run ran out of memory. {_REMEDY}") from error
        raise


def computing_on(device: torch.device) -> AbstractContextManager[Any]:
    return torch.cuda.device(device) if device.type == "cuda" else keeping_freed_memory()


class Determinism:
    """Runs work with torch's deterministic algorithms, as far as there are any."""

    def __init__(self, wanted: bool = False) -> None:
        self._wanted = wanted
        self.lacking: str | None = None  # the first operation that had none

    def run(self, work: Callable[[], T], undo: Callable[[], None] = lambda: None) -> T:
        """If an operation refuses, the work is undone and done again.

        Telling torch from the start to warn instead would not do: its attention then takes its varying form.
        """
        try:
            with _deterministic_algorithms(warn_only=bool(self.lacking)) if self._wanted else nullcontext():
                return work()
        except Exception as error:  # a user's function has its own wrapped
            refusal = re.match(r"(.+?) does not have a deterministic implementation", str(error.__cause__ or error))
            if not (refusal and self._wanted) or self.lacking:
                raise
        self.lacking = refusal[1]
        warn(
            f"torch's {self.lacking} has no deterministic form. The run goes on, and manifest.json records this. "
            "Repeating or resuming the run may round differently."
        )
        undo()
        return self.run(work, undo)


@contextmanager
def _deterministic_algorithms(warn_only: bool) -> Iterator[None]:
    settings: Any = torch.utils.deterministic
    mode, only_warned = (
        torch.are_deterministic_algorithms_enabled(),
        torch.is_deterministic_algorithms_warn_only_enabled(),
    )
    fills, settings.fill_uninitialized_memory = settings.fill_uninitialized_memory, False
    torch.use_deterministic_algorithms(True, warn_only=warn_only)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(mode, warn_only=only_warned)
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
    """Larger tensors are mapped apart from the heap, and cannot reuse what it keeps. Nor can they torch's blocks."""
    torch.cuda.empty_cache()
    if _GLIBC:
        _GLIBC.malloc_trim(0)
