import random
from itertools import pairwise

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from rlvr.kernels.reference.ragged import RaggedAttention

CUDA = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def by_formula(query, key, value, query_starts, key_starts):
    """One query at a time, in float64."""
    key, value = (x.double().repeat_interleave(query.shape[1] // x.shape[1], dim=1) for x in (key, value))
    rows = []
    for (first, end), (first_key, key_end) in zip(pairwise(query_starts), pairwise(key_starts), strict=True):
        for row in range(first, end):
            seen = slice(first_key, key_end - (end - 1 - row))
            scores = (key[seen] * query[row]).sum(dim=2, keepdim=True) / query.shape[2] ** 0.5
            rows.append((scores.softmax(dim=0) * value[seen]).sum(dim=0))
    return torch.stack(rows).to(query.dtype)


def random_case(seed, device="cpu", dtype=torch.float32):
    rng, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    queries = [rng.choice([1, 2, 7, 40]) for _ in range(5)]
    keys = [each + rng.choice([0, 1, 33]) for each in queries]
    shapes = [(sum(queries), 4, 16), (sum(keys), 2, 16), (sum(keys), 2, 16)]
    inputs = [torch.randn(shape, generator=generator).to(device, dtype).requires_grad_() for shape in shapes]
    starts = [[sum(lengths[:index]) for index in range(6)] for lengths in (queries, keys)]
    return RaggedAttention(queries, keys, torch.device(device)), inputs, starts


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize(
    ("device", "dtype", "tolerance"),
    [
        ("cpu", torch.float32, 1e-5),
        pytest.param("cuda", torch.float32, 1e-4, marks=CUDA),
        pytest.param("cuda", torch.bfloat16, 5e-2, marks=CUDA),
    ],
)
def test_outputs_and_gradients_follow_the_formula(seed, device, dtype, tolerance):
    attention, inputs, starts = random_case(seed, device, dtype)
    ours, expected = (
        (output, torch.autograd.grad(output.sin().sum(), inputs))
        for output in (attention(*inputs), by_formula(*inputs, *starts))
    )
    torch.testing.assert_close(ours, expected, atol=tolerance, rtol=tolerance)


class FlashByFormula(TorchDispatchMode):
    """Stands in for the CUDA kernel, and checks what it demands of its arguments."""

    calls = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator is not torch.ops.aten._flash_attention_forward.default:
            return operator(*args, **(kwargs or {}))
        self.calls += 1
        assert args[7:] == (0.0, True, False)
        for starts, longest in zip(args[3:5], args[5:7], strict=True):
            assert starts.dtype == torch.int32
            assert starts.is_contiguous()
            assert longest >= starts.diff().max()
        return by_formula(*args[:3], args[3].tolist(), args[4].tolist()), *(torch.empty(0) for _ in range(4))


def test_flash_gets_every_sequence_in_one_call(monkeypatch):
    attention, inputs, _ = random_case(0)
    expected = attention(*inputs)
    monkeypatch.setattr("rlvr.kernels.reference.ragged._suits_flash", lambda *_: True)
    with FlashByFormula() as flash:
        torch.testing.assert_close(attention(*inputs), expected, atol=1e-5, rtol=0)
    assert flash.calls == 1
