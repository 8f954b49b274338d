"""A user's own advantages and loss, called in place of the built-in ones and held to their shapes."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from rlvr.algo.advantages import AdvantageFunction
from rlvr.algo.losses import LossFunction
from rlvr.config.training import LossConfig
from rlvr.user_code import Call, by_keyword


def custom_advantages(name: str, function: Callable[..., Any]) -> AdvantageFunction:
    def advantages(rewards: Tensor) -> Tensor:
        call, scored = Call(name, "the step's rewards"), ~rewards.isnan()
        result = call(function, rewards.clone())
        if not (isinstance(result, Tensor) and result.shape == rewards.shape and result[scored].isfinite().all()):
            raise call.refusal(result, f"a tensor of finite numbers, shaped {list(rewards.shape)} like the rewards")
        return result.double().where(scored, 0.0)

    return advantages


def custom_loss(name: str, function: Callable[..., Any]) -> LossFunction:
    function = by_keyword(name, function, ("logprobs", "old_logprobs", "advantages", "lengths", "config"))

    def loss(
        logprobs: Tensor, old_logprobs: Tensor, advantages: Tensor, lengths: Sequence[int], config: LossConfig
    ) -> tuple[Tensor, Tensor]:
        call = Call(name, "a micro-batch")
        result = call(
            function,
            logprobs=logprobs,
            old_logprobs=old_logprobs,
            advantages=advantages,
            lengths=lengths,
            config=config,
        )
        is_pair = isinstance(result, tuple) and len(result) == 2
        losses, clipped = result if is_pair else (result, torch.zeros_like(logprobs, dtype=torch.bool))
        if not all(isinstance(part, Tensor) and part.shape == logprobs.shape for part in (losses, clipped)):
            raise call.refusal(result, "a loss for each token, shaped like logprobs")
        if not losses.requires_grad:
            raise call.refusal(result, "a loss that has a gradient with respect to logprobs")
        return losses, clipped

    return loss
