"""How far a fast kernel's result lies from its reference's."""

from dataclasses import dataclass

import torch
from torch import Tensor

FLOAT32_LIMIT = 1e-4


@dataclass(frozen=True)
class Difference:
    name: str
    size: float  # relative to the reference's result
    limit: float

    @property
    def acceptable(self) -> bool:
        return self.size <= self.limit  # never for NaN


@torch.no_grad()
def relative_error(result: Tensor, expected: Tensor) -> float:
    return float((result.double() - expected.double()).norm() / expected.double().norm())
