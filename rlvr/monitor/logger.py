"""Sends each record to the run folder, the terminal and the trackers."""

import shlex
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from rlvr.config.schema import build_config
from rlvr.console import StepProgress, say, warn
from rlvr.errors import ResumableError
from rlvr.hardware import is_out_of_memory
from rlvr.monitor.hacking import HackingWatch
from rlvr.monitor.summary import alarms, describe_eval, describe_step, summarise
from rlvr.monitor.trackers.client import Trackers
from rlvr.runs.folder import EVALS, METRICS, ROLLOUTS, RunFolder
from rlvr.runs.run import Run
from rlvr.runs.settings import objects_named
from rlvr.types import Record


class Logger:
    def __init__(self, folder: RunFolder, progress: StepProgress, trackers: Trackers, watch: HackingWatch) -> None:
        self._folder, self._progress, self._trackers, self._watch = folder, progress, trackers, watch
        self._warned: set[str] = set()

    def step(self, metrics: Record, rollouts: Iterable[Record]) -> Record:
        rollouts = list(rollouts)
        self._watch.step(metrics)
        signs = self._watch.signs()
        metrics = {**metrics, "hacking_alarm": bool(signs)}
        self._folder.append(ROLLOUTS, rollouts)
        self._folder.append(METRICS, [metrics])
        self._trackers.step(metrics, rollouts)
        self._progress.show(metrics["step"], describe_step(metrics))
        for alarm in (*alarms(metrics), *(sign for name, sign in signs.items() if name not in self._warned)):
            warn(alarm)
        self._warned.update(signs)
        return metrics

    def evaluation(self, record: Record) -> None:
        self._watch.evaluation(record)
        self._folder.append(EVALS, [record])
        self._trackers.evaluation(record)
        say(describe_eval(record))


@contextmanager
def open_logger(run: RunFolder, done: int) -> Iterator[Logger]:
    """For a run that has taken `done` steps. At the end it says how the run went, or how to go on with it."""
    manifest, settings = run.read_manifest(), run.read_settings()
    config, command = build_config(settings), manifest["command"]
    say(f"Run folder: {run.path}")
    evals = run.records(EVALS)
    watch = HackingWatch(run.stream(METRICS), evals)
    trackers = Trackers(config, manifest["run_id"], run, done, len(evals))
    try:
        with StepProgress(done, config.train.steps) as progress:
            yield Logger(run, progress, trackers, watch)
    except BaseException as error:
        trackers.close(failed=True)
        if isinstance(error, KeyboardInterrupt | ResumableError | OSError) or is_out_of_memory(error):
            again = f'make the same call with "resume": "auto" and "run.dir": {str(run.path)!r} in its settings'
            how = again if objects_named(config) else f"rlvr {command} resume={shlex.quote(str(run.path))}"
            warn(f"The run stopped early. To continue it: {how}")
        raise
    trackers.close(failed=False)
    _conclude(Run(run.path))


def _conclude(run: Run) -> None:
    for line in summarise(run.metrics, run.evals):
        say(line)
    say(f"The model is in {run.last}")
    if run.best not in (None, run.last):
        say(f"The best on the development set is {run.best}")
