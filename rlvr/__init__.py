"""Reinforcement learning from verifiable rewards for small language models."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rlvr.rewards.standalone import boxed_reward, verify

__all__ = ["boxed_reward", "verify"]


def __getattr__(name: str) -> object:
    """Loads the verifier on first use, so that `rlvr --help` does not pay for it."""
    if name not in __all__:
        raise AttributeError(f"module 'rlvr' has no attribute {name!r}")
    from rlvr.rewards import standalone

    return getattr(standalone, name)
