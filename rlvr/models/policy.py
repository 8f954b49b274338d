"""The model that is trained, as the learner, the engine and a checkpoint see it."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Protocol

from torch import Tensor, nn

from rlvr.models.decoder import Decoder
from rlvr.models.transformers import TransformersDecoder
from rlvr.types import TrainSample

Groups = Sequence[Sequence[TrainSample]]  # the samples of each share a prompt
Weights = Mapping[str, Tensor]  # named like a policy's parameters, such as the optimiser's masters


class Policy(Protocol):
    @property
    def decoder(self) -> Decoder | TransformersDecoder:
        """What the engine decodes with. It reads the very parameters that are trained, so no copy can go stale."""

    def parameters(self) -> dict[str, nn.Parameter]:
        """Those that are trained."""

    def logprobs(self, groups: Groups, temperature: float, top_p: float = 1.0) -> tuple[Tensor, Tensor]:
        """Of the samples' trained tokens, end to end: over the whole vocabulary, and over the top-p set."""

    def costs(self, group: Sequence[TrainSample]) -> list[int]:
        """How many of a micro-batch's tokens each sample takes, beside one copy of the prompt."""

    def read(self, weights: Weights) -> None:
        """Fill `weights` from the files that the policy was loaded from, which may hold more digits than it does."""

    def save(self, path: Path, weights: Weights) -> None:
        """Write a folder that transformers opens, or for an adapter PEFT."""

    def in_transformers(self, weights: Weights) -> dict[str, Tensor]:
        """Views of `weights`, under the names that transformers or PEFT has for them."""
