"""The processes of one job. Each holds the whole model and all of a step's groups, and does a share of the work."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from functools import cache
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils._pytree import tree_map_only

from rlvr.errors import ResumableError, UserError, first_line
from rlvr.hardware import gpu_count

T = TypeVar("T")
TIMEOUT = timedelta(minutes=30)  # the longest that a rank waits for the others: an evaluation or a save must fit
BUCKET_NUMBERS = 2**24  # 64 MiB of float32


@dataclass(frozen=True)
class Ranks:
    """The default is one process by itself, for which nothing here communicates."""

    rank: int = 0
    size: int = 1
    device: str | None = None  # this rank's own

    @property
    def main(self) -> bool:
        return self.rank == 0

    def share(self, count: int) -> range:
        """This rank's part of `count` items. It may be empty."""
        return range(count * self.rank // self.size, count * (self.rank + 1) // self.size)

    def most(self, count: int) -> int:
        """The largest part that a rank gets."""
        return -(-count // self.size)

    def gather(self, work: Callable[[], T]) -> list[T]:
        """Every rank's result. If one rank meets a fault that the user must put right, all of them raise it."""
        if self.size == 1:
            return [work()]
        outcomes: list[Any] = [None] * self.size
        try:
            own = work(), None
        except (UserError, OSError) as error:
            own = None, error  # type: ignore[assignment]
        with _peers_alive():
            dist.all_gather_object(outcomes, own)
        for _, fault in outcomes:
            if fault:
                raise fault
        return [result for result, _ in outcomes]

    def together(self, work: Callable[[], T]) -> T:
        """Like `gather`, but each rank keeps its result to itself."""
        results: list[T] = []
        self.gather(lambda: results.append(work()))
        return results[0]

    def lead(self, work: Callable[[], T]) -> T:
        """The main rank alone does the work, and all get its result or its fault."""
        return cast(T, self.gather(lambda: work() if self.main else None)[0])

    def here_if_main(self, work: Callable[[], T]) -> T | None:
        """Like `lead`, for a result that cannot travel: the other ranks get None."""
        return self.together(lambda: work() if self.main else None)

    def check_same(self, describe: Callable[[], Mapping[str, Any]]) -> None:
        """Refuses ranks that describe themselves differently. A key that one of them lacks is no difference."""
        first, *others = self.gather(describe) if self.size > 1 else [{}]
        for rank, other in enumerate(others, 1):
            if keys := [key for key in first if first[key] != other.get(key, first[key])]:
                raise UserError(
                    f"Processes 0 and {rank} differ in {', '.join(keys[:5])}, so they would train on a mixture. Give "
                    "every machine the same settings, data, reward and model."
                )

    def collect(self, own: T) -> list[T]:
        """The main rank gets what the others hold, with its tensors on the CPU. They get nothing."""
        found: list[Any] = [None] * self.size
        sent = None if self.main else tree_map_only(Tensor, lambda tensor: tensor.detach().cpu(), own)
        with _peers_alive():
            dist.gather_object(sent, found if self.main else None, group=_on_the_host(dist.group.WORLD))
        return found[1:] if self.main else []

    def sum_(self, tensors: Sequence[Tensor]) -> None:
        """Sum each over the ranks, in place and in at least float32."""
        if self.size == 1:
            return
        with _peers_alive():
            for bucket in _buckets(tensors):
                alone, sizes = len(bucket) == 1, [tensor.numel() for tensor in bucket]
                joined = bucket[0] if alone else torch.cat([tensor.flatten() for tensor in bucket])
                dist.all_reduce(wide := joined.to(torch.promote_types(joined.dtype, torch.float32)))
                if wide is not bucket[0]:
                    parts = zip(wide.flatten().split(sizes), bucket, strict=True)
                    torch._foreach_copy_(bucket, [part.view_as(tensor) for part, tensor in parts])


def _buckets(tensors: Sequence[Tensor]) -> Iterator[list[Tensor]]:
    """Neighbours of one type, which travel in one message. A tensor that fills a bucket alone needs no copy."""
    bucket: list[Tensor] = []
    size = 0
    for tensor in tensors:
        if bucket and (size + tensor.numel() > BUCKET_NUMBERS or tensor.dtype != bucket[0].dtype):
            yield bucket
            bucket, size = [], 0
        bucket.append(tensor)
        size += tensor.numel()
    if bucket:
        yield bucket


@cache
def _on_the_host(world: Any) -> Any:
    """NCCL would gather objects on the main rank's GPU, which has no room for them."""
    return world if dist.get_backend(world) == "gloo" else dist.new_group(backend="gloo", timeout=TIMEOUT)


def launched_size() -> int:
    """How many processes torchrun or accelerate has started."""
    return int(os.environ.get("WORLD_SIZE", "1"))


def join_ranks(device: str) -> Ranks:
    if (size := launched_size()) == 1:
        return Ranks()
    if device not in ("auto", "cpu", "cuda"):
        raise UserError(f"device={device} would put all {size} processes on one device. Set device=auto.")
    on_cpu = device == "cpu" or (not gpu_count() and device == "auto")
    local = int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
    if not on_cpu and local > torch.cuda.device_count():
        raise UserError(f"{local} processes were started on {torch.cuda.device_count()} GPUs. Start one for each.")
    from accelerate import PartialState

    try:
        state = PartialState(cpu=on_cpu, timeout=TIMEOUT)
    except (RuntimeError, ValueError) as error:
        raise UserError(f"The {size} processes cannot meet: {first_line(error)}. Start them with torchrun.") from error
    if state.num_processes != size:  # each would take itself for the only one, and write the same run
        raise UserError(f"WORLD_SIZE is {size}, but accelerate finds {state.num_processes}. Start them with torchrun.")
    return Ranks(state.process_index, size, "cpu" if on_cpu else str(state.device))


def leave_ranks() -> None:
    """Only after success. Under NCCL this waits for the others, and a rank that has failed must exit to end them."""
    if dist.is_available() and dist.is_initialized():
        dist.destroy_process_group()


@contextmanager
def _peers_alive() -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        raise ResumableError(
            f"Another process of this job has died or stopped answering ({first_line(error)}). "
            "Find its message, then resume."
        ) from error
