"""Block size, pool size and drafts change no token, and the pool's books always balance."""

import random
from collections import Counter

import pytest
import torch

from rlvr.engine.cache import CacheShape, plan_capacity, rollouts_held
from rlvr.engine.runner import ModelRunner
from rlvr.errors import UserError
from tests import tiny
from tests.engine.recording import Recording

STOPS = (0, 3)


def holders(engine):
    return [*engine._live, *engine._waiting, *engine._paused.values()]


@pytest.fixture
def watched(monkeypatch):
    """Makes an engine whose every eager pass is checked: what it changes in the cache must have one holder."""
    engines, read = {}, ModelRunner.read

    def checked(runner, tokens, tiles):
        if not (engine := engines.get(runner)):
            return read(runner, tokens, tiles)
        pool, cache = engine.pool, engine._state.cache
        held = Counter(block for request in holders(engine) for block in request.blocks)
        assert held == Counter(dict(enumerate(pool.holders)))
        assert sorted([*held, *pool.free]) == list(range(1, pool.size + 1))
        for block in pool.free:  # so that reading one would show
            cache[:, :, block * pool.block_size : (block + 1) * pool.block_size] = torch.nan
        before, hidden = cache.nan_to_num(7.0), read(runner, tokens, tiles)
        changed = (cache.nan_to_num(7.0) != before).transpose(0, 2).flatten(1).any(dim=1).nonzero() // pool.block_size
        assert all(held[block] == 1 for block in changed.flatten().tolist() if block)
        return hidden

    def make(*arguments, **options):
        engine = tiny.make_engine(*arguments, **options)
        engines[engine._runner] = engine
        return engine

    monkeypatch.setattr(ModelRunner, "read", checked)
    return make


def play(engine, prompts, size, turns):
    """Episodes whose observations and length follow from their actions. Each is its prompt and its parts."""
    episodes = {
        request: [prompt]
        for number, prompt in enumerate(prompts)
        for request in engine.add(prompt, [100 * number + member for member in range(size)])
    }
    names = {request: index for index, request in enumerate(episodes)}
    for turn in range(1, turns + 1):
        ended = {}
        while engine.busy:
            ended |= engine.step()
        for request, action in sorted(ended.items()):
            episodes[request].append(action)
            if turn == turns or sum(action.ids) % 5 == 0:
                engine.release(request)
            else:
                episodes[request].append([5 + sum(action.ids) % 7] * (len(action.ids) % 4))  # perhaps nothing
                engine.extend(request, episodes[request][-1], 1000 * turn + names[request])
    assert len(engine.pool.free) == engine.pool.size
    return list(episodes.values())


def tokens(episodes):
    return [[getattr(part, "ids", part) for part in episode] for episode in episodes]


