"""Reinforcement learning from verifiable rewards for small language models."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rlvr.envs.environment import Environment
    from rlvr.rewards.standalone import boxed_reward, verify
    from rlvr.types import Verdict

__all__ = ["Environment", "Verdict", "boxed_reward", "verify"]
_HOMES = {"Environment": "rlvr.envs.environment", "Verdict": "rlvr.types"}


def __getattr__(name: str) -> object:
    """Loads each name on first use, so that `rlvr --help` does not pay for it."""
    if name not in __all__:
        raise AttributeError(f"module 'rlvr' has no attribute {name!r}")
    return getattr(import_module(_HOMES.get(name, "rlvr.rewards.standalone")), name)
