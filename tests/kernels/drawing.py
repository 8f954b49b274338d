"""Drawing from given logits, token for token against the reference. Each fast kernel's tests import these."""

import pytest
import torch

from rlvr.kernels.reference import draw as reference
from rlvr.kernels.reference.draw import Rule
from tests.top_p_reference import nucleus


def both(kernel, logits, rule, unused=()):
    (draw, device), generator = kernel, torch.Generator().manual_seed(0)
    mask = torch.zeros(logits.shape[1]).index_fill(0, torch.tensor(unused, dtype=torch.long), -1e30)
    keys, counters = (torch.randint(most, (len(logits),), generator=generator) for most in (2**63 - 1, 1000))
    logits, mask, keys, counters = (each.contiguous().to(device) for each in (logits, mask, keys, counters))
    return [own(logits, mask, rule, keys, counters) for own in (draw, reference.draw)]


def assert_equal(ours, theirs):
    assert torch.equal(ours.accepted, theirs.accepted)
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=0)


def normal(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(1))


@pytest.mark.parametrize(
    ("vocab", "rows", "rule"),
    [
        (151_936, 3, Rule(0.8, 0.9, 0.8)),
        (8192, 6, Rule(0.7, 0.5, 1.0)),
        (8201, 6, Rule(1.3, 0.8, 1.0)),
        (8200, 6, Rule(0.8, 1.0, 0.8)),
        (8200, 6, Rule(2.0, 0.8, 1.0, top_k=7)),
        (33, 6, Rule(1e-4, 0.9, 1.0)),
        (33, 4, Rule(1.0, 1e-9, 1.0)),
        (8200, 6, Rule(0.0, 0.9, 1.0)),
    ],
)
def test_the_same_random_numbers_give_the_references_tokens(kernel, vocab, rows, rule):
    ours, theirs = both(kernel, (3 * normal(rows, vocab) + 20).bfloat16().float(), rule)  # with many ties
    assert_equal(ours, theirs)
    assert ours.accepted.any()


def test_a_row_that_is_still_rejected_says_so_and_the_others_are_in_the_nucleus(kernel):
    logits = normal(40).expand(24, -1)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(reference, "MAX_ROUNDS", 2)
        ours, theirs = both(kernel, logits, Rule(1.0, 0.3, 1.0))
    assert_equal(ours, theirs)
    assert 0 < ours.accepted.sum() < 24
    assert nucleus(logits[0].softmax(0), 0.3)[ours.tokens[ours.accepted].cpu()].all()


@pytest.mark.parametrize("rule", [Rule(0.0, 0.9, 0.8), Rule(0.8, 0.9, 0.8), Rule(0.8, 1.0, 0.8, top_k=3)])
def test_ids_with_no_token_are_never_drawn_even_a_whole_tile_of_them(kernel, rule):
    logits = normal(4, 8448)
    logits[:, 4000:] += 50
    ours, theirs = both(kernel, logits, rule, unused=range(4000, 8448))
    assert_equal(ours, theirs)
    assert ours.tokens.max() < 4000


def test_greedy_takes_the_first_of_equals(kernel):
    logits = torch.zeros(1, 9000)
    logits[0, [4100, 4200, 8500]] = 1
    assert both(kernel, logits, Rule(0.0, 1.0, 1.0))[0].tokens == 4100


@pytest.mark.parametrize("temperature", [0.0, 0.8])
@pytest.mark.parametrize("damage", [torch.nan, torch.inf])
@pytest.mark.filterwarnings("ignore:All-NaN")
@pytest.mark.parametrize("where", [slice(4100, 4101), slice(None)], ids=["one", "all"])
def test_damaged_logits_give_a_real_id_and_a_log_probability_that_shows_it(kernel, temperature, damage, where):
    logits = normal(1, 4200)
    logits[0, where] = damage
    drawn, _ = both(kernel, logits, Rule(temperature, 0.9, 0.8))
    assert drawn.accepted and 0 <= drawn.tokens < 4200 and not drawn.logprobs.isfinite()
