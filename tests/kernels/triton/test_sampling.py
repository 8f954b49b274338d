"""Drawing from given logits: the fused step against its reference, token for token."""

from dataclasses import replace

import pytest
import torch
import triton
import triton.language as tl

from rlvr.engine.cache import CacheShape
from rlvr.engine.parity import random_state, reference_state
from rlvr.engine.runner import ModelRunner
from rlvr.engine.sampling import Sampling
from rlvr.engine.triton_runner import TritonRunner
from rlvr.kernels.random import uniform
from rlvr.kernels.triton.top_p import _inverse_cdf, _uniform
from rlvr.models.decoder import Decoder
from tests.kernels.triton.interpreter import DEVICE
from tests.shapes import SHAPES
from tests.top_p_reference import nucleus

FIELDS = ("tokens", "length", "draws", "active", "logprobs", "entropies")


@torch.no_grad()
def draw(logits, sampling, generator, unused=(), first_row=0):
    """The fused step's state before and after drawing from logits [rows, vocab], and the reference's after."""
    rows, vocab = logits.shape
    model = Decoder(replace(SHAPES["small"], vocab=vocab, hidden=rows), DEVICE, torch.float32, unused)
    model.embedding.copy_(logits.T)
    state = random_state(model, CacheShape(first_row + rows, first_row + rows, 1, 3), 1, generator)
    before, reference = reference_state(state), reference_state(state)
    for runner in (TritonRunner(model, state, sampling), ModelRunner(model, reference, sampling)):
        runner.draw(slice(first_row, first_row + rows), torch.eye(rows, device=DEVICE))
    return before, state, reference


def assert_equal(state, reference):
    torch.testing.assert_close(
        *({name: getattr(each, name) for name in FIELDS} for each in (state, reference)), atol=1e-4, rtol=0
    )


def normal(generator, *shape):
    return torch.randn(shape, generator=generator, device=DEVICE)


@pytest.mark.parametrize(
    ("vocab", "rows", "sampling"),
    [
        (151_936, 3, Sampling(0.8, 0.9, 0.8, ())),
        (8192, 6, Sampling(0.7, 0.5, 1.0, ())),
        (8201, 6, Sampling(1.3, 0.8, 1.0, ())),
        (8200, 6, Sampling(0.8, 1.0, 0.8, ())),
        (33, 6, Sampling(1e-4, 0.9, 1.0, ())),
        (33, 4, Sampling(1.0, 1e-9, 1.0, ())),
        (8200, 6, Sampling(0.0, 0.9, 1.0, ())),
    ],
)
def test_the_same_random_numbers_give_the_references_tokens(generator, vocab, rows, sampling):
    logits = (3 * normal(generator, rows, vocab) + 20).bfloat16().float()  # with many ties
    before, state, reference = draw(logits, sampling, generator, first_row=3)
    assert_equal(state, reference)
    assert (state.length > before.length).any()


def test_a_row_that_is_still_rejected_stays_put_and_the_others_are_in_the_nucleus(generator, monkeypatch):
    for module in ("rlvr.engine.sampling", "rlvr.kernels.triton.top_p"):
        monkeypatch.setattr(f"{module}.rounds_for", lambda _: 2)
    logits = normal(generator, 40)
    before, state, reference = draw(logits.expand(24, -1), Sampling(1.0, 0.3, 1.0, ()), generator)
    assert_equal(state, reference)
    advanced = state.length > before.length
    assert 0 < advanced.sum() < before.active.sum()
    assert torch.equal(state.draws, before.draws + before.active)
    drawn = state.tokens.gather(1, before.length[:, None])[advanced].cpu()
    assert nucleus(logits.softmax(0).cpu(), 0.3)[drawn].all()


@pytest.mark.parametrize("temperature", [0.0, 0.8])
def test_ids_with_no_token_are_never_drawn_even_a_whole_tile_of_them(generator, temperature):
    """Trap 16."""
    logits = normal(generator, 4, 8448)
    logits[:, 4000:] += 50
    _, state, reference = draw(logits, Sampling(temperature, 0.9, 0.8, ()), generator, unused=range(4000, 8448))
    assert_equal(state, reference)


def test_a_stop_token_or_the_length_cap_ends_a_row(generator):
    logits = 30 * torch.eye(8, device=DEVICE)
    before, state, reference = draw(logits, Sampling(1.0, 0.9, 1.0, (0, 2, 3, 99)), generator)
    assert_equal(state, reference)
    assert state.active.tolist() == [False] * 4 + (before.length[4:] == 1).tolist()


def test_greedy_takes_the_first_of_equals(generator):
    logits = torch.zeros(1, 9000, device=DEVICE)
    logits[0, [4100, 4200, 8500]] = 1
    before, state, _ = draw(logits, Sampling(0.0, 1.0, 1.0, ()), generator)
    assert state.tokens[0, before.length[0]] == 4100


@pytest.mark.parametrize("temperature", [0.0, 0.8])
@pytest.mark.parametrize("damage", [torch.nan, torch.inf])
@pytest.mark.filterwarnings("ignore:All-NaN")
@pytest.mark.parametrize("where", [slice(4100, 4101), slice(None)], ids=["one", "all"])
def test_damaged_logits_give_a_real_id_and_a_log_probability_that_shows_it(generator, temperature, damage, where):
    logits = normal(generator, 1, 4200)
    logits[0, where] = damage
    before, state, _ = draw(logits, Sampling(temperature, 0.9, 0.8, ()), generator)
    assert state.length == before.length + 1
    assert 0 <= state.tokens[0, before.length[0]] < 4200
    assert not state.logprobs[0, before.length[0]].isfinite()


@triton.jit
def _uniforms(keys, counters, results):
    at = tl.arange(0, 64)
    tl.store(results + at, _uniform(tl.load(keys + at), tl.load(counters + at)))


def test_the_random_stream_is_the_references_to_the_bit(generator):
    keys, counters = torch.randint(-(2**63), 2**63 - 1, (2, 64), generator=generator, device=DEVICE)
    results = keys.double()
    _uniforms[(1,)](keys, counters, results)
    assert torch.equal(results, uniform(keys, counters))


@triton.jit
def _pick(weights, uniforms, picked):
    index, _ = _inverse_cdf(tl.load(weights + tl.arange(0, 8)), tl.load(uniforms + tl.program_id(0)))
    tl.store(picked + tl.program_id(0), index)


def test_a_number_at_or_rounded_past_an_edge_never_picks_a_weightless_entry():
    weights = torch.tensor([0, 0.25, 0, 0, 0.5, 0.25, 0, 0], device=DEVICE)
    uniforms = torch.tensor([-1e-9, 0, 0.2499, 0.25, 0.75, 1 - 2**-53, 1.0001], dtype=torch.float64, device=DEVICE)
    picked = torch.zeros(7, dtype=torch.int32, device=DEVICE)
    _pick[(7,)](weights, uniforms, picked)
    assert picked.tolist() == [1, 1, 1, 4, 5, 5, 5]
