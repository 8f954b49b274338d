import pytest
import torch

from rlvr.engine.parity import random_decoder, relative_error
from rlvr.kernels.head import token_logprobs
from rlvr.kernels.reference.logprobs import LogprobKernels
from rlvr.kernels.triton.logprobs import TRITON_LOGPROBS
from tests.kernels.triton.interpreter import DEVICE, HALF
from tests.shapes import SHAPES


@pytest.mark.parametrize("dtype", [torch.float32, HALF])
@pytest.mark.parametrize(("rows", "vocab"), [(2, 151_936), (5, 8201), (5, 33)])
def test_log_probabilities_and_their_gradient_match_autograd_in_float64(generator, dtype, rows, vocab):
    logits = (4 * torch.randn(rows, vocab, generator=generator, device=DEVICE) + 30).to(dtype)
    mask = torch.zeros(vocab, device=DEVICE)
    mask[-3:], logits[:, -1] = -1e30, 90
    targets = torch.linspace(0, vocab - 4, rows, device=DEVICE).long()
    upstream = torch.randn(rows, generator=generator, device=DEVICE)
    exact = logits.double().requires_grad_()
    expected = (exact[:, :-3] / 0.8).log_softmax(dim=1).gather(1, targets[:, None])[:, 0]
    expected.backward(upstream.double())

    torch.testing.assert_close(TRITON_LOGPROBS.forward(logits, mask, targets, 0.8), expected.float(), atol=2e-5, rtol=0)
    gradient = TRITON_LOGPROBS.backward(logits, mask, targets, 0.8, upstream)
    assert gradient.dtype == dtype
    assert relative_error(gradient, exact.grad) < max(1e-5, torch.finfo(dtype).eps)
    assert not gradient[:, -3:].any()


def test_the_update_gets_the_references_gradients_from_a_broadcast_upstream(generator):
    model = random_decoder(SHAPES["small"], torch.float32, generator)
    hidden = torch.randn(5, model.spec.hidden, generator=generator, device=DEVICE, requires_grad=True)
    results = []
    for kernels in (TRITON_LOGPROBS, LogprobKernels()):
        hidden.grad = model.embedding.grad = None
        logprobs = token_logprobs(hidden, model.head, model.logit_mask, torch.arange(5, device=DEVICE), 0.8, kernels)
        logprobs.sum().backward()
        results.append((logprobs, hidden.grad, model.embedding.grad))
    torch.testing.assert_close(*results, atol=2e-5, rtol=1e-5)
