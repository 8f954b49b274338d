"""The kernels of a decoder layer, one at a time, against plain formulas in float64."""

import copy
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from rlvr.engine.cache import CacheShape
from rlvr.engine.parity import random_state
from rlvr.kernels.difference import relative_error
from rlvr.kernels.triton import attention
from rlvr.kernels.triton.pointwise import add_norm, swiglu
from rlvr.kernels.triton.rope import rotate_and_cache
from rlvr.models.decoder import Decoder
from tests.kernels.triton.interpreter import DEVICE, HALF
from tests.shapes import SHAPES

pytestmark = pytest.mark.parametrize("dtype", [torch.float32, HALF], ids=["float32", "half"])
HEADS = pytest.mark.parametrize(("heads", "kv_heads", "dim"), [(4, 2, 128), (9, 3, 24), (2, 2, 8), (18, 1, 64)])


def normal(generator, dtype, *shape):
    return torch.randn(shape, generator=generator, device=DEVICE).to(dtype)


def assert_rounded(result, expected):
    assert relative_error(result, expected) < max(1e-5, torch.finfo(result.dtype).eps)


def decoding(generator, dtype, heads, kv_heads, dim, capacity):
    spec = replace(SHAPES["small"], heads=heads, kv_heads=kv_heads, head_dim=dim)
    return random_state(Decoder(spec, DEVICE, dtype), capacity, 2, generator)


@pytest.mark.parametrize("hidden", [576, 1024, 2560])
def test_the_residual_is_added_and_normalised(generator, dtype, hidden):
    (x, update), weight = normal(generator, dtype, 2, 3, hidden), normal(generator, dtype, hidden)
    for addend, expected in ((None, x), (update, x + update)):
        total, normed = add_norm(x, addend, weight, 0.1)
        assert torch.equal(total, expected)
        assert_rounded(normed, F.rms_norm(expected.double(), (hidden,), weight.double(), 0.1))


@pytest.mark.parametrize("mlp", [48, 1536, 3072])
def test_swiglu_gates_the_second_half_by_the_first(generator, dtype, mlp):
    gate_up = normal(generator, dtype, 3, 2 * mlp)
    gate_up[0, :2] = torch.tensor([-200.0, 20.0])
    gate, up = gate_up.double().chunk(2, dim=1)
    assert_rounded(swiglu(gate_up), F.silu(gate) * up)


@HEADS
@pytest.mark.parametrize("normed", [True, False])
def test_heads_are_rotated_and_only_live_rows_newest_entry_is_cached(generator, dtype, heads, kv_heads, dim, normed):
    state = decoding(generator, dtype, heads, kv_heads, dim, CacheShape(3, 2, 9, 7))
    qkv, norm_weights = normal(generator, dtype, 3, heads + 2 * kv_heads, dim), normal(generator, dtype, 2, dim)
    rotation, before = normal(generator, dtype, 16, dim), state.suffix_cache.clone()
    query = rotate_and_cache(qkv.flatten(1), state, 1, rotation, tuple(norm_weights) if normed else None, 0.1)

    def rotated(x, norm_weight, position):
        x = F.rms_norm(x.double(), (dim,), norm_weight.double(), 0.1) if normed else x.double()
        turned = torch.complex(*x.chunk(2, dim=1)) * torch.complex(*rotation[position].double().chunk(2))
        return torch.cat([turned.real, turned.imag], dim=1)

    for row in (0, 2):
        newest, (own_query, key, value) = state.length[row] - 1, qkv[row].split([heads, kv_heads, kv_heads])
        cached, position = state.suffix_cache[1, :, row, :, int(newest)], state.prompt_length[row] + newest
        assert_rounded(query[row], rotated(own_query, norm_weights[0], position))
        assert_rounded(cached[0], rotated(key, norm_weights[1], position))
        assert torch.equal(cached[1], value)
        cached.fill_(torch.nan)
    torch.testing.assert_close(state.suffix_cache, before, atol=0, rtol=0, equal_nan=True)


def assert_attends(generator, dtype, state, heads, prompt_lengths, lengths):
    """Row 1 is idle. Whatever lies beyond the given lengths is NaN."""
    state, dim = copy.copy(state), state.suffix_cache.shape[-1]
    prompt_slots = (state.slot_of_row // state.group_size).tolist()
    state.prompt_length, state.length = torch.tensor(
        [[prompt_lengths[each] for each in prompt_slots], lengths], device=DEVICE
    )
    for cache, used in ((state.prompt_cache, prompt_lengths), (state.suffix_cache, lengths)):
        cache.normal_(generator=generator)
        for owner, length in enumerate(used):
            cache[:, :, owner, :, length:] = torch.nan
    query = 2 * normal(generator, dtype, len(lengths), heads, dim)
    query[1] = state.suffix_cache[:, :, 1] = torch.nan
    mixed = attention.attend(query, state, 1)
    assert not mixed[1].any()
    for row in {*range(len(lengths))} - {1}:
        prompt = state.prompt_cache[1, :, prompt_slots[row], :, : prompt_lengths[prompt_slots[row]]]
        keys, values = torch.cat([prompt, state.suffix_cache[1, :, row, :, : lengths[row]]], dim=2).double()
        weights = (query[row].double().view(len(keys), -1, dim) @ keys.mT / dim**0.5).softmax(dim=2)
        assert_rounded(mixed[row], (weights @ values).flatten(0, 1))


@HEADS
def test_attention_reads_its_groups_prompt_and_its_own_suffix(generator, dtype, heads, kv_heads, dim):
    state = decoding(generator, dtype, heads, kv_heads, dim, CacheShape(3, 2, 70, 9))
    assert_attends(generator, dtype, state, heads, [70, 5], [9, 4, 1])


@pytest.mark.parametrize("programs", [1, 18, 256])
def test_attention_is_right_around_each_block_size_however_it_is_split(generator, dtype, monkeypatch, programs):
    """Some shares get several blocks, and some none."""
    monkeypatch.setattr(attention, "PROGRAMS", programs)
    state = decoding(generator, dtype, 2, 1, 128, CacheShape(6, 3, 65, 130))
    assert_attends(generator, dtype, state, 2, [1, 64, 65], [63, 7, 130, 64, 1, 33])
