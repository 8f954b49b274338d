"""Pass/fail pairs within groups, and fitting a scorer to them."""

import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean

import torch
import torch.nn.functional as F
from torch import Tensor

from rlvr.data.problems import identity
from rlvr.rewards.judges.reward_model import Scorer
from rlvr.types import Group, Problem

HELD_OUT_SHARE = 0.2
GROUPS_PER_STEP = 4
MAX_EACH = 8  # passes, and failures, of one group in one step; a larger group is sampled
HEAD_STEP = 0.1  # about how far one step of the head alone can move a score, whatever the model's width

Scores = tuple[Sequence[float], Sequence[float]]  # of a contest's passes and of its failures


@dataclass(frozen=True)
class Contest:
    """A group's distinct responses. Each that passed makes a pair with each that failed."""

    problem: Problem
    passed: tuple[str, ...]
    failed: tuple[str, ...]

    @property
    def pairs(self) -> int:
        return len(self.passed) * len(self.failed)


def contests(groups: Iterable[Group]) -> Iterator[Contest]:
    """A response that both passed and failed, as under flaky tests, is on neither side."""
    for group in groups:
        passed = {rollout.response for rollout in group.rollouts if rollout.verdict.right}
        failed = {rollout.response for rollout in group.rollouts if not rollout.verdict.right}
        contest = Contest(group.prompt.problem, tuple(sorted(passed - failed)), tuple(sorted(failed - passed)))
        if contest.pairs:
            yield contest


def split(found: Sequence[Contest]) -> tuple[list[Contest], list[Contest]]:
    """For training, and held out. By problem: a response recurs from step to step, and would be remembered."""
    problems = sorted({identity(contest.problem.text) for contest in found})
    held_out = set(problems[: max(1, round(len(problems) * HELD_OUT_SHARE))])
    return (
        [contest for contest in found if identity(contest.problem.text) not in held_out],
        [contest for contest in found if identity(contest.problem.text) in held_out],
    )


def pair_loss(passed: Tensor, failed: Tensor) -> Tensor:
    """The mean of -log sigmoid(pass - fail) over all pairs of scores [passes] and [failures]."""
    return F.softplus(failed[None, :] - passed[:, None]).mean()


def fit(scorer: Scorer, training: Sequence[Contest], epochs: int, lr: float, seed: int) -> Iterator[float]:
    """Yields each step's loss. Every group weighs the same, and the rate falls linearly to 0."""
    weights = [*scorer.model.parameters(), scorer.head.requires_grad_()]
    rates = [{"params": weights[:-1], "lr": lr}, {"params": weights[-1:], "lr": HEAD_STEP / len(scorer.head)}]
    optimizer, draw = torch.optim.AdamW(rates, weight_decay=0.0, fused=True), random.Random(seed)
    order = [contest for _ in range(epochs) for contest in draw.sample(training, len(training))]
    starts = range(0, len(order), GROUPS_PER_STEP)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, len(starts))
    for start in starts:
        batch, total = order[start : start + GROUPS_PER_STEP], 0.0
        for contest in batch:
            passed, failed = (draw.sample(side, min(len(side), MAX_EACH)) for side in (contest.passed, contest.failed))
            scores = scorer.scores(contest.problem, [*passed, *failed])
            loss = pair_loss(scores[: len(passed)], scores[len(passed) :]) / len(batch)
            loss.backward()
            total += loss.item()
        torch.nn.utils.clip_grad_norm_(weights, 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        yield total


@torch.no_grad()
def scored(scorer: Scorer, contest: Contest) -> Scores:
    def side(responses: Sequence[str]) -> list[float]:
        chunks = (responses[start : start + MAX_EACH] for start in range(0, len(responses), MAX_EACH))
        return [score for chunk in chunks for score in scorer.scores(contest.problem, chunk).tolist()]

    return side(contest.passed), side(contest.failed)


def scored_by(measure: Callable[[str], float], contest: Contest) -> Scores:
    return list(map(measure, contest.passed)), list(map(measure, contest.failed))


def pair_accuracy(scores: Iterable[Scores]) -> float:
    """The share of pairs in the right order. A tie counts half."""
    return fmean((a > b) + (a == b) / 2 for passed, failed in scores for a in passed for b in failed)


def threshold(scores: Sequence[Scores]) -> float:
    """Half way between the mean pass and the mean failure."""
    return fmean(fmean(side) for both in scores for side in both)
