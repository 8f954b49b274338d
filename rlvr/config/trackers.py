"""Where a run's metrics are sent."""

from dataclasses import dataclass
from typing import Literal

from rlvr.config.values import Flag, Many, Text


@dataclass(frozen=True)
class WandbConfig:
    mode: Literal["auto", "online", "offline", "disabled"] = "auto"
    project: Text | None = None  # else the tracker's own variable, such as WANDB_PROJECT, else rlvr
    samples: Flag = False  # whether any tracker gets prompts, problems, responses and references


@dataclass(frozen=True)
class LogConfig:
    to: Many[Literal["tensorboard", "mlflow", "trackio"]] = ()
