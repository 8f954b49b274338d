import math
import random
from itertools import combinations_with_replacement, groupby, pairwise

import pytest
import torch

from rlvr.algo.advantages import group_advantages, step_advantages
from rlvr.learner.packing import micro_batches, rank_shares
from rlvr.models.batch import PackedBatch
from rlvr.models.policies import NativePolicy
from rlvr.models.weights import unfused
from rlvr.types import TrainSample
from tests import tiny


def advantages_of(groups):
    return step_advantages([[tuple(group.rewards)] for group in groups], group_advantages)


def gradient(model, groups, recompute=False, **options):
    """The update, and the gradient as the optimiser received it, under transformers' names."""
    learner, seen = tiny.make_learner(model, recompute=recompute, **options), {}
    step = learner.optimizer.step

    def spy(rate):
        seen.update(unfused(model.spec, {name: each.grad.clone() for name, each in model.named_parameters()}))
        return step(rate)

    learner.optimizer.step = spy
    return tiny.learn(learner, groups, advantages_of(groups)), seen


def reference_gradient(folder, groups, counts=lambda rollout: True):
    reference, loss = tiny.load_reference(folder), 0
    for group, own in zip(groups, advantages_of(groups), strict=True):
        for rollout, (advantage,) in zip(group.rollouts, own, strict=True):
            logprobs = tiny.reference_logprobs(reference, group.prompt.ids, rollout.completion.ids, 0.8)
            loss -= counts(rollout) * advantage * logprobs.sum() / (len(groups) * len(own))
    loss.backward()
    return loss.item(), {name: each.grad for name, each in reference.named_parameters()}


def random_group(rng, lengths, rewards):
    prompt, *completions = ([rng.randrange(len(tiny.WORDS)) for _ in range(n)] for n in [rng.randint(1, 9), *lengths])
    return tiny.make_group(prompt, completions, rewards)


@pytest.mark.parametrize(("seed", "recompute"), [(0, False), (1, False), (2, False), (1, True), (2, True)])
@pytest.mark.parametrize("family", ["qwen3", "qwen2", "llama"])
def test_the_gradient_equals_one_rollout_at_a_time_in_transformers(tmp_path, family, seed, recompute, monkeypatch):
    monkeypatch.setattr("rlvr.kernels.head.CHUNK_TOKENS", 7)
    folder, rng = tiny.write_model(tmp_path, family, tie_word_embeddings=seed != 1), random.Random(seed)
    rewards = [[1, 0, 0, 0], [0, 0, 0, 0], [0.5, 1, 0, 0.5], [1, 1, 1, 1]]
    groups = [random_group(rng, [rng.randint(1, 12) for _ in range(4)], each) for each in rewards]
    groups.append(random_group(rng, [1, 1, 1, 1], [0, 1, 1, 0]))
    update, ours = gradient(tiny.load(folder), groups, recompute)
    loss, theirs = reference_gradient(folder, groups)
    torch.testing.assert_close(ours, theirs, atol=1e-5, rtol=1e-5)
    assert update.loss == pytest.approx(loss, abs=1e-5)
    assert update.gradient_norm == pytest.approx(torch.nn.utils.get_total_norm(theirs.values()).item(), rel=1e-5)


