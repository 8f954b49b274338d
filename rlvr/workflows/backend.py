"""How a model's work is run on its device: with which kernels, and whether in CUDA graphs."""

from typing import Literal

from rlvr.config import RolloutConfig
from rlvr.kernels.logprobs import LogprobKernels
from rlvr.model.decoder import Decoder
from rlvr.sampler.engine import Sampler
from rlvr.sampler.graphs import CudaCapture
from rlvr.sampler.state import Extent
from rlvr.sampler.step import Sampling


class Backend:
    def __init__(self, model: Decoder, config: RolloutConfig) -> None:
        self._model = model
        self._graphs = model.device.type == "cuda" and config.cuda_graphs
        self.logprob_kernels = LogprobKernels()

    @property
    def record(self) -> dict[str, object]:
        """What the manifest says of this."""
        return {"kernels": "torch", "cuda_graphs": self._graphs}

    def sampler(
        self, purpose: Literal["train", "eval"], sampling: Sampling, group_size: int, capacity: Extent
    ) -> Sampler:
        return Sampler(self._model, sampling, group_size, capacity, CudaCapture() if self._graphs else None)
