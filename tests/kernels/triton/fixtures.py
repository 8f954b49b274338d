"""Imported by every test that runs a Triton kernel: on the GPU if there is one, else in the interpreter."""

import pytest
import torch

from tests.kernels.triton import interpreter
from tests.kernels.triton.interpreter import DEVICE


@pytest.fixture(autouse=True)
def kernels_run():
    """In torch's deterministic mode `empty` gives NaN, so reading what no kernel wrote shows."""
    interpreter.prepare()
    before = torch.are_deterministic_algorithms_enabled(), torch.utils.deterministic.fill_uninitialized_memory
    torch.use_deterministic_algorithms(True, warn_only=True)
    torch.utils.deterministic.fill_uninitialized_memory = True
    yield
    torch.use_deterministic_algorithms(before[0])
    torch.utils.deterministic.fill_uninitialized_memory = before[1]


@pytest.fixture
def generator():
    return torch.Generator(DEVICE).manual_seed(0)
