import pytest
import torch

from rlvr.kernels.reference.attention import attend
from tests import tiny
from tests.kernels.attention import assert_paged


@pytest.mark.parametrize("shape", [(4, 2, 16), (9, 3, 24), (2, 2, 8)])
@pytest.mark.parametrize(("rows", "width", "normed"), [(20, 1, True), (4, 5, False)])
def test_paged_attention_follows_its_formula(shape, rows, width, normed):
    assert_paged(attend, shape, rows, width, normed, tiny.CPU, torch.float32)
