"""How a model's work is run on its device: with which kernels, and whether in CUDA graphs."""

import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

import torch

from rlvr.config.training import RolloutConfig
from rlvr.console import warn
from rlvr.engine.cache import BLOCK_SIZE, Capacity
from rlvr.engine.graphs import CudaCapture
from rlvr.engine.parity import C_NEEDS, TRITON_NEEDS, Difference, c_differences, triton_differences
from rlvr.engine.requests import Requests
from rlvr.engine.sampling import Sampling
from rlvr.engine.scheduler import Engine
from rlvr.engine.waves import WaveEngine
from rlvr.errors import first_line
from rlvr.hardware import release_freed_memory
from rlvr.kernels.cpu.decoding import c_decoding
from rlvr.kernels.cpu.update import update_kernels
from rlvr.kernels.reference.decoding import REFERENCE_DECODING, DecodeKernels
from rlvr.kernels.reference.layer import REFERENCE_LAYER, LayerKernels
from rlvr.kernels.reference.logprobs import LogprobKernels
from rlvr.models.policy import Policy
from rlvr.models.spec import DecoderSpec, TransformersSpec
from rlvr.models.transformers import TransformersDecoder


@dataclass(frozen=True)
class Kernels:
    name: Literal["triton", "c", "torch"] = "torch"
    decoding: DecodeKernels = REFERENCE_DECODING
    logprobs: LogprobKernels = field(default_factory=LogprobKernels)
    layer: LayerKernels = REFERENCE_LAYER
    fallback: str | None = None  # why faster ones were wanted and are not used


class Backend:
    def __init__(
        self, spec: DecoderSpec | TransformersSpec, device: torch.device, dtype: torch.dtype, config: RolloutConfig
    ) -> None:
        native, self._kernels = isinstance(spec, DecoderSpec), Kernels()
        if isinstance(spec, DecoderSpec) and config.kernels == "auto":
            self._kernels = _fastest_kernels(spec, device, dtype)
        graphs = native and device.type == "cuda" and config.cuda_graphs
        self._stream = torch.cuda.Stream() if graphs else None
        self._paging = {"block_size": BLOCK_SIZE, "speculate": config.speculate} if native else {}
        self.logprob_kernels, self.layer_kernels = self._kernels.logprobs, self._kernels.layer

    @property
    def record(self) -> dict[str, object]:
        """What the manifest says of this."""
        kernels = self._kernels
        graphs = self._stream is not None
        return {"kernels": kernels.name, "kernels_fallback": kernels.fallback, "cuda_graphs": graphs, **self._paging}

    def engine(self, policy: Policy, sampling: Sampling, capacity: Capacity) -> Requests:
        """Drop one engine before asking for the next: they would hold two pools, and capture on the same stream."""
        release_freed_memory()
        if isinstance(policy.decoder, TransformersDecoder):
            return WaveEngine(policy.decoder, sampling, capacity)
        capture = CudaCapture(self._stream) if self._stream is not None else None
        return Engine(policy.decoder, sampling, capacity, self._kernels.decoding, capture)


def _fastest_kernels(spec: DecoderSpec, device: torch.device, dtype: torch.dtype) -> Kernels:
    if device.type == "cuda":
        return triton_kernels(spec, device, dtype)
    # Elsewhere a compiler's OpenMP is seldom torch's, and two in one process can abort it.
    return c_kernels(spec) if sys.platform == "linux" and dtype == torch.float32 else Kernels()


def triton_kernels(spec: DecoderSpec, device: torch.device, dtype: torch.dtype) -> Kernels:
    if cause := _objection("TRITON", TRITON_NEEDS, lambda: triton_differences(spec, device, dtype)):
        return Kernels(fallback=cause)
    from rlvr.kernels.triton.decoding import TRITON_DECODING
    from rlvr.kernels.triton.layer import TRITON_LAYER
    from rlvr.kernels.triton.logprobs import TRITON_LOGPROBS

    return Kernels("triton", TRITON_DECODING, TRITON_LOGPROBS, TRITON_LAYER)


def c_kernels(spec: DecoderSpec) -> Kernels:
    if cause := _objection("C", C_NEEDS, lambda: c_differences(spec)):
        return Kernels(fallback=cause)
    layer, logprobs = update_kernels(spec.head_dim)
    return Kernels("c", c_decoding(spec.head_dim), logprobs, layer)


def _objection(name: str, needs: str, differences: Callable[[], list[Difference]]) -> str | None:
    """None if the kernels build, and agree with torch at this model's shapes. Else it warns, and says why."""
    try:
        faults = [difference for difference in differences() if not difference.acceptable]
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # Triton, the C compiler and the driver each raise their own types
        root = _root_cause(error)
        cause = f"they cannot be built ({type(root).__name__}: {first_line(root)})"
    else:
        if not faults:
            return None
        cause = f"their {faults[0].name} differ from torch's by {faults[0].size:.2g}, not at most {faults[0].limit:.2g}"
    warn(
        f"THE {name} KERNELS ARE NOT USED: {cause}. The run goes on with torch's, which are as exact and slower. "
        f"The fast ones need {needs}; rollout.kernels=torch skips this check."
    )
    return cause


def _root_cause(error: BaseException) -> BaseException:
    """Triton wraps a fault in one error for each kernel that it passes through."""
    return _root_cause(error.__cause__) if error.__cause__ else error
