"""Decode steps captured once for each bucket of row counts, and replayed without the host."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch

from rlvr.sampler.state import Extent

STEPS_PER_SYNC = 8

# Turns a step into a function that replays it.
Capture = Callable[[Callable[[], None]], Callable[[], None]]


class CudaCapture:
    """Its graphs share one memory pool, which is safe because a step leaves its results in the state."""

    def __init__(self) -> None:
        self._pool = torch.cuda.graph_pool_handle()
        self._stream = torch.cuda.Stream()

    def __call__(self, step: Callable[[], None]) -> Callable[[], None]:
        # cuBLAS sets itself up on a stream's first use, which must not happen during capture.
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            step()
        torch.cuda.current_stream().wait_stream(self._stream)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, pool=self._pool, stream=self._stream):
            step()
        return graph.replay


class DecodeGraphs:
    def __init__(self, decode: Callable[[Extent], None], capacity: Extent, capture: Capture) -> None:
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
