import torch

from rlvr.kernels.random import stream_key, uniform


def test_uniform_is_splitmix64():
    published = [0xE220A8397B1DCDAF, 0x6E789E6AA1B965F4, 0x06C45D188009454F]  # its first outputs for seed 0
    assert uniform(torch.tensor(0), torch.arange(3)).tolist() == [(each >> 11) / 2**53 for each in published]


def test_streams_are_uniform_and_unrelated():
    keys = torch.tensor([stream_key(0, purpose, step) for purpose in ("train", "eval") for step in range(10)])
    values = uniform(keys[:, None], torch.arange(20_000))
    assert (values.sort().values - torch.linspace(0, 1, 20_000)).abs().max() < 0.017  # Kolmogorov, p = 2e-5
    assert (values.corrcoef() - torch.eye(20)).abs().max() < 0.035  # five standard errors
