"""Runs a config. The command line and the Python API both end here, and the lab's toys join the user's objects."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Literal

from rlvr import evaluation, probing, supervised, trainer
from rlvr.config import Config
from rlvr.distributed import launched_size
from rlvr.errors import UserError, file_errors_explained
from rlvr.hardware import memory_errors_explained
from rlvr.lab.objects import with_lab
from rlvr.runs.history import verify_judges
from rlvr.runs.run import Run
from rlvr.runs.settings import check_objects
from rlvr.runs.stopping import interruptible
from rlvr.session import has_finished, open_session
from rlvr.types import Objects


def train(command: Literal["train", "sft"], config: Config, objects: Objects) -> Run:
    loop = supervised.train if command == "sft" else trainer.train
    with _running(command, config, objects) as objects, open_session(command, config, objects) as (runtime, session):
        loop(runtime, session)
    return Run(session.recorder.run.path)


def is_done(command: Literal["train", "sft"], config: Config, objects: Objects) -> bool:
    """Whether `config` resumes a run that has finished under these very settings."""
    with _running(command, config, objects) as objects:
        return has_finished(command, config, objects)


def evaluate(config: Config, objects: Objects) -> dict[str, Any]:
    with _running("eval", config, objects) as objects, interruptible():
        return evaluation.evaluate(config, objects)


def probe(config: Config, objects: Objects) -> dict[str, Any]:
    with _running("probe", config, objects) as objects, interruptible():
        return probing.probe(config, objects)


@contextmanager
def _running(command: str, config: Config, objects: Objects) -> Iterator[Objects]:
    if command in ("eval", "probe") and launched_size() > 1:
        raise UserError(f"rlvr {command} runs in one process. Start it without torchrun or accelerate launch.")
    check_objects(command, config, objects)
    with file_errors_explained(), memory_errors_explained():
        verify_judges(config)
        yield with_lab(command, config, objects)
