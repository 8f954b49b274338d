import json
import math
import random

import pytest
import torch

from rlvr.errors import UserError
from rlvr.kernels.reference.decoding import DecodeKernels
from rlvr.models.folder import open_model
from tests import tiny
from tests.top_p_reference import fit, nucleus

STOPS = (0, 3, 4)  # so that lengths vary widely


def random_prompts(lengths, seed=0):
    rng = random.Random(seed)
    return [[rng.randrange(len(tiny.WORDS)) for _ in range(length)] for length in lengths]


def ids(groups):
    return [[completion.ids for completion in group] for group in groups]


def assert_match_uncached(folder, prompts, groups, temperature=0.8):
    reference = tiny.load_reference(folder)
    for prompt, group in zip(prompts, groups, strict=True):
        for completion in group:
            expected = tiny.reference_logprobs(reference, prompt, completion.ids, temperature)
            torch.testing.assert_close(torch.tensor(completion.logprobs), expected, atol=2e-5, rtol=0)


def fixed_model(folder, logits, tokens=None):
    words = [*tiny.WORDS[:3], *(f"w{n}" for n in range(len(logits)))][: tokens or len(logits)]
    tiny.write_model(folder, words=words, vocab_size=len(logits), tie_word_embeddings=False)
    return tiny.fix_logits(tiny.load(folder), logits)


@pytest.mark.parametrize("family", ["qwen3", "qwen2", "llama"])
def test_cached_logprobs_equal_the_uncached_model(tmp_path, family):
    """Prompts from one token to the cache's edge, and a small batch after a large one."""
    folder = tiny.write_model(tmp_path, family)
    engine = tiny.make_engine(tiny.load(folder), stop_ids=STOPS, rows=7, span=65 + 12)
    for lengths in ([65, 1, 2, 15, 16, 17, 31, 32, 33, 63, 64], [1], [3, 2]):
        prompts = random_prompts(lengths)
        assert_match_uncached(folder, prompts, tiny.sample(engine, prompts, (0,)))


@pytest.mark.parametrize("top_p", [0.2, 0.9])
def test_rollouts_do_not_depend_on_how_they_are_batched(model, top_p):
    prompts, rng = random_prompts([5, 1, 30, 12, 7, 7]), random.Random(0)
    options = {"top_p": top_p, "stop_ids": STOPS}
    at_once = ids(tiny.sample(tiny.make_engine(model, rows=24, **options), prompts, (0,)))
    for rows in (1, rng.randint(2, 20)):
        assert ids(tiny.sample(tiny.make_engine(model, rows=rows, **options), prompts, (0,))) == at_once


def test_streams_groups_and_members_draw_different_rollouts(model):
    engine = tiny.make_engine(model, stop_ids=())
    drawn = [
        each
        for stream in [(0, 1), (0, 2), (1, 1)]
        for group in ids(tiny.sample(engine, [[5]] * 2, stream))
        for each in group
    ]
    assert len(set(drawn)) == 24


def test_a_prompt_is_run_once_and_finished_rows_cost_nothing(model):
    fed = []
    model.layers[0].register_forward_pre_hook(lambda _, inputs: fed.append(len(inputs[0])))
    engine = tiny.make_engine(model, top_p=1.0, stop_ids=STOPS, rows=6, kernels=DecodeKernels(prefill_width=1))
    groups = tiny.sample(engine, random_prompts([9, 20, 4]), (0,))
    assert sum(fed) == 30 + sum(len(each) for group in ids(groups) for each in group)


def test_requests_are_returned_as_they_end_and_an_extended_one_reads_all_that_came_before(model_folder, model):
    engine, ended = tiny.make_engine(model, stop_ids=STOPS, rows=5), []
    requests = [request for prompt in random_prompts([3, 4, 5]) for request in engine.add(prompt, range(4))]
    while engine.busy:
        ended.append(engine.step())
    assert sorted(request for step in ended for request in step) == requests
    assert sum(map(bool, ended)) > 1
    assert max(map(len, ended)) <= 5

    first = next(step[requests[0]] for step in ended if requests[0] in step)
    engine.extend(requests[0], [7, 8], key=1)
    while not (second := engine.step()):
        pass
    assert_match_uncached(model_folder, [[*random_prompts([3, 4, 5])[0], *first.ids, 7, 8]], [[second[requests[0]]]])


def test_a_rollout_ends_at_its_first_stop_token_or_at_the_cap(model):
    groups = tiny.sample(tiny.make_engine(model, stop_ids=STOPS, new=4), [[5]], (0,), 200)
    assert {(len(each.ids) == 4, each.truncated) for each in groups[0]} == {(False, False), (True, False), (True, True)}
    for each in groups[0]:
        assert not set(each.ids[:-1]) & set(STOPS)
        assert each.truncated == (each.ids[-1] not in STOPS)


def test_greedy_sampling_matches_generate(model_folder, model):
    prompts = random_prompts([3, 11])
    groups = tiny.sample(tiny.make_engine(model, temperature=0.0), prompts, (0,), 1)
    for prompt, (completion,) in zip(prompts, groups, strict=True):
        whole = tiny.load_reference(model_folder).generate(torch.tensor([prompt]), do_sample=False, max_new_tokens=12)
        assert list(completion.ids) == whole[0, len(prompt) :].tolist()


