"""What stops a run before its time: a signal, or updates that have gone wrong."""

import math
import os
import signal
import threading
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import product
from types import FrameType
from typing import Any, Self

import torch
from torch import Tensor

from rlvr.distributed import Ranks
from rlvr.errors import ResumableError, Stopped, UserError
from rlvr.types import Record
from rlvr.user_code import AFTER_EACH_CALL

_MOST_FAULTS = {10: 4, 100: 20}  # of that many of the latest updates, so many may go wrong
_LOWER = "Start a new run with a lower optim.lr, or with model.dtype=float32."


class StopSignals:
    """Ctrl-C, SIGTERM and SIGHUP end a run at once where that is safe, and otherwise at the next point where it is."""

    def __init__(self, ranks: Ranks) -> None:
        self._ranks, self._process = ranks, os.getpid()
        self._received: int | None = None
        self._raised: KeyboardInterrupt | None = None
        self._safe = False
        self._previous: dict[int, Any] = {}

    def __enter__(self) -> Self:
        self._token = AFTER_EACH_CALL.set(self._raise_again)
        if threading.current_thread() is threading.main_thread():  # no other thread may set a handler
            numbers = [signal.SIGINT, signal.SIGTERM]
            if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as under nohup
                numbers.append(signal.SIGHUP)
            self._previous = {number: signal.signal(number, self._handle) for number in numbers}
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)
        AFTER_EACH_CALL.reset(self._token)

    @contextmanager
    def safe(self) -> Iterator[None]:
        """Around work that changes neither the weights nor the logs. If a signal comes, its result is never used.

        The signal may have been caught by a user's `except:`, or have killed a process that a reward had started.
        """
        self._safe = self._ranks.size == 1  # several must all stop at the same point
        try:
            self.check()
            yield
        finally:
            self._safe = False
            self._raise_again()
        self.check()

    def check(self) -> None:
        if received := max(self._ranks.gather(lambda: self._received or 0)):
            raise Stopped(received)

    def _raise_again(self) -> None:
        if self._raised:
            raise self._raised

    def _handle(self, number: int, frame: FrameType | None) -> None:
        if os.getpid() != self._process:  # a user's code has forked, and means to end its child
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)
        # Only a second Ctrl-C insists. Schedulers repeat their SIGTERM, and have SIGKILL for that.
        insists, self._received = self._received == number == signal.SIGINT, number
        if insists or self._safe:
            self._safe, self._raised = False, KeyboardInterrupt() if insists else Stopped(number)
            raise self._raised


@contextmanager
def interruptible() -> Iterator[None]:
    """Around work that has nothing to save."""
    with StopSignals(Ranks()) as signals, signals.safe():
        yield


class Health:
    """Ends a run whose gradient keeps being broken or biased."""

    def __init__(self, earlier: Iterable[Record], gap_corrected: bool) -> None:
        """`earlier` are the metrics of the latest steps. Importance weights correct for a gap in log-probabilities."""
        keys = ["update_skipped", *([] if gap_corrected else ["logprob_gap_alarm"])]
        self._faults: dict[str, deque[bool]] = {key: deque(maxlen=max(_MOST_FAULTS)) for key in keys}
        for metrics in earlier:
            self._note(metrics)

    def check(self, metrics: Record, last: bool) -> None:
        """A run that is too short to fill the window fails at its `last` step, if none of its updates was sound."""
        self._note(metrics)
        for (key, recalled), (window, most) in product(self._faults.items(), _MOST_FAULTS.items()):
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
