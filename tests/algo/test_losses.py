"""Each loss through the learner, against a loop over rollouts and tokens that follows its paper."""

import random
from dataclasses import replace
from functools import cache, partial
from statistics import fmean, mean, stdev

import pytest
import torch

from rlvr.algo.advantages import group_advantages, step_advantages
from rlvr.cli.compose import compose_jobs
from rlvr.kernels.reference.logprobs import LogprobKernels
from rlvr.kernels.reference.nucleus import over_nucleus
from rlvr.learner.schedule import learning_rate
from rlvr.models.policies import NativePolicy
from rlvr.models.weights import unfused
from rlvr.types import Completion
from tests import tiny

LOSSES = ["reinforce", "grpo", "dr_grpo", "dapo", "gspo", "cispo"]
CAP, TEMPERATURE = 40, 0.8
REWARDS = [[1, 0, 0, 1, 0, 0, 0, 0], [0] * 8, [1, 0.5, 1, 1, 0, 1, 1, 1]]


@cache
def config(*overrides):
    return compose_jobs(overrides)[0]


def make_groups(seed=0):
    """The sampler's log-probabilities are made up, so that importance weights vary."""
    rng = random.Random(seed)

    def ids(count):
        return tuple(rng.randrange(len(tiny.WORDS)) for _ in range(count))

    def completion(count):
        return Completion(ids(count), tuple(rng.uniform(-5, -3) for _ in range(count)), (), False)

    return [tiny.make_group(ids(5), list(map(completion, (1, 2, 3, 5, 8, 13, 21, 34))), each) for each in REWARDS]


def perturb(tensors, size):
    generator = torch.Generator().manual_seed(0)
    for name in sorted(tensors):
        tensors[name].data.add_(torch.randn(tensors[name].shape, generator=generator), alpha=size)


def second_update(folder, groups, loss, moved, micro_batch_tokens=4096):
    """The step, and the gradient of its second update, before which the weights move by `moved`."""
    model, gradients = tiny.load(folder), []
    learner = tiny.make_learner(model, micro_batch_tokens=micro_batch_tokens)
    learner = replace(
        learner, loss=loss, passes=2, reference=NativePolicy(None, tiny.load(folder)) if loss.kl else None
    )
    step = learner.optimizer.step

    def spy(rate):
        gradients.append(unfused(model.spec, {name: each.grad.clone() for name, each in model.named_parameters()}))
        perturb(unfused(model.spec, dict(model.named_parameters())), moved)
        return step(rate)

    learner.optimizer.step = spy
    advantages = step_advantages(
        [[tuple(group.rewards)] for group in groups], partial(group_advantages, scale=loss.advantage_scale)
    )
    return tiny.learn(learner, groups, advantages), gradients[1]


def paper_loss(name, model, old_model, groups, kl=0.0, importance_cap=None):
    """The loss, and how many tokens were clipped."""
    rollouts = [rollout for group in groups for rollout in group.rollouts]
    all_tokens, objective, clipped = sum(len(each.completion.ids) for each in rollouts), 0, 0
    for group in groups:
        for rollout in group.rollouts:
            ids = rollout.completion.ids
            new, old = (
                tiny.reference_logprobs(each, group.prompt.ids, ids, TEMPERATURE) for each in (model, old_model)
            )
            old, advantage = old.detach(), rollout.verdict.reward - mean(group.rewards)
            if name != "dr_grpo":
                advantage /= stdev(group.rewards) + 1e-4
            if name == "gspo":
                ratio = ((new.sum() - old.sum()) / len(ids)).exp()
                objective += min(ratio * advantage, ratio.clamp(1 - 3e-4, 1 + 4e-4) * advantage) / len(rollouts)
                clipped += len(ids) * bool(ratio > 1 + 4e-4 if advantage > 0 else advantage and ratio < 1 - 3e-4)
                continue
            for t in range(len(ids)):
                ratio, high = (new[t] - old[t]).exp(), 1.28 if name == "dapo" else 1.2
                if name == "reinforce":
                    term = advantage * new[t]
                elif name == "cispo":
                    term = ratio.detach().clamp(max=5) * advantage * new[t]
                    clipped += bool(advantage and ratio > 5)
                else:
                    term = min(ratio * advantage, ratio.clamp(0.8, high) * advantage)
                    clipped += bool(ratio > high if advantage > 0 else advantage and ratio < 0.8)
                if importance_cap:
                    term = term * min((old[t] - rollout.completion.logprobs[t]).exp(), importance_cap)
                term = term - kl * ((old[t] - new[t]).exp() - (old[t] - new[t]) - 1)
                by_rollout = {"reinforce": 1, "grpo": len(ids), "dr_grpo": CAP}
                objective += term / (len(rollouts) * by_rollout[name] if name in by_rollout else all_tokens)
    return -objective, clipped


