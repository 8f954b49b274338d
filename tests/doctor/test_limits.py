"""Qwen3-0.6B has 596 million parameters. With two new tokens, one prompt token and eight drawn ones go through them."""

from dataclasses import replace

import pytest
import torch

from rlvr.doctor.limits import Floor, Limits
from tests.shapes import QWEN3

PARAMETERS = 596e6
BY_BYTES = Floor(Limits(flops=1e30, bandwidth=1.0), QWEN3, torch.bfloat16, group_size=8, new_tokens=2)
BY_ARITHMETIC = replace(BY_BYTES, limits=Limits(flops=1.0, bandwidth=1e30))


def test_sampling_takes_at_least_as_long_as_reading_the_weights_or_as_its_arithmetic():
    assert BY_BYTES.sampling([1]) == pytest.approx(2 * PARAMETERS, rel=0.01)
    assert BY_ARITHMETIC.sampling([1]) == pytest.approx(9 * 2 * PARAMETERS, rel=0.01)


def test_siblings_read_one_copy_of_their_prompts_keys_and_values():
    assert BY_BYTES.sampling([1001]) - BY_BYTES.sampling([1]) == pytest.approx(1000 * 112 * 1024)


def test_an_update_is_three_forward_passes_or_two_under_an_adapter():
    assert BY_ARITHMETIC.update([1]) == pytest.approx(9 * 6 * PARAMETERS, rel=0.01)
    assert BY_ARITHMETIC.update([1], frozen=True) == pytest.approx(9 * 4 * PARAMETERS, rel=0.01)
    assert BY_BYTES.update([]) == pytest.approx(28 * PARAMETERS, rel=0.01)
