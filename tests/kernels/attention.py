"""Attention over packed groups and over a paged cache, as formulas in float64 that every kernel is held to."""

import random
from dataclasses import replace

import torch
import torch.nn.functional as F

from rlvr.engine.parity import random_pass, relative_error
from rlvr.models.decoder import Decoder
from tests.shapes import SHAPES


def random_lengths(seed):
    """Around the sizes of the kernels' tiles."""
    rng, sizes = random.Random(seed), [1, 2, 7, 32, 63, 64, 65, 130]
    return [[rng.choice(sizes), *rng.choices([0, *sizes], k=rng.randrange(4))] for _ in range(2)]


def by_formula(query, key, value, groups):
    owners = [(group, part) for group, lengths in enumerate(groups) for part, n in enumerate(lengths) for _ in range(n)]
    group, part = torch.tensor(owners, device=query.device).T
    sees = ((group[:, None] == group) & ((part[:, None] == part) | (part == 0))).tril()
    key, value = (x.double().repeat_interleave(query.shape[1] // x.shape[1], dim=1) for x in (key, value))
    scores = torch.einsum("qhd,khd->hqk", query.double(), key) / query.shape[2] ** 0.5
    return torch.einsum("hqk,khd->qhd", scores.masked_fill(~sees, -torch.inf).softmax(dim=2), value)


def assert_follows_the_formula(attention, groups, heads, device, dtype):
    """`heads` is the number of query heads, of key heads, and their width."""
    generator, tokens, (queries, keys, dim) = torch.Generator().manual_seed(0), sum(map(sum, groups)), heads
    upstream, *inputs = (
        torch.randn(tokens, count, dim, generator=generator).to(device, dtype).requires_grad_()
        for count in (queries, queries, keys, keys)
    )
    ours, expected = (
        (output, *torch.autograd.grad(output, inputs, upstream.to(output.dtype)))
        for output in (attention(groups, torch.device(device))(*inputs), by_formula(*inputs, groups))
    )
    for result, exact in zip(ours, expected, strict=True):
        assert relative_error(result, exact) < max(1e-5, 2 * torch.finfo(dtype).eps)


def assert_paged(attend, shape, rows, width, normed, device, dtype):
    """`shape` is the number of query heads, of key heads, and their width. Unused cache is NaN, and must stay so."""
    (heads, kv_heads, dim), generator = shape, torch.Generator(device).manual_seed(width)
    model = Decoder(replace(SHAPES["small"], heads=heads, kv_heads=kv_heads, head_dim=dim), device, dtype)
    state, tiles = random_pass(model, rows, width, generator)
    qkv, norms, angles = (
        torch.randn(size, generator=generator, device=device).to(dtype)
        for size in [(rows, width, heads + 2 * kv_heads, dim), (2, dim), (tiles.span, dim // 2)]
    )
    rotation, cache = torch.cat([angles.cos(), angles.sin()], dim=1), state.cache[1]
    expected, size = cache.double(), tiles.block_size
    mixed = attend(qkv.view(rows * width, -1), cache, tiles, rotation, tuple(norms) if normed else None, 0.1)
    assert mixed.isfinite().all()

    def rotated(x, norm_weight, position):
        x = F.rms_norm(x, (dim,), norm_weight.double(), 0.1) if normed else x
        turned = torch.complex(*x.chunk(2, dim=1)) * torch.complex(*rotation[position].double().chunk(2))
        return torch.cat([turned.real, turned.imag], dim=1)

    limit = max(1e-5, 4 * torch.finfo(dtype).eps)
    for row in range(rows):
        entries = [block * size + at for block in tiles.table[tiles.slots[row]].tolist() for at in range(size)]
        for offset in range(tiles.counts[row]):
            position = int(tiles.starts[row]) + offset
            query, key, value = qkv[row, offset].double().split([heads, kv_heads, kv_heads])
            expected[:, entries[position]] = torch.stack([rotated(key, norms[1], position), value])
            keys, values = expected[:, entries[: position + 1]].transpose(1, 2)
            scores = rotated(query, norms[0], position).view(kv_heads, -1, dim) @ keys.mT / dim**0.5
            assert relative_error(mixed[row * width + offset], (scores.softmax(dim=2) @ values).flatten()) < limit
    torch.testing.assert_close(cache[:, size:].double(), expected[:, size:], atol=8 * limit, rtol=0, equal_nan=True)
