"""Reinforcement learning from verifiable rewards for small language models."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rlvr.api import evaluate, sft, train
    from rlvr.envs.environment import Environment
    from rlvr.errors import UserError
    from rlvr.monitor.comparison.output import compare
    from rlvr.runs.run import Run, load_run
    from rlvr.standalone import boxed_reward, verify
    from rlvr.types import Verdict

__all__ = [
    "Environment",
    "Run",
    "UserError",
    "Verdict",
    "boxed_reward",
    "compare",
    "evaluate",
    "load_run",
    "sft",
    "train",
    "verify",
]
_HOMES = {
    "api": ("evaluate", "sft", "train"),
    "envs.environment": ("Environment",),
    "errors": ("UserError",),
    "monitor.comparison.output": ("compare",),
    "standalone": ("boxed_reward", "verify"),
    "runs.run": ("Run", "load_run"),
    "types": ("Verdict",),
}


def __getattr__(name: str) -> object:
    """Loads each name on first use, so that `rlvr --help` and `rlvr.verify` do not pay for torch."""
    for module, names in _HOMES.items():
        if name in names:
            return getattr(import_module(f"rlvr.{module}"), name)
    raise AttributeError(f"module 'rlvr' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