@pytest.mark.parametrize(
    ("name", "extras"), [*((name, {}) for name in LOSSES), ("grpo", {"kl": 0.1}), ("dapo", {"importance_cap": 2.0})]
)
def test_loss_and_gradient_are_the_papers_off_policy_and_at_any_micro_batch_size(model_folder, name, extras):
    groups, loss, moved = (
        make_groups(),
        replace(config(f"loss={name}").loss, **extras),
        0.2 if name == "cispo" else 0.02,
    )
    old, new = tiny.load_reference(model_folder), tiny.load_reference(model_folder)
    perturb(dict(new.named_parameters()), moved)
    (first, _), (second, clipped) = (paper_loss(name, each, old, groups, **extras) for each in (old, new))
    second.backward()
    for micro_batch_tokens in (4096, 30):
        update, gradient = second_update(model_folder, groups, loss, moved, micro_batch_tokens)
        expected = {key: each.grad for key, each in new.named_parameters()}
        torch.testing.assert_close(gradient, expected, atol=1e-5, rtol=1e-4)
        assert update.loss == pytest.approx((first + second).item() / 2, abs=1e-5)
        assert update.clip_share == pytest.approx(clipped / 2 / update.trained_tokens)
        assert update.trained_tokens == 87 * (3 if loss.kl else 2)  # under a KL term nothing may be dropped
        assert (update.kl > 0) if loss.kl else update.kl is None
    assert name == "reinforce" or 0 < clipped < update.trained_tokens


@pytest.mark.parametrize("name", LOSSES[1:])
def test_each_loss_raises_a_tiny_policys_reward(train, name):
    changes = ["train.steps=12", "train.prompts_per_step=2", "train.updates_per_batch=2", "optim.lr=5e-3"]
    run = train(f"loss={name}", "reward.function=tests.rewards.examples.starts_with_a_digit", *changes)
    rewards = [each["reward_mean"] for each in tiny.read_log(run, "metrics")]
    assert fmean(rewards[-3:]) > fmean(rewards[:2]) + 0.3


def test_batch_scaling_divides_by_the_deviation_of_all_rewards():
    spread = stdev(value for each in REWARDS for value in each) + 1e-4
    found = step_advantages([[tuple(each)] for each in REWARDS], partial(group_advantages, scale="batch"))
    expected = [(value - mean(each)) / spread for each in REWARDS for value in each]
    assert [value for each in found for (value,) in each] == pytest.approx(expected)


def test_log_probabilities_renormalised_over_the_top_p_set():
    """A token that an update has pushed out of the set joins it, and so keeps a finite value."""
    logits, mask = torch.tensor([[0.5, 0.3, 0.15, 0.05]]).log(), torch.zeros(4)
    kernels = over_nucleus(LogprobKernels(), 0.9)
    found = kernels.forward(logits.repeat(2, 1), mask, torch.tensor([0, 3]), 1.0)
    assert found.tolist() == pytest.approx([-0.6419, -2.9957], abs=1e-4)
    gradient = kernels.backward(logits.clone(), mask, torch.tensor([0]), 1.0, torch.ones(1))
    assert gradient[0].tolist() == pytest.approx([1 - 0.5 / 0.95, -0.3 / 0.95, -0.15 / 0.95, 0], abs=1e-6)


def test_a_renormalised_loss_is_that_of_the_sampled_distribution_and_leaves_the_gap_alone(train, model_folder):
    run = train("loss.nucleus=true", "train.steps=1", "rollout.group_size=64", "rollout.top_p=0.7")
    reference, loss = tiny.load_reference(model_folder), 0
    for each in tiny.read_log(run, "rollouts"):
        logits = reference(torch.tensor([each["prompt_ids"] + each["completion_ids"]])).logits[0]
        for row, token in zip(logits[len(each["prompt_ids"]) - 1 :], each["completion_ids"], strict=False):
            probs = (row / TEMPERATURE).softmax(0)
            inside = (probs[None] > probs[:, None]).float() @ probs < 0.7
            loss -= each["advantage"] * (probs[token] / probs[inside].sum()).log() / 64
    loss.backward()
    norm = torch.nn.utils.get_total_norm([each.grad for each in reference.parameters()]).item()
    (metrics,) = tiny.read_log(run, "metrics")
    assert metrics["gradient_norm"] == pytest.approx(norm, rel=1e-4) != 0
    assert metrics["logprob_gap"] < 1e-5


@pytest.mark.parametrize(
    ("decay", "rates"),
    [
        ("none", [0.5, 1, 1, 1, 1, 1]),
        ("linear", [0.5, 1, 1, 0.75, 0.5, 0.25]),
        ("cosine", [0.5, 1, 1, 0.854, 0.5, 0.146]),
    ],
)
def test_the_rate_warms_up_and_decays(decay, rates):
    optim = replace(config().optim, lr=1.0, warmup_steps=2, decay=decay)
    assert [learning_rate(step, 6, optim) for step in range(1, 7)] == pytest.approx(rates, abs=1e-3)


def test_the_scheduled_rate_is_the_one_that_moves_the_weights(train, model):
    run = train("optim.warmup_steps=4", "train.steps=1", "rollout.group_size=64")
    moved = (tiny.load(run / "step-000001").embedding - model.embedding).abs().max()
    assert moved.item() == pytest.approx(1e-3 / 4, rel=0.01)  # AdamW's first step is the rate itself