@pytest.mark.parametrize("pad", [None, 0])
def test_a_stop_token_that_is_also_the_pad_token_is_trained_and_attended_to(tmp_path, pad):
    model_folder = tiny.write_model(tmp_path, pad_token_id=pad)
    model = tiny.load(model_folder)
    groups = [tiny.make_group([4, 0, 7], [[5, 6, 0], [0]], [1, 0])]
    update, ours = gradient(model, groups)
    assert update.trained_tokens == 4
    torch.testing.assert_close(ours, reference_gradient(model_folder, groups)[1], atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("micro_batch_tokens", [1, 16, 40, 100])
def test_micro_batch_size_does_not_change_the_gradient(model, micro_batch_tokens):
    rng = random.Random(0)
    groups = [random_group(rng, [1, 2, 3, 5, 8, 13, 21, 34], [1, 0, 0, 1, 0, 0, 0, last]) for last in (0, 1)]
    (whole, expected), (parts, actual) = (
        gradient(model, groups),
        gradient(model, groups, micro_batch_tokens=micro_batch_tokens),
    )
    torch.testing.assert_close(actual, expected, atol=1e-5, rtol=1e-5)
    assert parts.loss == pytest.approx(whole.loss, abs=1e-5)


@pytest.fixture
def deterministic():
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize("recompute", [False, True])
def test_the_update_runs_with_deterministic_algorithms(model_folder, model, deterministic, recompute):
    """This mode also fills uninitialised memory with NaN."""
    groups = [random_group(random.Random(0), [5, 9, 1, 7], [1, 0, 0, 1])]
    _, ours = gradient(model, groups, recompute)
    torch.testing.assert_close(ours, reference_gradient(model_folder, groups)[1], atol=1e-5, rtol=1e-5)


def test_micro_batches_keep_to_their_size_and_split_only_groups_that_exceed_it():
    def size(batch):
        return sum(len(group[0].prompt_ids) + sum(len(sample.ids) for sample in group) for group in batch)

    rng = random.Random(0)
    for _ in range(50):
        groups = [random_group(rng, [rng.randint(1, 12) for _ in range(4)], [0] * 4) for _ in range(5)]
        samples = [TrainSample.of_group(group, [(1.0,)] * 4, False) for group in groups]
        limit = rng.randint(22, 80)
        batches = list(micro_batches(samples, limit, NativePolicy(None, None).costs))
        assert all(len(PackedBatch(batch, tiny.CPU).tokens) <= size(batch) <= limit for batch in batches)
        parts = [part for batch in batches for part in batch]
        assert all(each in parts for each in samples if size([each]) <= limit)


@pytest.mark.parametrize("ranks", [1, 2, 3, 4])
def test_no_other_cut_leaves_the_busiest_rank_fewer_tokens(ranks):
    def tokens(share):
        return sum(len(group[0].prompt_ids) + sum(len(sample.ids) for sample in group) for group in share)

    rng = random.Random(ranks)
    for count in [0, 1, 2, 3, 4] * 4:
        groups = [random_group(rng, rng.choices([1, 2, 5, 40], k=3), [0] * 3) for _ in range(count)]
        samples = [TrainSample.of_group(group, [(1.0,)] * 3, False) for group in groups]
        line = [(number, sample) for number, group in enumerate(samples) for sample in group]
        cuts = (
            [
                [[sample for _, sample in own] for _, own in groupby(line[start:end], lambda place: place[0])]
                for start, end in pairwise([0, *inner, len(line)])
            ]
            for inner in combinations_with_replacement(range(len(line) + 1), ranks - 1)
        )
        shares = rank_shares(samples, ranks, NativePolicy(None, None).costs)
        assert len(shares) == ranks
        assert [sample for share in shares for group in share for sample in group] == [sample for _, sample in line]
        assert max(map(tokens, shares)) == min(max(map(tokens, cut)) for cut in cuts)


def test_only_mixed_groups_are_run_and_their_prompt_only_once(model):
    fed = []
    model.register_forward_pre_hook(lambda _, inputs: fed.append(len(inputs[0])))
    groups = [tiny.make_group([3] * 10, [[5, 6, 0], [7, 0]], rewards) for rewards in ([0, 0], [1, 0], [1, 1])]
    gradient(model, groups)
    assert fed == [10 + 2 + 1]


def test_what_siblings_have_in_common_is_run_once():
    group = tiny.make_group([3] * 10, [[4, 5, 6, 0], [4, 5, 7, 8, 0], [4, 5, 6, 0], [4, 5, 6, 9]], [1, 0, 1, 0])
    batch = PackedBatch([TrainSample.of_group(group, [(1.0,)] * 4, False)], tiny.CPU)
    assert batch.tokens.tolist() == [3] * 10 + [4, 5, 6, 7, 8]
    assert batch.positions.tolist() == [*range(13), 12, 13]
    assert batch.targets.tolist() == [4, 5, 6, 7, 0, 9, 8, 0]


@pytest.mark.parametrize("seed", range(4))
def test_siblings_that_overlap_have_the_gradient_of_one_rollout_at_a_time(model_folder, model, seed):
    rng = random.Random(seed)
    groups = [
        tiny.make_group(
            [3, 4], [[*start, *rng.choices([5, 6], k=rng.randint(1, 3))] for _ in range(8)], [1, 0, 0, 0.5] * 2
        )
        for start in ([], [7], [7, 8, 9])
    ]
    update, ours = gradient(model, groups)
    loss, theirs = reference_gradient(model_folder, groups)
    torch.testing.assert_close(ours, theirs, atol=1e-5, rtol=1e-5)
    assert update.loss == pytest.approx(loss, abs=1e-5)


@pytest.mark.parametrize("reward", [0, 1, 0.35])
def test_constant_groups_give_exactly_zero_loss_and_gradient_and_no_forward_pass(model, reward):
    model.register_forward_pre_hook(lambda *_: pytest.fail("the model was run"))
    update, _ = gradient(model, [random_group(random.Random(0), [3] * 8, [reward] * 8)])
    assert (repr(update.loss), repr(update.gradient_norm), update.logprob_gap) == ("0.0", "0.0", None)


def test_masked_truncated_rollouts_are_not_trained_on(model_folder, model):
    groups = [tiny.make_group([3], [[5, 5, 0], [6] * 7 + [0], [7] * 8, [8] * 8], [1, 0, 1, 0])]
    assert gradient(model, groups)[0].trained_tokens == 27
    update, ours = gradient(model, groups, mask_truncated=True)
    assert update.trained_tokens == 11
    _, theirs = reference_gradient(model_folder, groups, counts=lambda rollout: not rollout.completion.truncated)
    torch.testing.assert_close(ours, theirs, atol=1e-5, rtol=1e-5)
    update, _ = gradient(model, [tiny.make_group([3], [[7] * 8, [8] * 8], [1, 0])], mask_truncated=True)
    assert (update.loss, update.gradient_norm) == (0, 0)


def test_bfloat16_parameters_gather_a_float32_gradient_close_to_the_true_one(model_folder):
    groups = [random_group(random.Random(0), [5, 9, 2, 7], [1, 0, 0, 1])]
    _, ours = gradient(tiny.load(model_folder, torch.bfloat16), groups, micro_batch_tokens=10)
    for name, expected in reference_gradient(model_folder, groups)[1].items():
        assert ours[name].dtype == torch.float32
        assert (ours[name] - expected).norm() < 0.08 * expected.norm()


@pytest.mark.parametrize("poison", [math.nan, math.inf])
def test_a_non_finite_gradient_leaves_no_trace(model_folder, poison):
    groups = [random_group(random.Random(0), [5, 9], [1, 0])]
    hit, spared = (tiny.make_learner(tiny.load(model_folder)) for _ in range(2))
    for learner in (hit, spared):
        tiny.learn(learner, groups, advantages_of(groups), 0.01)
    hook = hit.policy.decoder.norm.weight.register_hook(lambda grad: grad * poison)
    assert tiny.learn(hit, groups, advantages_of(groups), 0.01).gradient_norm is None
    hook.remove()
    for learner in (hit, spared):
        tiny.learn(learner, groups, advantages_of(groups), 0.01)
    torch.testing.assert_close(hit.policy.decoder.state_dict(), spared.policy.decoder.state_dict(), atol=0, rtol=0)
