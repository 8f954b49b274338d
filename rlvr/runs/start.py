"""The model that a run starts from, and the one that it goes on from."""

from dataclasses import replace
from pathlib import Path

from rlvr.config import Config
from rlvr.errors import UserError
from rlvr.models.folder import ModelFolder, open_model
from rlvr.runs.claim import START
from rlvr.runs.folder import RunFolder
from rlvr.runs.history import History, open_checked, read_history
from rlvr.runs.resume import Resume
from rlvr.types import Objects


def current_model(
    config: Config, objects: Objects, run: RunFolder, resume: Resume | None
) -> tuple[ModelFolder, History]:
    if resume:
        resume.check_start(run.path / START if config.model.name in objects.models else Path(config.model.name))
    if not (resume and resume.step):
        return starting_model(config, objects, run, resume)
    checkpoint = resume.checkpoints.path(resume.step)  # its bytes were checked when it was chosen
    return open_model(str(checkpoint), None, config.model), read_history(checkpoint)


def starting_model(
    config: Config, objects: Objects, run: RunFolder, resume: Resume | None
) -> tuple[ModelFolder, History]:
    """One that was given as an object is kept in the run's folder."""
    name, first = config.model.name, resume.stored.manifest["model"] if resume else None
    source = run.path / START if name in objects.models else Path(name)
    if first and first["sha256"] and not source.is_dir():
        cure = "Restore it." if name in objects.models else "If it has moved, say where with model.name=FOLDER."
        raise UserError(f"{source} is missing, and this resume needs the starting model. {cure}")
    if name not in objects.models:
        return open_checked(name, first["commit"] if first else config.model.revision, config.model)
    folder, history = open_checked(str(source), None, config.model)
    return replace(folder, name=name), history
