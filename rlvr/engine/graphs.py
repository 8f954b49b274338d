"""Decode passes, captured once for each bucket of row counts and each width, and replayed without the host."""

from collections.abc import Callable
from functools import partial

import torch

from rlvr.engine.runner import ModelRunner
from rlvr.engine.state import IDLE, DecodeState
from rlvr.errors import UserError, first_line

PASSES_PER_SYNC = 8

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
    """A pass is captured when it is first wanted."""

    def __init__(self, runner: ModelRunner, state: DecodeState, span: int, capture: Capture) -> None:
        self._runner, self._state, self._span, self._capture = runner, state, span, capture
        self._replays: dict[tuple[int, int, bool], Callable[[], None]] = {}

    def bucket(self, rows: int) -> int:
        """How many rows the graph for `rows` has."""
        return min(2 ** (rows - 1).bit_length(), len(self._state.live))

    def replay(self, rows: int, width: int, looks: bool) -> Callable[[], None]:
        if (form := (self.bucket(rows), width, looks)) not in self._replays:
            # Capturing runs the pass, and idle rows change nothing.
            live = self._state.live.clone()
            self._state.live.fill_(IDLE)
            self._replays[form] = self._capture(partial(self._runner.decode, *form, self._span))
            self._state.live.copy_(live)
        return self._replays[form]
