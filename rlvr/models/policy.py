"""The model that is trained, as the learner, the engine and a checkpoint see it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

from torch import Tensor, nn

from rlvr.kernels.head import token_logprobs
from rlvr.kernels.reference.layer import REFERENCE_LAYER, LayerKernels
from rlvr.kernels.reference.logprobs import LogprobKernels
from rlvr.kernels.reference.nucleus import over_nucleus
from rlvr.models.batch import PackedBatch
from rlvr.models.decoder import Decoder
from rlvr.models.folder import ModelFolder
from rlvr.models.weights import read_weights, unfused
from rlvr.types import TrainSample

Weights = Mapping[str, Tensor]  # named like a policy's parameters, such as the optimiser's masters


class Policy(Protocol):
    @property
    def decoder(self) -> Decoder:
        """What the engine decodes with. It reads the very parameters that are trained, so no copy can go stale."""

    def parameters(self) -> dict[str, nn.Parameter]:
        """Those that are trained."""

    def logprobs(
        self, groups: Sequence[Sequence[TrainSample]], temperature: float, top_p: float = 1.0
    ) -> tuple[Tensor, Tensor]:
        """Of the samples' trained tokens, end to end: over the whole vocabulary, and over the top-p set."""

    def read(self, weights: Weights) -> None:
        """Fill `weights` from the files that the policy was loaded from, which may hold more digits than it does."""

    def save(self, path: Path, weights: Weights) -> None:
        """Write a folder that transformers opens."""

    def in_transformers(self, weights: Weights) -> dict[str, Tensor]:
        """Views of `weights`, under the names that a transformers model has for them."""


@dataclass(frozen=True)
class NativePolicy:
    """On our own decoder."""

    folder: ModelFolder
    decoder: Decoder
    kernels: LogprobKernels = field(default_factory=LogprobKernels)
    recompute: bool = False
    layer_kernels: LayerKernels = REFERENCE_LAYER

    def parameters(self) -> dict[str, nn.Parameter]:
        return dict(self.decoder.named_parameters())

    def logprobs(
        self, groups: Sequence[Sequence[TrainSample]], temperature: float, top_p: float = 1.0
    ) -> tuple[Tensor, Tensor]:
        decoder, batch = self.decoder, PackedBatch(groups, self.decoder.device, self.layer_kernels)
        hidden = decoder(batch.tokens, batch.positions, batch.attend, self.recompute, self.layer_kernels)
        hidden = hidden.index_select(0, batch.sources)

        def with_kernels(kernels: LogprobKernels) -> Tensor:
            return token_logprobs(hidden, decoder.head, decoder.logit_mask, batch.targets, temperature, kernels)

        full = with_kernels(self.kernels)
        return full, full if top_p == 1 else with_kernels(over_nucleus(self.kernels, top_p))

    def read(self, weights: Weights) -> None:
        read_weights(self.folder.path, self.folder.spec, weights)

    def save(self, path: Path, weights: Weights) -> None:
        self.folder.export(path, weights)

    def in_transformers(self, weights: Weights) -> dict[str, Tensor]:
        return unfused(self.folder.spec, weights)
