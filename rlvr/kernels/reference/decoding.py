"""The operations that sampling is written over. The C and Triton kernels each supply their own."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from rlvr.kernels.reference.attention import Tiles, attend
from rlvr.kernels.reference.draw import Drawn, Rule, draw
from rlvr.kernels.reference.layer import REFERENCE_LAYER, LayerKernels, NormWeights


@dataclass(frozen=True)
class DecodeKernels:
    layer: LayerKernels = REFERENCE_LAYER  # its `project` may add to the residual in place
    attend: Callable[[Tensor, Tensor, Tiles, Tensor, NormWeights, float], Tensor] = attend
    draw: Callable[[Tensor, Tensor, Rule, Tensor, Tensor], Drawn] = draw
    prefill_width: int = 32  # of a prompt's tiles: wider ones read the cache less often, and hold more padding


REFERENCE_DECODING = DecodeKernels()
