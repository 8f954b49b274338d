"""Attention over packed groups as a formula in float64, which every kernel for it is held to."""

import random

import torch

from rlvr.kernels.difference import relative_error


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
