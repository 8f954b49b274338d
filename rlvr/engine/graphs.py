"""Decode passes, captured once for each bucket of row counts and each width, and replayed without the host."""

import gc
from collections.abc import Callable
from functools import partial

import torch

from rlvr.engine.cache import Capacity
from rlvr.engine.drafts import DraftPolicy
from rlvr.engine.runner import ModelRunner
from rlvr.errors import UserError, first_line
from rlvr.hardware import is_out_of_memory

PASSES_PER_SYNC = 8
FEWEST_ROWS = 8  # of a graph, since a GPU takes no less time for fewer

# Turns a step into a function that replays it.
Capture = Callable[[Callable[[], None]], Callable[[], None]]


class CudaCapture:
    """Its graphs share one memory pool, which is safe because a step leaves its results in the state.

    No other live graph may have been captured on `stream`: destroying a graph frees its stream's cuBLAS workspace.
    """

    def __init__(self, stream: torch.cuda.Stream) -> None:
        gc.collect()  # an earlier run's graph, if it were collected during a capture, would spoil it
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
        except RuntimeError as error:
            if is_out_of_memory(error):
                raise
            # There is no falling back: a failed capture leaves torch's allocator and current stream half switched.
            raise UserError(
                f"The decode step cannot be captured in a CUDA graph: {first_line(error.__context__ or error)}. "
                "Set rollout.cuda_graphs=false, which samples from the same distribution more slowly."
            ) from error
        return graph.replay


class DecodeGraphs:
    """All are captured at once: later, a reward's thread may be using the GPU, which would spoil a capture."""

    def __init__(self, runner: ModelRunner, capacity: Capacity, drafts: DraftPolicy, capture: Capture) -> None:
        """Build this while every row is idle: capturing runs the pass, and idle rows change nothing."""
        self._rows = capacity.rows
        buckets = {self.bucket(rows) for rows in range(1, capacity.rows + 1)}
        forms = [(rows, *form) for rows in buckets for form in drafts.forms(rows)]
        # Most tokens first, so that the smaller graphs reuse its memory.
        forms.sort(key=lambda form: (form[0] * form[1], form), reverse=True)
        self.replays = {form: capture(partial(runner.decode, *form, capacity.span)) for form in forms}

    def bucket(self, rows: int) -> int:
        """How many rows the graph for `rows` has."""
        return min(max(FEWEST_ROWS, 2 ** (rows - 1).bit_length()), self._rows)
