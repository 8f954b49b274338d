"""The machine's measured ceilings, and the least time in which they allow a piece of work to be done."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

from benchmarks.workload import GROUP_SIZE, Batch, Work, clock
from rlvr.engine.cache import token_bytes
from rlvr.models.spec import DecoderSpec

ADAMW_BYTES = 7 * 4  # a parameter: it reads the gradient, and reads and writes the weight and two moments


@dataclass(frozen=True)
class Limits:
    flops: float  # a second
    bandwidth: float  # bytes a second

    def floor(self, spec: DecoderSpec, work: Work, batch: Batch, trains: bool) -> float:
        """Seconds, with each prompt run once for its group and no update for a group that is not mixed."""
        dtype, query = getattr(torch, work.dtype), spec.qkv_widths[0]
        body = spec.layers * spec.hidden * (sum(spec.qkv_widths) + query + 3 * spec.mlp)
        head, rows = spec.vocab * spec.hidden, len(batch) * GROUP_SIZE

        def forward(tokens: int, context: float, predictions: int) -> float:
            return 2 * (tokens * (body + 2 * spec.layers * query * context) + predictions * head) / self.flops

        def prefill(length: int) -> float:
            return forward(length, length / 2, 1)

        prompts = [len(each.ids) for each in batch]
        seconds = sum(map(prefill, prompts))
        for drawn in range(1, work.new_tokens):
            moved = (body + head) * dtype.itemsize + (sum(prompts) + rows * drawn) * token_bytes(spec, dtype)
            seconds += max(moved / self.bandwidth, forward(rows, sum(prompts) / len(batch) + drawn, rows))
        if trains:
            fed = GROUP_SIZE * (work.new_tokens - 1)
            for length in (len(each.ids) for each in batch if each.mixed):
                seconds += 3 * (prefill(length) + forward(fed, length + work.new_tokens / 2, fed))
            seconds += (body + head * (1 if spec.tied else 2)) * ADAMW_BYTES / self.bandwidth
        return seconds


def measure(work: Work) -> Limits:
    """The best of several large matmuls, and of several passes over a gibibyte."""
    device, dtype = torch.device(work.device), getattr(torch, work.dtype)
    size = 8192 if work.device == "cuda" else 2048
    square = torch.randn(size, size, device=device, dtype=dtype)
    matmul = min(_best(work, lambda: square @ square), _best(work, lambda: square @ square.T))
    block = torch.rand(2**28, device=device)
    passes = (block.nbytes / _best(work, block.sum), 2 * block.nbytes / _best(work, block.neg_))
    return Limits(2 * size**3 / matmul, max(passes))


def _best(work: Work, run: Callable[[], object]) -> float:
    def once() -> float:
        began = clock(work)
        run()
        return clock(work) - began

    return min(once() for _ in range(12))
