"""Ends a run that has gone wrong, before it saves weights that are broken or trains on a gradient that is."""

import math
from collections import deque
from collections.abc import Iterable
from itertools import product

import torch
from torch import Tensor

from rlvr.errors import ResumableError, UserError
from rlvr.types import Record

MOST_FAULTS = {10: 4, 100: 20}  # of that many of the latest updates, so many may go wrong
_LOWER = "Start a new run with a lower optim.lr, or with model.dtype=float32."


class Health:
    def __init__(self, earlier: Iterable[Record], gap_corrected: bool) -> None:
        """`earlier` are the metrics of the latest steps. Importance weights correct for a gap in log-probabilities."""
        keys = ["update_skipped", *([] if gap_corrected else ["logprob_gap_alarm"])]
        self._faults: dict[str, deque[bool]] = {key: deque(maxlen=max(MOST_FAULTS)) for key in keys}
        for metrics in earlier:
            self._note(metrics)

    def check(self, metrics: Record, last: bool) -> None:
        """A run that is too short to fill the window fails at its `last` step, if none of its updates was sound."""
        self._note(metrics)
        for (key, recalled), (window, most) in product(self._faults.items(), MOST_FAULTS.items()):
            faults = list(recalled)[-window:]
            if (metrics.get(key) and sum(faults) > most) or (last and faults and all(faults)):
                count = f"{sum(faults)} of the last {len(faults)} updates"
                if key == "update_skipped":
                    raise UserError(f"The gradient was not finite in {count}, so the model is not learning. {_LOWER}")
                raise ResumableError(
                    f"Sampler and trainer disagreed by more than rounding in {count}, so the gradient is biased. "
                    "Resume with rollout.cuda_graphs=false and rollout.kernels=torch, or start a new run with "
                    "model.dtype=float32, or with loss.importance_cap=2, which corrects for it."
                )

    def _note(self, metrics: Record) -> None:
        if metrics.get("trained_tokens"):  # a step with no signal says nothing either way
            for key, faults in self._faults.items():
                # An overflow in float16 is how its loss scale is found, for as long as that can still fall.
                expected = key == "update_skipped" and metrics.get("loss_scale", 0) >= 1
                faults.append(bool(metrics.get(key)) and not expected)


@torch.no_grad()
def check_finite(metrics: Record, weights: Iterable[Tensor]) -> None:
    """The norm also overflows for weights that are finite, but far too large to compute with."""
    if not math.isfinite(torch.stack(torch._foreach_norm(list(weights), dtype=torch.float32)).norm().item()):
        raise UserError(f"Step {metrics['step']} left weights that are not finite, and they are not saved. {_LOWER}")
    if odd := [key for key, value in metrics.items() if isinstance(value, float) and not math.isfinite(value)]:
        raise UserError(f"The {odd[0]} of step {metrics['step']} is not finite, so the model is broken. {_LOWER}")
