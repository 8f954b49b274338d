"""A device's measured ceilings, and the least time in which they allow a piece of work to be done."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch

from rlvr.engine.cache import token_bytes
from rlvr.hardware import free_bytes
from rlvr.models.spec import DecoderSpec

_ADAMW_BYTES = 7 * 4  # a parameter: it reads the gradient, and reads and writes the weight and two moments


@dataclass(frozen=True)
class Limits:
    flops: float  # a second
    bandwidth: float  # bytes a second

    def __str__(self) -> str:
        return f"{self.flops / 1e9:,.0f} GFLOP/s and {self.bandwidth / 1e9:,.0f} GB/s"


@dataclass(frozen=True)
class Floor:
    """The least seconds for a group of rollouts on each of some prompts, which are given by their lengths."""

    limits: Limits
    spec: DecoderSpec
    dtype: torch.dtype
    group_size: int
    new_tokens: int

    def sampling(self, prompts: Sequence[int]) -> float:
        """A prompt is run once for its group. A pass takes as long as its arithmetic or its bytes, if that is more."""
        rows, weights = len(prompts) * self.group_size, (self._body + self._head) * self.dtype.itemsize
        seconds = sum(map(self._prefill, prompts))
        for drawn in range(1, self.new_tokens):
            moved = weights + (sum(prompts) + rows * drawn) * token_bytes(self.spec, self.dtype)
            seconds += max(
                moved / self.limits.bandwidth, self._forward(rows, sum(prompts) / len(prompts) + drawn, rows)
            )
        return seconds

    def update(self, prompts: Sequence[int], frozen: bool = False) -> float:
        """Backward costs two forward passes, or one if the weights are `frozen` under an adapter."""
        fed = self.group_size * (self.new_tokens - 1)
        forward = sum(
            self._prefill(length) + self._forward(fed, length + self.new_tokens / 2, fed) for length in prompts
        )
        parameters = self._body + self._head * (1 if self.spec.tied else 2)
        return 2 * forward if frozen else 3 * forward + parameters * _ADAMW_BYTES / self.limits.bandwidth

    @property
    def _body(self) -> int:
        spec = self.spec
        return spec.layers * spec.hidden * (sum(spec.qkv_widths) + spec.qkv_widths[0] + 3 * spec.mlp)

    @property
    def _head(self) -> int:
        return self.spec.vocab * self.spec.hidden

    def _prefill(self, length: int) -> float:
        return self._forward(length, length / 2, 1)

    def _forward(self, tokens: int, context: float, predictions: int) -> float:
        attention = 2 * self.spec.layers * self.spec.qkv_widths[0] * context
        return 2 * (tokens * (self._body + attention) + predictions * self._head) / self.limits.flops


def measure_limits(device: torch.device, dtype: torch.dtype) -> Limits:
    """The best rate of square matmuls, and of passes over a gibibyte, which is more than any cache holds."""
    flops = 0.0
    for size in (256, 512, 1024, 2048, 4096, 8192):
        square = torch.randn(size, size, device=device, dtype=dtype)
        seconds = min(_best(device, partial(torch.mm, square, right)) for right in (square, square.T))
        flops = max(flops, 2 * size**3 / seconds)
        if seconds > 0.03:
            break
    block = torch.ones(min(2**30, free_bytes(device) // 4) // 4, device=device)
    return Limits(flops, max(block.nbytes / _best(device, block.sum), 2 * block.nbytes / _best(device, block.neg_)))


def clock(device: torch.device) -> float:
    """Seconds, once the device has done all that it was given."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()


def _best(device: torch.device, run: Callable[[], object]) -> float:
    seconds: list[float] = []
    while len(seconds) < 2 or (len(seconds) < 12 and sum(seconds) < 0.25):
        began = clock(device)
        run()
        seconds.append(clock(device) - began)
    return min(seconds)
