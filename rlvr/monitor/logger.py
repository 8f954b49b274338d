"""Sends each record to the run folder, the terminal and W&B."""

import shlex
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from rlvr.config.schema import build_config
from rlvr.console import StepProgress, say, warn
from rlvr.errors import ResumableError
from rlvr.hardware import is_out_of_memory
from rlvr.monitor.hacking import hacking_signs
from rlvr.monitor.summary import alarms, describe_eval, describe_step, summarise
from rlvr.monitor.tracker import Tracker
from rlvr.runs.folder import EVALS, METRICS, ROLLOUTS, RunFolder
from rlvr.runs.run import Run
from rlvr.runs.settings import objects_named
from rlvr.types import Record

_WATCHED = ("step", "reward_mean", "success_rate", "monitors")


class Logger:
    def __init__(self, folder: RunFolder, progress: StepProgress, tracker: Tracker) -> None:
        self._folder, self._progress, self._tracker = folder, progress, tracker
        self._steps, self._evals = list(map(_watched, folder.stream(METRICS))), folder.records(EVALS)
        self._warned: set[str] = set()

    def step(self, metrics: Record, rollouts: Iterable[Record]) -> Record:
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
        return metrics

    def evaluation(self, record: Record) -> None:
        self._evals.append(dict(record))
        self._folder.append(EVALS, [record])
        self._tracker.evaluation(record)
        say(describe_eval(record))


@contextmanager
def open_logger(run: RunFolder, done: int) -> Iterator[Logger]:
    """For a run that has taken `done` steps. At the end it says how the run went, or how to go on with it."""
    manifest, settings = run.read_manifest(), run.read_settings()
    config, command = build_config(settings), manifest["command"]
    say(f"Run folder: {run.path}")
    tracker = Tracker(config.wandb, manifest["run_id"], run, settings)
    try:
        with StepProgress(done, config.train.steps) as progress:
            yield Logger(run, progress, tracker)
    except BaseException as error:
        tracker.close(failed=True)
        if isinstance(error, KeyboardInterrupt | ResumableError | OSError) or is_out_of_memory(error):
            again = f'make the same call with "resume": "auto" and "run.dir": {str(run.path)!r} in its settings'
            how = again if objects_named(config) else f"rlvr {command} resume={shlex.quote(str(run.path))}"
            warn(f"The run stopped early. To continue it: {how}")
        raise
    tracker.close(failed=False)
    _conclude(Run(run.path))


def _conclude(run: Run) -> None:
    for line in summarise(run.metrics, run.evals):
        say(line)
    say(f"The model is in {run.last}")
    if run.best not in (None, run.last):
        say(f"The best on the development set is {run.best}")


def _watched(metrics: Record) -> dict[str, Any]:
    return {key: metrics[key] for key in _WATCHED if key in metrics}
