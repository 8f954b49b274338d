"""Sends each record to the run folder, the terminal and W&B."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from rlvr.runs.folder import EVALS, METRICS, ROLLOUTS, RunFolder
from rlvr.runs.summary import alarms, describe_eval, describe_step
from rlvr.runs.terminal import StepProgress, say, warn
from rlvr.runs.tracker import Tracker


@dataclass(frozen=True)
class Logger:
    folder: RunFolder
    progress: StepProgress
    tracker: Tracker

    def step(self, metrics: Mapping[str, Any], rollouts: Iterable[Mapping[str, Any]]) -> None:
        rollouts = list(rollouts)
        self.folder.append(ROLLOUTS, rollouts)
        self.folder.append(METRICS, [metrics])
        self.tracker.step(metrics, rollouts)
        self.progress.show(metrics["step"], describe_step(metrics))
        for alarm in alarms(metrics):
            warn(alarm)

    def evaluation(self, record: Mapping[str, Any]) -> None:
        self.folder.append(EVALS, [record])
        self.tracker.evaluation(record)
        say(describe_eval(record))
