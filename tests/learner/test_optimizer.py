import io

import pytest
import torch

from rlvr.config.training import OptimConfig
from rlvr.learner.optimizer import Optimizer


def single_weight(master_weights):
    module = torch.nn.Linear(1, 1, bias=False, dtype=torch.bfloat16)
    module.weight.data.fill_(1.0)
    return module, Optimizer(dict(module.named_parameters()), OptimConfig(1e-6, 0.0, 1.0, master_weights))


def push(module, optimizer, steps):
    for _ in range(steps):
        module.weight.sum().backward()
        assert optimizer.step(1e-6) == 1


def test_masters_keep_updates_that_bfloat16_would_swallow_across_a_resume():
    """Trap 8."""
    module, optimizer = single_weight(master_weights=True)
    push(module, optimizer, 50)
    torch.save((optimizer.masters, optimizer.state_dict()), file := io.BytesIO())
    masters, state = torch.load(io.BytesIO(file.getvalue()))

    module, optimizer = single_weight(master_weights=True)
    optimizer.masters["weight"].copy_(masters["weight"])
    optimizer.load_state_dict(state)
    push(module, optimizer, 50)
    assert optimizer.masters["weight"].item() - 1 == pytest.approx(-1e-4, rel=0.02)
    assert optimizer.state_dict()["weight"]["step"] == 100


def test_without_masters_the_same_updates_are_lost():
    module, optimizer = single_weight(master_weights=False)
    push(module, optimizer, 100)
    assert optimizer.masters["weight"].item() == 1


def test_the_norm_of_a_large_gradient_is_accurate():
    module = torch.nn.Linear(512, 20_000, bias=False)
    optimizer = Optimizer(dict(module.named_parameters()), OptimConfig(0.0, 0.0, 1.0, True))
    torch.manual_seed(0)
    module.weight.grad.copy_(torch.randn(20_000, 512) * torch.rand(20_000, 512) ** 8)
    expected = module.weight.grad.double().norm().item()
    assert optimizer.step(0.0) == pytest.approx(expected, rel=1e-6)