@pytest.mark.parametrize(("top_p", "rounds"), [pytest.param(0.9, 2, marks=pytest.mark.slow), (0.6, 1)])
def test_pairs_of_tokens_follow_the_exact_top_p_distribution(model_folder, model, monkeypatch, top_p, rounds):
    """With one round, four draws in ten are rejected and repeated: the slow path must be exact too."""
    monkeypatch.setattr("rlvr.kernels.reference.draw.rounds_for", lambda _: rounds)
    reference, vocab = tiny.load_reference(model_folder), len(tiny.WORDS)

    def after(*tokens):
        return nucleus((reference(torch.tensor([tokens])).logits[0, -1].detach() / 0.8).softmax(0), top_p)

    expected = torch.cat([first * after(5, 6, token) for token, first in enumerate(after(5, 6))])
    engine = tiny.make_engine(model, top_p=top_p, stop_ids=(), rows=5000, new=2, span=4, block_size=1, speculate=1)
    pairs = torch.tensor(ids(tiny.sample(engine, [[5, 6]], (0,), 5000))[0])
    assert fit(pairs[:, 0] * vocab + pairs[:, 1], expected) > 1e-4


def test_sampler_and_trainer_both_apply_the_temperature(tmp_path):
    model = fixed_model(tmp_path, [2.0, 1.0, 0.0])
    (group,) = tiny.sample(tiny.make_engine(model, new=1), [[2]], (0,), 16)
    zero = next(each for each in group if each.ids == (0,))
    assert zero.logprobs[0] == pytest.approx(-0.3138, abs=1e-4)
    probs = torch.tensor([2.5, 1.25, 0]).softmax(0)
    assert zero.entropies[0] == pytest.approx(-(probs * probs.log()).sum().item(), abs=1e-5)
    assert tiny.learn(tiny.make_learner(model), [tiny.make_group([2], [zero], [1])], [[(1.0,)]]).loss == pytest.approx(
        0.3138, abs=1e-4
    )


def test_top_p_cuts_the_tail_and_leaves_the_ratio_at_one(tmp_path):
    """Recorded log-probabilities are the full softmax's; the renormalised one shows as a frequency."""
    model = fixed_model(tmp_path, torch.tensor([0.5, 0.3, 0.15, 0.05]).log())
    (group,) = tiny.sample(tiny.make_engine(model, 1.0, stop_ids=(), rows=500, new=40), [[2]], (0,), 500)
    tokens = [token for each in group for token in each.ids]
    assert set(tokens) == {0, 1, 2}
    assert math.log(tokens.count(0) / len(tokens)) == pytest.approx(-0.6419, abs=0.02)
    update = tiny.learn(
        tiny.make_learner(model, temperature=1.0), [tiny.make_group([2], group[:8], [1] * 8)], [[(1.0,)] * 8]
    )
    assert update.logprob_gap < 1e-6


def test_the_folders_own_sampling_defaults_are_ignored(tmp_path, train):
    model = fixed_model(tmp_path / "flat", [0.0] * 100)
    (tmp_path / "flat/generation_config.json").write_text(json.dumps({"do_sample": True, "top_k": 1}))
    open_model(str(tmp_path / "flat")).export(tmp_path / "top-k", dict(model.named_parameters()))
    run = train(f"model.name={tmp_path / 'top-k'}", "train.steps=1", "rollout.group_size=400")
    assert {token for each in tiny.read_log(run, "rollouts") for token in each["completion_ids"]} == set(range(100))
    assert json.loads((run / "step-000001/generation_config.json").read_text())["top_k"] == 1


def test_ids_with_no_token_are_masked_in_sampler_and_trainer(tmp_path):
    model = fixed_model(tmp_path, [0.0] * 39 + [20.0], tokens=32)
    (group,) = tiny.sample(tiny.make_engine(model, top_p=1.0, stop_ids=()), [[2]], (0,), 64)
    assert {token for each in group for token in each.ids} == set(range(32))
    assert group[0].logprobs == pytest.approx([-math.log(32)] * 12)
    update = tiny.learn(tiny.make_learner(model), [tiny.make_group([2], group[:1], [1])], [[(1.0,)]])
    assert update.loss == pytest.approx(12 * math.log(32))
    assert update.gradient_norm > 0


def test_the_sampler_sees_an_update_at_once(model_folder, model, tmp_path):
    engine, prompts = tiny.make_engine(model), random_prompts([6])
    (before,) = tiny.sample(engine, prompts, (0,))
    tiny.learn(
        tiny.make_learner(model), [tiny.make_group(prompts[0], before, [1, 0, 0, 0])], [[(1.0,), *[(-1.0,)] * 3]], 0.05
    )
    open_model(str(model_folder)).export(tmp_path, dict(model.named_parameters()))
    after = tiny.sample(engine, prompts, (0,))
    assert_match_uncached(tmp_path, prompts, after)
    assert after != [before]


def test_non_finite_logits_stop_the_run_instead_of_hanging_it(model):
    model.norm.weight.data[0] = math.nan
    with pytest.raises(UserError, match="not finite"):
        tiny.sample(tiny.make_engine(model), [[5]], (0,))
