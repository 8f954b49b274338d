"""The algorithm. A step samples groups of rollouts, scores them, takes advantages, updates the policy and is logged."""

import time
from collections import Counter
from dataclasses import dataclass, field
from itertools import islice

from rlvr.algo.advantages import Returns, group_returns, is_mixed, step_advantages
from rlvr.learner.learner import Update
from rlvr.learner.schedule import learning_rates
from rlvr.monitor.metrics import batch_metrics, policy_metrics, update_metrics
from rlvr.runs.records import rollout_records
from rlvr.runtime import Runtime
from rlvr.session import Session
from rlvr.types import Group, TrainSample


@dataclass
class Batch:
    """A step's scored groups. The three lists run side by side."""

    indices: list[int] = field(default_factory=list)  # of the groups' problems
    groups: list[Group] = field(default_factory=list)
    returns: list[Returns] = field(default_factory=list)
    seconds: dict[str, float] = field(default_factory=dict)  # by phase
    work: Counter[str] = field(default_factory=Counter)  # of the engine: tokens prefilled, and passes


def train(runtime: Runtime, session: Session) -> None:
    for step in session.remaining_steps():
        take_step(runtime, session, step)


def take_step(runtime: Runtime, session: Session, step: int) -> tuple[Batch, Update]:
    plan, config, state = runtime.plan, runtime.plan.config, runtime.state
    # The first half changes nothing, so a signal or a failing reward may abandon it.
    with session.abandonable():
        batch = roll_out(runtime, step)
        mixed = [is_mixed(returns) for returns in batch.returns]
        # Dynamic sampling leaves the groups with no signal out of the batch, and so out of the loss's denominator.
        kept = [index for index, signal in enumerate(mixed) if signal or config.train.max_rounds == 1]
        found = step_advantages([batch.returns[index] for index in kept], plan.advantage_function)
        advantages = dict(zip(kept, found, strict=True))

    # The second half is always finished and recorded.
    began, rates = time.perf_counter(), learning_rates(step, config.train, config.optim)
    samples = [
        TrainSample.of_group(batch.groups[index], by_rollout, config.loss.mask_truncated)
        for index, by_rollout in advantages.items()
    ]
    runtime.lend_pool()
    update = runtime.learner.step(samples, rates)
    successes = [group.right for group in batch.groups]
    state.prompts = state.prompts.after(batch.indices, [returns[0] for returns in batch.returns], successes)
    batch.seconds["update"] = time.perf_counter() - began

    metrics = {
        **update_metrics(step, update, rates[0], batch.seconds, plan.device),
        **batch_metrics(batch.groups, mixed, config.train),
        **policy_metrics(batch.groups, update, batch.seconds["sample"], plan.dtype),
        **batch.work,
    }
    session.record(metrics, rollout_records(step, batch.groups, advantages))  # which also saves and evaluates, if due
    return batch, update


def roll_out(runtime: Runtime, step: int) -> Batch:
    """One round of prompts; under dynamic sampling, more rounds until enough groups carry signal."""
    config, batch = runtime.plan.config, Batch()
    began = time.perf_counter()
    for indices in islice(runtime.state.prompts.rounds(), config.train.max_rounds):
        prompts = [runtime.plan.data.train[index] for index in indices]
        groups, seconds = runtime.rollouts.roll_out(prompts, (config.seed, "train", step), len(batch.groups), step - 1)
        batch.indices += indices
        batch.groups += groups
        batch.returns += [group_returns(group, config.returns) for group in groups]
        batch.seconds = {phase: spent + batch.seconds.get(phase, 0.0) for phase, spent in seconds.items()}
        for work in runtime.plan.ranks.gather(lambda: runtime.rollouts.engine.work):
            batch.work.update(work)
        if sum(map(is_mixed, batch.returns)) >= config.train.prompts_per_step:
            break
    batch.seconds["sample"] = time.perf_counter() - began - sum(batch.seconds.values())
    return batch
