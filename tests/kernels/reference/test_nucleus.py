import pytest
import torch

from rlvr.kernels.reference.logprobs import LogprobKernels
from rlvr.kernels.reference.nucleus import over_nucleus
from tests.top_p_reference import nucleus


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_renormalised_log_probabilities_and_their_gradient_are_right_in_every_number_format(dtype):
    logits = (torch.rand(70, 90, generator=torch.Generator().manual_seed(0)).argsort() / 8).to(dtype)  # with no ties
    kernels, targets, before = over_nucleus(LogprobKernels(), 0.7), logits.argmax(dim=1), logits.clone()
    probs = torch.stack([nucleus(row, 0.7) for row in (logits.double() / 2).softmax(dim=1)]).float()
    torch.testing.assert_close(kernels.forward(logits, torch.zeros(90), targets, 2.0), probs.amax(dim=1).log())
    assert torch.equal(logits, before)
    gradient = kernels.backward(logits, torch.zeros(90), targets, 2.0, torch.ones(70))
    torch.testing.assert_close(gradient, ((torch.eye(90)[targets] - probs) / 2).to(dtype))
