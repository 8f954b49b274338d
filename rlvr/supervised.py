"""Supervised fine-tuning. Cross-entropy is the policy gradient of given responses, each with an advantage of 1."""

import time

from rlvr.learner.schedule import learning_rate
from rlvr.monitor.metrics import update_metrics
from rlvr.runs.records import rollout_records
from rlvr.runtime import Runtime
from rlvr.session import Session
from rlvr.types import TrainSample


def train(runtime: Runtime, session: Session) -> None:
    plan, config, state = runtime.plan, runtime.plan.config, runtime.state
    for step in session.remaining_steps():
        indices = next(state.prompts.rounds())
        targets = [plan.targets.train[index] for index in indices]

        began, rate = time.perf_counter(), learning_rate(step, config.train.steps, config.optim)
        samples = [[TrainSample.imitating(target.prompt.ids, target.rollouts[0].completion)] for target in targets]
        update = runtime.learner.step(samples, rate)
        state.prompts = state.prompts.after(indices, [target.rewards for target in targets])
        # The log names each conversation as one problem, and the model has seen every question in it answered.
        turns = (turn for target in targets for turn in target.prompt.problem.conversation)
        state.ledger.add(turn["content"] for turn in turns if turn["role"] == "user")

        metrics = update_metrics(step, update, rate, {"update": time.perf_counter() - began}, plan.device)
        session.record(metrics, rollout_records(step, targets, {index: [(1.0,)] for index in range(len(targets))}))
