import random

import pytest
import torch
from transformers import get_scheduler

from rlvr.algo.losses import kl_estimate, kl_penalty
from rlvr.config.training import LossConfig, OptimConfig, TrainConfig
from rlvr.learner.packing import shuffled_minibatches
from rlvr.learner.schedule import learning_rates
from rlvr.types import TrainSample
from tests import tiny


@pytest.mark.parametrize("seed", range(5))
def test_shuffled_minibatches_hold_each_rollout_once_beside_its_siblings(seed):
    draw = random.Random(seed)
    groups = [
        [TrainSample((group,), (member, draw.randrange(99)), (), ()) for member in range(6)] for group in range(4)
    ]
    parts = shuffled_minibatches(groups, count := draw.choice([2, 3, 8]))
    samples = [[sample for siblings in part for sample in siblings] for part in parts]
    assert [len(own) for own in samples] == [24 // count] * count
    assert {sample for own in samples for sample in own} == {sample for group in groups for sample in group}
    for part, own in zip(parts, samples, strict=True):
        assert [{sample.prompt_ids for sample in siblings} for siblings in part] == [
            {prompt} for prompt in sorted({sample.prompt_ids for sample in own})
        ]
    assert samples[0] != [sample for group in groups for sample in group][: 24 // count]


def test_the_kl_term_times_the_ratio_has_the_gradient_of_the_exact_divergence():
    torch.manual_seed(0)
    logits, reference = torch.randn(9, requires_grad=True), torch.randn(9).log_softmax(0)
    logprobs = logits.log_softmax(0)
    old = logprobs.detach()
    terms = kl_penalty(logprobs, old, kl_estimate(logprobs, reference), LossConfig(kl_ratio=True))
    (expected,) = torch.autograd.grad((logprobs.exp() * (logprobs - reference)).sum(), logits, retain_graph=True)
    torch.testing.assert_close(torch.autograd.grad((old.exp() * terms).sum(), logits)[0], expected)


def test_a_scheduler_of_transformers_gives_each_optimiser_step_its_rate():
    train = TrainConfig(steps=3, updates_per_batch=3, max_updates=8)
    optim = OptimConfig(0.5, warmup_steps=2, scheduler="cosine_with_restarts", scheduler_kwargs={"num_cycles": 2})
    sgd, expected = torch.optim.SGD([torch.zeros(1)], 0.5), []
    scheduler = get_scheduler("cosine_with_restarts", sgd, 2, 8, {"num_cycles": 2})
    for _ in range(8):
        expected += scheduler.get_last_lr()
        sgd.step()
        scheduler.step()
    assert [learning_rates(step, train, optim) for step in (1, 2, 3)] == [expected[:3], expected[3:6], expected[6:]]


def test_max_updates_cuts_the_last_step_short(train):
    run = train("loss=grpo", "train.steps=2", "train.minibatches=4", "train.split=rollouts", "train.max_updates=5")
    assert {each["step"].item() for each in torch.load(run / "step-000002/optimizer.pt").values()} == {5}
    assert len(tiny.read_log(run, "metrics")) == 2


@pytest.mark.parametrize(
    "changes",
    [
        ["train.max_updates=9"],
        ["train.minibatches=9", "train.split=rollouts", "loss=grpo"],
        ["optim.scheduler=linear", "optim.decay=cosine"],
        ["+optim.scheduler_kwargs.power=2"],
    ],
)
def test_settings_that_contradict_each_other_are_refused(refusal, changes):
    assert changes[0].lstrip("+").partition("=")[0].removesuffix(".power") in refusal(*changes)
