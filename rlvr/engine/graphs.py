"""Decode steps captured once for each bucket of row counts, and replayed without the host."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch

from rlvr.engine.cache import CacheShape
from rlvr.errors import UserError, first_line

STEPS_PER_SYNC = 8

# Turns a step into a function that replays it.
Capture = Callable[[Callable[[], None]], Callable[[], None]]


class CudaCapture:
    """Its graphs share one memory pool, which is safe because a step leaves its results in the state.

    No other live graph may have been captured on `stream`: destroying a graph frees its stream's cuBLAS workspace.
    """

    def __init__(self, stream: torch.cuda.Stream) -> None:
        self._pool, self._stream = torch.cuda.graph_pool_handle(), stream

    def __call__(self, step: Callable[[], None]) -> Callable[[], None]:
        # Triton compiles a kernel, and cuBLAS sets itself up, on first use. Neither may happen during capture.
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            step()
        torch.cuda.synchronize()
        graph = torch.cuda.CUDAGraph()
        try:
            # By default a CUDA call from any other thread, such as NCCL's watchdog, would spoil the capture.
            with torch.cuda.graph(graph, pool=self._pool, stream=self._stream, capture_error_mode="thread_local"):
                step()
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            # There is no falling back: a failed capture leaves torch's allocator and current stream half switched.
            raise UserError(
                f"The decode step cannot be captured in a CUDA graph: {first_line(error.__context__ or error)}. "
                "Set rollout.cuda_graphs=false, which samples from the same distribution more slowly."
            ) from error
        return graph.replay


class DecodeGraphs:
    def __init__(self, decode: Callable[[CacheShape], None], capacity: CacheShape, capture: Capture) -> None:
        """Build this while every row is idle: capturing runs the step, and idle rows change nothing."""
        buckets = {min(2**power, capacity.rows) for power in range(capacity.rows.bit_length() + 1)}
        # Largest first, so that the smaller graphs reuse its memory.
        self._replays = {
            rows: capture(partial(decode, replace(capacity, rows=rows))) for rows in sorted(buckets, reverse=True)
        }

    def advance(self, rows: int) -> None:
        replay = self._replays[min(bucket for bucket in self._replays if bucket >= rows)]
        for _ in range(STEPS_PER_SYNC):
            replay()
