"""TRL's `GRPOConfig` and `GRPOTrainer`, with TRL 1.20's defaults and formulas, over our own loop."""

from rlvr.trl.config import GRPOConfig
from rlvr.trl.trainer import GRPOTrainer

__all__ = ["GRPOConfig", "GRPOTrainer"]
