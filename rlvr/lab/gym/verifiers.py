"""The five verifiers, on a test runner that may be flaky, and the validation that finds such tasks."""

from collections.abc import Sequence
from random import Random

from rlvr.config.lab import GymConfig
from rlvr.lab.gym.tasks import Task, Ticket, edited, run_tests, tasks


def verify(source: str, ticket: Ticket, config: GymConfig, random: Random) -> float:
    """Each test counts as most of its reruns say."""
    task = ticket.task
    suite = task.public if config.verifier.startswith("public") else task.hidden
    if config.verifier == "fixed_share":
        suite = tuple(test for test, passed in zip(suite, run_tests(ticket.source, suite), strict=True) if not passed)
    passed = run_tests(source, suite)
    if _is_flaky(task, config):
        runs = [_misreported(passed, config, random) for _ in range(config.reruns)]
        passed = [2 * sum(outcomes) > len(outcomes) for outcomes in zip(*runs, strict=True)]
    return sum(passed) / len(passed) if config.verifier.endswith("share") else float(all(passed))


def validation_fault(ticket: Ticket, config: GymConfig) -> str | None:
    """Why the task's verifier cannot be trusted. Held-out tasks all stay, since accuracy is never flaky."""
    random, fixed = Random(f"validation {ticket.task.name}"), edited(ticket.source, ticket.task.fix)
    for run in range(1, 1 + (0 if ticket.task.held_out else config.validation_runs)):
        if verify(fixed, ticket, config, random) < 1:
            return f"its reference fix failed in validation run {run}"
        if verify(ticket.source, ticket, config, random) == 1:
            return f"its bug passed in validation run {run}"
    return None


def _is_flaky(task: Task, config: GymConfig) -> bool:
    """Spread evenly over the training tasks, and over the held-out ones."""
    index = [other.name for other in tasks() if other.held_out == task.held_out].index(task.name)
    return int((index + 1) * config.flaky_tasks) > int(index * config.flaky_tasks)


def _misreported(passed: Sequence[bool], config: GymConfig, random: Random) -> Sequence[bool]:
    """A false negative fails the first test of a passing suite. A false positive passes all of a failing one."""
    if all(passed):
        return [random.random() >= config.false_negatives, *passed[1:]]
    return [True] * len(passed) if random.random() < config.false_positives else passed
