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


@pytest.mark.parametrize("hooked", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_steps_equal_torchs_clipping_and_plain_adamw(dtype, hooked):
    """A large epsilon, or AdamW would take the same step from a gradient of any size."""
    generator, config = torch.Generator().manual_seed(0), OptimConfig(0.1, 0.01, 1.0, True, eps=0.1)
    weights = {"matrix": torch.randn(5, 19, generator=generator).to(dtype), "row": torch.ones(2, 3, dtype=dtype)}
    ours = {name: torch.nn.Parameter(weight.clone()) for name, weight in weights.items()}
    theirs = {name: torch.nn.Parameter(weight.float().clone()) for name, weight in weights.items()}
    optimizer = Optimizer(ours, config)
    plain = torch.optim.AdamW(theirs.values(), 0.1, config.betas, 0.1, 0.01, foreach=False)
    if hooked:
        optimizer.adamw.register_step_pre_hook(lambda *_: optimizer.clip_gradients())
    for size in (3.0, 0.01, 0.5, 0.02):
        for name, weight in theirs.items():
            weight.grad = size * torch.randn(weight.shape, generator=generator)
            ours[name].grad += weight.grad * optimizer.loss_scale
        assert optimizer.step(0.1) == pytest.approx(torch.nn.utils.clip_grad_norm_(theirs.values(), 1.0).item())
        plain.step()
        torch.testing.assert_close(optimizer.masters, theirs)
        assert all(torch.equal(ours[name], master.to(dtype)) for name, master in optimizer.masters.items())
