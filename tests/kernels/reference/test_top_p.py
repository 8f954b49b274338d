import pytest
import torch

from rlvr.kernels.reference.draw import draw_top_p, rounds_for
from tests.top_p_reference import fit, nucleus


def draw(probs, top_p, rounds, count=20_000):
    uniforms = torch.rand(count, rounds, 2, dtype=torch.float64, generator=torch.Generator().manual_seed(1))
    tokens, accepted = draw_top_p(probs.repeat(count, 1), uniforms, top_p)
    return tokens[accepted]


def random_probs(vocab, sharpness):
    return (torch.randn(vocab, generator=torch.Generator().manual_seed(vocab)) * sharpness).softmax(0)


@pytest.mark.parametrize("top_p", [0.05, 0.5, 0.9, 1.0])
@pytest.mark.parametrize(("vocab", "sharpness"), [(7, 1.0), (96, 2.0), (512, 0.5)])
def test_accepted_tokens_follow_the_exact_nucleus(vocab, sharpness, top_p):
    probs = random_probs(vocab, sharpness)
    tokens = draw(probs, top_p, rounds_for(top_p))
    assert fit(tokens, nucleus(probs, top_p)) > 1e-4
    assert len(tokens) > 0.985 * 20_000


def test_too_few_rounds_cost_acceptances_but_not_exactness():
    probs = random_probs(96, 1.0)
    tokens = draw(probs, 0.4, rounds=1)
    assert len(tokens) < 10_000
    assert fit(tokens, nucleus(probs, 0.4)) > 1e-4


def test_the_statistical_test_notices_a_slightly_wrong_distribution():
    probs = random_probs(96, 2.0)
    tokens = draw(probs, 0.9, rounds=2)
    assert fit(tokens, nucleus(probs, 0.92)) < 1e-6
    assert fit(tokens, nucleus(probs, 0.9) ** 1.05 / (nucleus(probs, 0.9) ** 1.05).sum()) < 1e-3


def test_tokens_tied_at_the_edge_are_all_kept():
    assert set(draw(torch.tensor([0.2, 0.35, 0.2, 0.2, 0.05]), 0.5, rounds=4).tolist()) == {0, 1, 2, 3}


@pytest.mark.parametrize("extreme", [0.0, 1 - 2**-53])
def test_extreme_uniforms_never_pick_an_impossible_token(extreme):
    probs = torch.zeros(1, 768)
    probs[0, 300:310] = 0.1
    tokens, _ = draw_top_p(probs, torch.full((1, 1, 2), extreme, dtype=torch.float64), 1.0)
    assert 300 <= tokens.item() < 310
