"""Weights & Biases. The run folder is the record, so a W&B failure is a warning and nothing more."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal, cast

from rlvr.config import WandbConfig, flatten
from rlvr.errors import UserError, first_line
from rlvr.runs.terminal import say, warn

Mode = Literal["online", "offline", "disabled"]


def resolve_mode(config: WandbConfig) -> Mode:
    """Decided up front, because going online with no key would wait for one at a prompt."""
    mode = os.environ.get("WANDB_MODE", "auto") if config.mode == "auto" else config.mode
    if mode in ("offline", "disabled"):
        return cast(Mode, mode)
    import wandb

    try:
        has_key, cause = wandb.login(prompt=False, verify=False), "there is no API key"
    except Exception as error:  # a malformed key or netrc file
        has_key, cause = False, first_line(error)
    if config.mode == "online" and not has_key:
        raise UserError(f"wandb.mode=online does not work: {cause}. Run `wandb login`, or set wandb.mode=offline.")
    return "online" if has_key else "offline"


class Tracker:
    def __init__(self, mode: Mode, project: str, run_id: str, folder: Path, settings: dict[str, Any]) -> None:
        self._run: Any = None
        if mode == "disabled":
            return
        import wandb

        with self._guard():
            self._run = wandb.init(
                project=project,
                id=run_id,
                name=folder.name,
                dir=folder,
                mode=mode,
                resume="allow" if mode == "online" else None,
                config=settings,
                settings=wandb.Settings(silent=True, console="off"),
            )
            # Our own axis: W&B drops a row whose built-in step goes backwards, as it would after a resume.
            self._run.define_metric("*", step_metric="step")
            say(f"W&B: {self._run.url}" if mode == "online" else f"W&B: offline, in {folder / 'wandb'}")

    def log(self, record: Mapping[str, Any], prefix: str = "") -> None:
        values = {
            (key if key == "step" else prefix + key.replace(".", "/")): int(value) if isinstance(value, bool) else value
            for key, value in flatten(record).items()
            if value is not None
        }
        if self._run is not None:
            with self._guard():
                self._run.log(values)

    def close(self, failed: bool) -> None:
        if self._run is not None:
            with self._guard():
                self._run.finish(exit_code=int(failed))

    @contextmanager
    def _guard(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._run = None
            warn(f"W&B failed ({first_line(error)}). Training goes on, and metrics.jsonl has every step.")
