"""A checkpoint is a Hugging Face folder of the master weights, plus the optimiser's state."""

import re
import shutil
from dataclasses import dataclass
from pathlib import Path

import torch

from rlvr.errors import UserError, first_line
from rlvr.model.folder import ModelFolder
from rlvr.update.optimizer import Optimizer

_OPTIMIZER = "optimizer.pt"


@dataclass(frozen=True)
class Checkpoints:
    run: Path

    def path(self, step: int) -> Path:
        return self.run / f"step-{step:06d}"

    def steps(self) -> list[int]:
        names = (entry.name for entry in self.run.glob("step-*") if entry.is_dir() and not entry.is_symlink())
        return sorted(int(name[5:]) for name in names if re.fullmatch(r"step-([0-9]{6}|[1-9][0-9]{6,})", name))

    def save(self, step: int, folder: ModelFolder, optimizer: Optimizer, keep: int) -> None:
        """The folder gets its name only when complete, and older ones go only after that."""
        partial = self.run / "step-partial"
        shutil.rmtree(partial, ignore_errors=True)
        try:
            partial.mkdir()
            folder.export(partial, optimizer.masters)
            torch.save(optimizer.state_dict(), partial / _OPTIMIZER)
            partial.rename(self.path(step))
        except Exception as error:  # on a full disk, torch, safetensors and tokenizers each raise their own
            shutil.rmtree(partial, ignore_errors=True)
            raise UserError(
                f"{self.path(step)} cannot be written: {first_line(error)}. Free disk space, then resume; "
                "older checkpoints are intact."
            ) from error
        for old in self.steps()[:-keep]:
            shutil.rmtree(self.path(old))

    def restore_optimizer(self, step: int, optimizer: Optimizer) -> None:
        file = self.path(step) / _OPTIMIZER
        try:
            optimizer.load_state_dict(torch.load(file, map_location="cpu", weights_only=True))
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # a damaged pickle can raise nearly anything
            raise UserError(
                f"{file} cannot be read: {first_line(error)}. Move {file.parent.name} out of the run folder to "
                "resume from the checkpoint before it."
            ) from error