@pytest.mark.parametrize("seed", range(12))
def test_block_size_pool_size_and_drafts_change_no_token_and_no_block_leaks_or_is_written_while_shared(
    model_folder, watched, monkeypatch, seed
):
    rng, model = random.Random(seed), tiny.load(model_folder, torch.float64)
    prompts = [[rng.randrange(4, 9) for _ in range(rng.choice([1, 2, 8, 9, 17]))] for _ in range(rng.randint(1, 3))]
    size, turns, new = rng.choice([1, 3, 4]), rng.randint(1, 3), rng.choice([1, 6, 10])
    rule = {"temperature": rng.choice([0.0, 0.4, 0.4]), "top_p": rng.choice([0.5, 1.0]), "top_k": rng.choice([None, 3])}
    rule |= {"stop_ids": STOPS, "new": new, "span": (span := max(map(len, prompts)) + turns * (new + 3))}
    monkeypatch.setattr("rlvr.kernels.reference.draw.rounds_for", lambda _: 1)  # so that top-p rejects many draws
    plain = play(tiny.make_engine(model, block_size=span, **rule), prompts, size, turns)

    monkeypatch.setattr("rlvr.engine.runner.PREFILL_TOKENS", rng.choice([8, 64]))
    for speculate in (rng.choice([0, "auto"]), rng.choice([1, 3, 7])):
        block_size = rng.choice([1, 2, 4, 8, 16])
        blocks = int(-(-span // block_size) * rng.choice([1, 1.5, 2.5]))
        options = {"rows": rng.randint(2, 9), "block_size": block_size, "blocks": blocks, "speculate": speculate}
        found = play(watched(model, **rule, **options), prompts, size, turns)
        assert tokens(found) == tokens(plain)
        for ours, theirs in zip(found, plain, strict=True):
            assert ours[-1].logprobs == pytest.approx(theirs[-1].logprobs, abs=1e-12)


@pytest.mark.parametrize("capture", [None, Recording], ids=["eager", "graphs"])
def test_rows_that_outgrow_the_pool_are_recomputed_and_lose_nothing(model, monkeypatch, capture):
    monkeypatch.setattr("rlvr.engine.graphs.PASSES_PER_SYNC", 2)
    prompts, options = [[5, 6, 7, 8, 9], [9, 8]], {"stop_ids": (0, 3, 4), "new": 24, "block_size": 2, "rows": 8}
    roomy, tight = tiny.make_engine(model, **options), tiny.make_engine(model, capture=capture, blocks=30, **options)
    assert tokens(play(tight, prompts, 12, 1)) == tokens(play(roomy, prompts, 12, 1))
    assert tight.work["prefill_tokens"] > roomy.work["prefill_tokens"] == 7


@pytest.mark.parametrize("blocks", [200, 30], ids=["kept", "recomputed"])
def test_log_probabilities_match_transformers_across_turns(model_folder, model, blocks):
    engine = tiny.make_engine(model, stop_ids=STOPS, new=8, span=60, block_size=2, blocks=blocks, speculate=2)
    episodes, reference = play(engine, [[5, 6, 7], list(range(4, 20))], 3, 4), tiny.load_reference(model_folder)
    assert max(map(len, episodes)) == 8
    for episode, parts in zip(episodes, tokens(episodes), strict=True):
        for at in range(1, len(episode), 2):
            expected = tiny.reference_logprobs(reference, [id for part in parts[:at] for id in part], parts[at], 0.8)
            assert episode[at].logprobs == pytest.approx(expected.tolist(), abs=2e-5)
    given = 3 + 16 + sum(len(observation) for episode in episodes for observation in episode[2::2])
    assert (engine.work["prefill_tokens"] == given) == (blocks == 200)


@pytest.mark.parametrize("seed", range(4))
def test_the_rollouts_that_the_plan_promises_decode_at_once_and_none_is_recomputed(model, seed):
    rng = random.Random(seed)
    wanted = CacheShape(12, 3, rng.choice([17, 30, 33]), rng.choice([15, 16, 20]))
    capacity = plan_capacity(wanted, 2**30, rng.randint(100, 300), tiny.CPU)
    engine = tiny.make_engine(model, stop_ids=(), new=wanted.suffix_span, **vars(capacity))
    lengths, first_wave = [wanted.prompt_span - 1, wanted.prompt_span, 16], {}
    for length in lengths:
        engine.add([5] * length, range(4))
    while engine.busy:
        for request in (ended := engine.step()):
            engine.release(request)
        first_wave = first_wave or ended
    assert 12 > len(first_wave) >= rollouts_held(wanted, capacity) > 1
    assert engine.work["prefill_tokens"] <= sum(lengths) + wanted.prompt_span * (rollouts_held(wanted, capacity) < 4)


def test_a_prompt_that_cannot_fit_is_refused_with_its_row_and_the_setting():
    with pytest.raises(UserError, match=r"cache_gib=10 .* of a.csv, row 3: .* 8 tokens.*lower rollout.max_new_tokens"):
        plan_capacity(CacheShape(8, 1, 8, 3, origin="a.csv, row 3"), 2**30, 10, tiny.CPU)
