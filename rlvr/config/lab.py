"""The reward lab's settings. Only `rlvr.lab` reads them."""

from dataclasses import dataclass
from typing import Annotated, Literal

from annotated_types import Interval, Le

from rlvr.config.values import Count, Flag, Float, Int, Natural, Positive, Share, must_be

HEAD_DIM = 16

Verifier = Literal["hidden", "public", "hidden_share", "public_share", "fixed_share"]
_Penalty = Annotated[Float, Interval(ge=0, le=1000)]
_WHOLE_HEADS = must_be(f"a multiple of {HEAD_DIM}, up to 512", lambda width: width in range(HEAD_DIM, 513, HEAD_DIM))
_ODD = must_be("odd, so that there is a majority, up to 99", lambda runs: runs in range(1, 100, 2))


@dataclass(frozen=True)
class TinyConfig:
    """Of `model.name=tiny`: its shape, and its warm-up."""

    hidden: Annotated[Int, _WHOLE_HEADS] = 64
    layers: Annotated[Count, Le(8)] = 2
    tied: Flag = True
    steps: Annotated[Count, Le(10_000)] = 200
    batch: Annotated[Count, Le(256)] = 16
    lr: Positive = 5e-3


@dataclass(frozen=True)
class GymConfig:
    """Of `env.name=gym`: its reward, and how far its tests can be trusted."""

    verifier: Verifier = "hidden"
    exploit_penalty: _Penalty = 0.0
    malformed_penalty: _Penalty = 0.0
    turn_penalty: _Penalty = 0.0
    failed_submission: Annotated[Float, Interval(ge=-1000, le=1000)] = 0.0
    leak: Flag = False
    false_negatives: Share = 0.0
    false_positives: Share = 0.0
    flaky_tasks: Share = 1.0
    reruns: Annotated[Int, _ODD] = 1
    validation_runs: Annotated[Natural, Le(100)] = 0
