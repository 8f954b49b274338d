"""Where a run's metrics are sent."""

from dataclasses import dataclass
from typing import Literal

from rlvr.config.values import Many, Text


@dataclass(frozen=True)
class WandbConfig:
    mode: Literal["auto", "online", "offline", "disabled"] = "auto"
    project: Text = "rlvr"


@dataclass(frozen=True)
class LogConfig:
    to: Many[Literal["tensorboard", "mlflow", "trackio"]] = ()
