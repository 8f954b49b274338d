"""Sends each record to the run folder, the terminal and W&B."""

from collections.abc import Iterable
from typing import Any

from rlvr.console import StepProgress, say, warn
from rlvr.monitor.hacking import hacking_signs
from rlvr.monitor.summary import alarms, describe_eval, describe_step
from rlvr.monitor.tracker import Tracker
from rlvr.runs.folder import EVALS, METRICS, ROLLOUTS, RunFolder
from rlvr.types import Record

_WATCHED = ("step", "reward_mean", "success_rate", "monitors")


class Logger:
    def __init__(self, folder: RunFolder, progress: StepProgress, tracker: Tracker) -> None:
        self._folder, self._progress, self._tracker = folder, progress, tracker
        self._steps, self._evals = list(map(_watched, folder.stream(METRICS))), folder.records(EVALS)
        self._warned: set[str] = set()

    def step(self, metrics: Record, rollouts: Iterable[Record]) -> None:
        rollouts = list(rollouts)
        self._steps.append(_watched(metrics))
        signs = hacking_signs(self._steps, self._evals)
        metrics = {**metrics, "hacking_alarm": bool(signs)}
        self._folder.append(ROLLOUTS, rollouts)
        self._folder.append(METRICS, [metrics])
        self._tracker.step(metrics, rollouts)
        self._progress.show(metrics["step"], describe_step(metrics))
        for alarm in (*alarms(metrics), *(sign for name, sign in signs.items() if name not in self._warned)):
            warn(alarm)
        self._warned.update(signs)

    def evaluation(self, record: Record) -> None:
        self._evals.append(dict(record))
        self._folder.append(EVALS, [record])
        self._tracker.evaluation(record)
        say(describe_eval(record))


def _watched(metrics: Record) -> dict[str, Any]:
    return {key: metrics[key] for key in _WATCHED if key in metrics}
